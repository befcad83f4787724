"""One score from 0 to 100 for a run. A model at chance can score 70, so never rank by it alone."""

import math

from fedml_ops.comparison.results import ScoreWeights
from fedml_ops.comparison.summaries import Summary

_BYTES_PER_WEIGHT = 4
_GOOD_LATENCY_MS, _GOOD_SIZE_MB = 100, 512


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
        whole = 2 * sites * rounds * weights * _BYTES_PER_WEIGHT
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
