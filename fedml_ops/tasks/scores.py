"""From counts to scores. Every score and interval that the product shows comes from here."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from fedml_ops.protocol.scores import MOST_LOSS, Z_95, Counts, Estimate, Metric, Scores
from fedml_ops.tasks import intervals, tokens


def estimate_scores(counts: Sequence[Counts]) -> Scores:
    """The scores of several sites' units together."""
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
        accuracy = Estimate(value=accuracy.value, low=low, high=high)
    fields = named("accuracy", accuracy) | {"accuracy_noise": right_noise / units}
    if counts[0].of_tokens:
        fields |= _loss(by_class[0] / scales[1], noise / scales[1], units, present)
    elif by_class:
        hits, misses, alarms = np.reshape(by_class, (3, -1)) / np.c_[[*scales[1:], scales[2]]]
        fields |= class_scores(hits, misses, alarms, noise / scales[1], noise / scales[2], units)
    return Scores(**fields)


def _loss(
    lead: float, noise: float, units: float, present: tuple[float, float] | None
) -> dict[str, Any]:
    noise = math.hypot(noise, (present[1] if present else 0) * min(abs(lead) / units, 1))
    loss = tokens.loss(lead, units, noise)
    loss = loss if present else Estimate(value=loss.value, low=0, high=MOST_LOSS)
    return named("loss", loss) | {"loss_noise": MOST_LOSS * noise / units / 2}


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


def class_scores(
    hits: intervals.Floats,
    misses: intervals.Floats,
    alarms: intervals.Floats,
    hit_noise: float,
    noise: float,
    units: float,
) -> dict[str, Any]:
    def ratios(others: intervals.Floats, **options: float) -> list[Estimate]:
        pairs = zip(hits.tolist(), others.tolist(), strict=True)
        return [intervals.ratio(*pair, hit_noise, noise, **options) for pair in pairs]

    classes, support = len(hits), hits + misses
    recall, precision = ratios(misses), ratios(alarms)
    # F1 is hits over hits and half of the errors. A record's labels are right or wrong together.
    errors, error_noise = (misses + alarms) / 2, noise / math.sqrt(2)
    clustering = float(np.clip((hits + errors).sum() / units, 1, classes))
    macro = intervals.mean_of_ratios(hits, errors, hit_noise, error_noise, clustering=clustering)
    noises = math.sqrt(classes) * hit_noise, math.sqrt(classes) * error_noise
    micro = intervals.ratio(hits.sum(), errors.sum(), *noises, clustering=clustering)
    # Of many classes, some look bad by chance, so the worst one's upper end allows for them all.
    high = min(r.high for r in ratios(misses, z=NormalDist().inv_cdf(1 - 0.025 / classes)))
    occurring = [r.value for r, count in zip(recall, support, strict=True) if noise or count]
    worst = Estimate(value=min(occurring, default=0), low=min(r.low for r in recall), high=high)
    values = np.array([r.value for r in recall])
    spread = np.hypot((1 - values) * hit_noise, values * noise)
    return {
        **named("macro_f1", macro),
        **named("micro_f1", micro),
        **named("worst_recall", worst),
        "recall": tuple(values),
        "recall_noise": tuple(
            np.minimum(1, spread / (hits.clip(min=0) + misses.clip(min=0)).clip(min=1e-9))
        ),
        "recall_intervals": tuple(r.interval for r in recall),
        "precision": tuple(p.value for p in precision),
        "precision_intervals": tuple(p.interval for p in precision),
        "majority_share": float(np.clip(support.max() / units, 0, 1)),
    }


def named(name: str, estimate: Estimate) -> dict[str, Any]:
    return {name: estimate.value, f"{name}_interval": estimate.interval}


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


def as_first_certified(counts: Sequence[Counts]) -> Scores:
    """As certificates of formats 1 and 2 state them: with no intervals, and ratios as they come."""
    scores = estimate_scores(counts)
    hits, misses, alarms = np.sum([c.values[1:] for c in counts], 0).clip(min=0).reshape(3, -1)
    support, mentions = (hits + misses).clip(min=1e-9), 2 * hits + misses + alarms
    f1 = 2 * hits[mentions > 0] / mentions[mentions > 0]
    return Scores(
        **scores.model_dump(include={"accuracy", "accuracy_noise", "recall", "recall_noise"}),
        macro_f1=f1.mean() if f1.size else 0,
        majority_share=support.max() / support.sum(),
    )


def label_shares(counts: intervals.Floats, noise: float, units: int) -> intervals.Floats:
    """Of the units, from noised counts. None is nearer to 0 or 1 than the noise can tell."""
    floor = min(max(noise, 1) / units, 0.5)
    return (counts / units).clip(floor, 1 - floor)
