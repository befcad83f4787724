"""Scores from the counts of report formats 1 to 3, so that their certificates still verify.

Their first count was right less wrong answers, over the declared number of units.
"""

import math
from collections.abc import Sequence

import numpy as np

from fedml_ops.protocol.scores import MOST_LOSS, Counts, Estimate, Scores
from fedml_ops.tasks import intervals
from fedml_ops.tasks.generate import tokens
from fedml_ops.tasks.intervals import class_scores


def estimate_old_scores(counts: Sequence[Counts]) -> Scores:
    units: float = sum(part.units for part in counts)
    scales = counts[0].scales
    noise = math.hypot(*(part.noise for part in counts))
    lead, *by_class = np.sum([part.values for part in counts], axis=0)
    lead, right_noise = lead / scales[0], noise / scales[0] / 2
    if present := _present(counts):
        units, doubt = present
        right_noise = math.hypot(right_noise, doubt * min(abs(lead) / units, 1) / 2)
    accuracy = intervals.share((units + lead) / 2, units, right_noise)
    if not present:  # Each absent unit counted as half right, so the truth lies further out.
        low, high = accuracy.low * (accuracy.low > 0.5), accuracy.high if accuracy.high < 0.5 else 1
        accuracy = accuracy.model_copy(update={"low": low, "high": high})
    if counts[0].of_tokens:
        lead, noise = by_class[0] / scales[1], noise / scales[1]
        noise = math.hypot(noise, (present[1] if present else 0) * min(abs(lead) / units, 1))
        loss = tokens.loss(lead, units, noise)
        loss = loss if present else loss.model_copy(update={"low": 0, "high": MOST_LOSS})
        return Scores(metrics={"accuracy": accuracy, "loss": loss})
    if not by_class:
        return Scores(metrics={"accuracy": accuracy})
    hits, misses, alarms = np.reshape(by_class, (3, -1)) / np.c_[[*scales[1:], scales[2]]]
    return class_scores(accuracy, hits, misses, alarms, noise / scales[1], noise / scales[2], units)


def _present(counts: Sequence[Counts]) -> tuple[float, float] | None:
    """How many units took part, and the noise on that; None if the counts do not tell."""
    units, variance = 0.0, 0.0
    for part in counts:
        if part.attendance == "unknown":
            return None
        if part.attendance == "all":
            units += part.units
            continue
        if part.of_tokens:
            units += part.values[2] / part.scales[2]
            variance += (part.noise / part.scales[2]) ** 2
            continue
        hits, misses, _ = np.reshape(part.values[1:], (3, -1))
        units += hits.sum() / part.scales[1] + misses.sum() / part.scales[2]
        variance += len(hits) * part.noise**2 * (part.scales[1] ** -2 + part.scales[2] ** -2)
    return (units, math.sqrt(variance)) if units > 3 * math.sqrt(variance) else None


def as_first_certified(counts: Sequence[Counts]) -> Scores:
    """As certificates of formats 1 and 2 state them: with no intervals, and ratios as they come."""
    scores = estimate_old_scores(counts)
    hits, misses, alarms = np.sum([c.values[1:] for c in counts], 0).clip(min=0).reshape(3, -1)
    support, mentions = (hits + misses).clip(min=1e-9), 2 * hits + misses + alarms
    f1 = 2 * hits[mentions > 0] / mentions[mentions > 0]
    accuracy, *recalls = (
        Estimate.of(one.value, noise=one.noise)
        for one in (scores["accuracy"], *scores.by_class["recall"])
    )
    plain = {
        "macro_f1": f1.mean() if f1.size else 0,
        "majority_share": support.max() / support.sum(),
    }
    metrics = {"accuracy": accuracy} | {name: Estimate.of(value) for name, value in plain.items()}
    return Scores(metrics=metrics, by_class={"recall": tuple(recalls)})
