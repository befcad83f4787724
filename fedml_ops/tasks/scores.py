"""From counts to scores. Every score and interval that the product shows comes from here."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from fedml_ops.protocol.scores import Z_95, Counts, Estimate, Metric, Scores
from fedml_ops.tasks import intervals, tokens
from fedml_ops.tasks.intervals import class_scores, named
from fedml_ops.tasks.old_scores import estimate_old_scores


def estimate_scores(counts: Sequence[Counts]) -> Scores:
    """The scores of several sites' units together, over those units that took part."""
    if not counts[0].attendance.startswith("counted"):
        return estimate_old_scores(counts)
    scales, noise = counts[0].scales, math.hypot(*(part.noise for part in counts))
    values, noises = np.sum([part.values for part in counts], axis=0), noise / np.array(scales)
    right, wrong = ([(value / scales[0], noises[0])] for value in values[:2])
    rest, fields = values[2:], {}
    if counts[0].of_tokens:
        fields = tokens.loss_fields(rest[0] / scales[1], rest[1] / scales[1], noises[1])
    elif len(rest):
        hits, misses, alarms = rest.reshape(3, -1) / np.c_[[*scales[1:], scales[2]]]
        if counts[0].attendance == "counted_by_class":
            right.append((hits.sum(), math.sqrt(len(hits)) * noises[1]))
            wrong += [(x.sum(), math.sqrt(len(hits)) * noises[2]) for x in (misses, alarms)]
    (right_count, right_noise), (wrong_count, wrong_noise) = _pooled(right), _pooled(wrong)
    if len(rest) and not counts[0].of_tokens:
        units = max(right_count + wrong_count, 1)
        fields = class_scores(hits, misses, alarms, noises[1], noises[2], units)
    accuracy = intervals.ratio(right_count, wrong_count, right_noise, wrong_noise)
    spread = intervals.ratio_noise(right_count, wrong_count, right_noise, wrong_noise)
    return Scores(**named("accuracy", accuracy), accuracy_noise=spread, **fields)


def _pooled(measures: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """One count and its noise, from independently noised copies of it."""
    values, noises = np.transpose(measures)
    if not noises.all():
        return measures[0]
    return float(np.average(values, weights=noises**-2)), float((noises**-2).sum() ** -0.5)


def best_position(rounds: Sequence[Scores], metric: Metric = "accuracy") -> int:
    """That of the last scores, unless earlier ones beat them by more than the noise.

    The bar rises with the number of rounds, so that noise alone clears it in one run of twenty.
    Sampling is left out, since all are of the same units. A round without `metric` cannot win.
    """
    *earlier, last = rounds
    z = NormalDist().inv_cdf(1 - 0.05 / max(1, len(earlier)))
    best, best_lead = len(earlier), 0.0
    for position, scores in reversed(list(enumerate(earlier))):
        if (own := scores.estimate(metric)) and (final := last.estimate(metric)):
            noise = math.hypot(_noise(scores, metric), _noise(last, metric))
            if (lead := own.value - final.value - z * noise) > best_lead and own.low > 0:
                best, best_lead = position, lead
    return best


def _noise(scores: Scores, metric: Metric) -> float:
    """That of the noisiest class stands for F1's."""
    return scores.accuracy_noise if metric == "accuracy" else max(scores.recall_noise)


def least(scores: Scores, estimate: Estimate, z: float, noise: float | None = None) -> float:
    """What a score is at least: the end of its interval, with `z` deviations of the noise."""
    noise = scores.accuracy_noise if noise is None else noise
    return estimate.low - (z - Z_95 if scores.accuracy_interval else z) * noise


def label_shares(counts: intervals.Floats, noise: float, units: int) -> intervals.Floats:
    """Of the units, from noised counts. None is nearer to 0 or 1 than the noise can tell."""
    floor = min(max(noise, 1) / units, 0.5)
    return (counts / units).clip(floor, 1 - floor)
