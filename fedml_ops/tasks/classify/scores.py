"""Validation counts that one unit can move only so far, and the scores that follow from them.

A record adds ±√2 to one count, for right or wrong, and 1 to its class's true positives, or else to
its class's false negatives and the predicted class's false positives. That has norm at most 2,
and a unit adds the mean over its records. Accuracy needs the first count alone, so its noise does
not grow with the number of classes.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from fedml_ops.protocol.reports import Counts, Scores

ACCURACY_WEIGHT = math.sqrt(2)


def flawless_counts(units: int, classes: int) -> tuple[float, ...]:
    """Of a model that is never wrong, on classes of equal size."""
    return (ACCURACY_WEIGHT * units, *[units / classes] * classes, *[0.0] * 2 * classes)


def estimate_scores(counts: Sequence[Counts]) -> Scores:
    """The scores of several sites' units together, each kept within [0, 1].

    Macro-F1 is the mean over the classes that occur or are predicted.
    """
    units = sum(part.units for part in counts)
    noise = math.hypot(*(part.noise for part in counts))
    values = np.sum([part.values for part in counts], axis=0)
    hits, misses, false_alarms = np.maximum(values[1:], 0).reshape(3, -1)
    support = np.maximum(hits + misses, 1e-9)
    mentions = 2 * hits + misses + false_alarms
    f1 = 2 * hits[mentions > 0] / mentions[mentions > 0]
    recall = hits / support
    return Scores(
        accuracy=float(np.clip(0.5 + values[0] / (2 * ACCURACY_WEIGHT * units), 0, 1).round(12)),
        accuracy_noise=noise / (2 * ACCURACY_WEIGHT * units),
        macro_f1=float(f1.mean()) if f1.size else 0.0,
        recall=tuple(recall),
        recall_noise=tuple(np.minimum(1, noise * np.hypot(recall, 1 - recall) / support)),
        majority_share=float(support.max() / support.sum()),
    )


def best_position(rounds: Sequence[Scores]) -> int:
    """That of the last scores, unless earlier ones beat them by more than the noise.

    The bar rises with the number of rounds, so that noise alone clears it in one run of twenty.
    """
    *earlier, last = rounds
    z = NormalDist().inv_cdf(1 - 0.05 / max(1, len(earlier)))
    best, best_lead = len(earlier), 0.0
    for position, scores in reversed(list(enumerate(earlier))):
        noise = math.hypot(scores.accuracy_noise, last.accuracy_noise)
        lead = scores.accuracy - last.accuracy - z * noise
        if lead > best_lead:
            best, best_lead = position, lead
    return best
