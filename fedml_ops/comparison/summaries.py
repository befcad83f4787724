"""Finished runs, as MLflow reports them. Anyone can edit these figures; the gate reads none."""

import math
import re
import sys
from dataclasses import dataclass

from mlflow.entities import Run

from fedml_ops.protocol.scores import Z_95, Estimate
from fedml_ops.tasks import all_metrics
from fedml_ops.tracking.names import TAG
from fedml_ops.tracking.store import Store

_SITE_ACCURACY = re.compile(r"site/([^/]+)/accuracy")


@dataclass(frozen=True)
class Summary:
    """A run, with the scores of the round whose adapter it chose."""

    id: str
    name: str
    params: dict[str, str]
    tags: dict[str, str]
    """Ours, without their prefix."""
    metrics: dict[str, float]
    sites: dict[str, float]
    """Accuracy by site."""
    site_count: int
    curve: dict[int, float]
    """Accuracy by round."""

    def estimate(self, key: str) -> Estimate | None:
        """A run from before 0.3.0 has an interval for accuracy alone, and only of its noise."""
        low, high = (self.metrics.get(f"{key}_{end}") for end in ("low", "high"))
        if low is not None and high is not None:  # An unknown score has no value of its own.
            return Estimate.of(self.metrics.get(key, (low + high) / 2), (low, high))
        value, noise = self.metrics.get(key), Z_95 * self.metrics.get(f"{key}_noise", 0)
        return (
            None
            if value is None
            else Estimate.of(value, (max(0, value - noise), min(1, value + noise)))
        )


def summarise(store: Store, run: Run) -> Summary:
    """Of a run against which `objection` has none."""
    id, tags = run.info.run_id, run.data.tags

    def history(key: str) -> dict[int, float]:
        with store.explaining_faults():
            return {m.step: m.value for m in store.client.get_metric_history(id, key)}

    # SQL stores hand infinity back as the largest float.
    metrics = {k: math.inf if v >= sys.float_info.max else v for k, v in run.data.metrics.items()}
    curve = history("accuracy")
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
        sites={site: metrics[key] for site, key in sorted(sites.items()) if key in metrics},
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
