"""Finished runs as MLflow reports them, and their composite score. The gate reads none of this."""

import math
import re
import sys
from dataclasses import dataclass

from mlflow.entities import Run

from fedml_ops.comparison.results import ScoreWeights
from fedml_ops.protocol.scores import Z_95, Estimate
from fedml_ops.tasks import all_metrics
from fedml_ops.tracking.names import TAG
from fedml_ops.tracking.store import Store

_SITE_ACCURACY = re.compile(r"site/([^/]+)/accuracy")
_BYTES_PER_WEIGHT = 4
_GOOD_LATENCY_MS, _GOOD_SIZE_MB = 100, 512


@dataclass(frozen=True)
class Summary:
    """A run, with the scores of the round whose adapter it chose."""

    id: str
    name: str
    params: dict[str, str]
    tags: dict[str, str]
    """Ours, without their prefix."""
    metrics: dict[str, float]
    sites: dict[str, float | None]
    """Accuracy by site; None where it is unknown."""
    site_count: int
    curve: dict[int, Estimate]
    """Accuracy by round."""

    def estimate(self, key: str) -> Estimate | None:
        """A run from before 0.3.0 has an interval for accuracy alone, and only of its noise."""
        low, high = (self.metrics.get(f"{key}_{end}") for end in ("low", "high"))
        if low is not None and high is not None:
            return _logged(self.metrics.get(key, math.nan), low, high)
        value, noise = self.metrics.get(key), Z_95 * self.metrics.get(f"{key}_noise", 0)
        return (
            None
            if value is None
            else Estimate.of(value, (max(0, value - noise), min(1, value + noise)))
        )


def _logged(value: float, low: float, high: float) -> Estimate:
    """An unknown score has no value of its own."""
    if math.isnan(value):
        return Estimate.of((low + high) / 2, (low, high), noise=1)
    return Estimate.of(value, (low, high))


def summarise(store: Store, run: Run) -> Summary:
    """Of a run against which `objection` has none."""
    id, tags = run.info.run_id, run.data.tags

    def history(key: str) -> dict[int, float]:
        with store.explaining_faults():
            return {m.step: m.value for m in store.client.get_metric_history(id, key)}

    # SQL stores hand infinity back as the largest float.
    metrics = {k: math.inf if v >= sys.float_info.max else v for k, v in run.data.metrics.items()}
    values, lows, highs = (history(f"accuracy{end}") for end in ("", "_low", "_high"))
    curve = {r: _logged(v, lows.get(r, v), highs.get(r, v)) for r, v in values.items()}
    sites = {found[1]: key for key in metrics if (found := _SITE_ACCURACY.fullmatch(key))}
    if (chosen := int(metrics["chosen_round"])) != max(curve, default=chosen):
        scores = "|".join(name for name, m in all_metrics().items() if not m.public_only)
        by_round = re.compile(rf"(site/[^/]+/)?({scores})(_noise|_low|_high)?")
        for key in filter(by_round.fullmatch, list(metrics)):
            metrics[key] = history(key).get(chosen, math.nan)
    metrics = {key: value for key, value in metrics.items() if not math.isnan(value)}
    return Summary(
        id=id,
        name=run.info.run_name or id[:8],
        params=run.data.params,
        tags={key.removeprefix(TAG): tags[key] for key in tags if key.startswith(TAG)},
        metrics=metrics,
        sites={
            site: metrics.get(key)
            for site, key in sorted(sites.items())
            if metrics.keys() & {key, f"{key}_low"}
        },
        site_count=sum(key.startswith("site/") and key.endswith("/epsilon") for key in metrics),
        curve=curve,
    )


def noise_key(site: str) -> str:
    return f"site/{site}/accuracy_noise"


def objection(run: Run) -> str | None:
    """Why a run cannot be compared."""
    if f"{TAG}search" in run.data.tags:
        return "it is a search; --study compares its trials"
    if run.info.status != "FINISHED":
        return f"its status is {run.info.status}"
    if not run.data.metrics.keys() >= {"chosen_round", "epsilon", "parameters_total"}:
        return "it is not a training run of fedml-ops"
    return None


def parts(run: Summary, budget: float | None) -> dict[str, float]:
    """Each from 0 to 1, and left out if the run lacks what it needs.

    Without a `budget`, privacy is judged against the ε that the run asked for.
    """
    metrics, found = run.metrics, {}
    accuracy, chance = metrics.get("accuracy", metrics.get("test_accuracy")), "baseline_random"
    if accuracy is not None and chance in metrics:
        found["utility"] = (accuracy - metrics[chance]) / (1 - metrics[chance])
    spent = metrics["epsilon"]
    allowed = budget or float(run.params.get("privacy.epsilon", 0))
    found["privacy"] = allowed / spent if spent else 1

    weights = metrics["parameters_total"]
    found["parameters"] = 1 - metrics.get("parameters_trained", weights) / weights
    if "bytes_total" in metrics and run.site_count:
        sites = math.ceil(
            float(run.params.get("training.site_fraction", 1)) * run.site_count - 1e-9
        )
        rounds = max(run.curve, default=int(run.params.get("training.rounds", 1)))
        aggregations = int(run.params.get("all_aggregations", rounds))
        whole = 2 * sites * aggregations * weights * _BYTES_PER_WEIGHT
        found["communication"] = 1 - metrics["bytes_total"] / whole
    if metrics.get("latency_p95_ms"):
        found["latency"] = _GOOD_LATENCY_MS / metrics["latency_p95_ms"]
    found["memory"] = _GOOD_SIZE_MB / (weights * _BYTES_PER_WEIGHT / 1e6)
    return {name: min(1.0, max(0.0, value)) for name, value in found.items()}


def score(values: dict[str, float], weights: ScoreWeights) -> float | None:
    """None if a part that has weight is missing."""
    used = {name: weight for name, weight in weights if weight}
    if not used.keys() <= values.keys():
        return None
    return 100 * sum(weight * values[name] for name, weight in used.items()) / sum(used.values())
