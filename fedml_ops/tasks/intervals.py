"""Estimates and 95% intervals from noised counts. Each allows for noise and sampling together."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from fedml_ops.protocol.scores import Z_95, Estimate, Scores

Floats = NDArray[np.float64]

_OVERSHOOT = 1.5
"""A count further below 0 than this many deviations is raised to it, or no share might fit."""


def share(hits: float, total: float, noise: float) -> Estimate:
    """Of a known `total`: Wilson's interval, with the noise added to the variance."""
    observed = min(max(hits, -_OVERSHOOT * noise), total + _OVERSHOOT * noise)
    z = Z_95**2
    ends = _roots(
        total**2 + z * total, observed * total + z * total / 2, observed**2 - z * noise**2
    )
    return _estimate(hits / total, *ends, noise=noise / total)


def ratio(
    hits: float,
    misses: float,
    hit_noise: float,
    miss_noise: float,
    *,
    z: float = Z_95,
    clustering: float = 1,
) -> Estimate:
    """hits / (hits + misses): all shares r for which (1 − r)·hits − r·misses may be 0 (Fieller).

    `clustering` multiplies the sampling variance, for counts to which a unit adds several times.
    """
    value = max(hits, 0) / max(max(hits, 0) + max(misses, 0), 1e-9)
    hits, misses = max(hits, -_OVERSHOOT * hit_noise), max(misses, -_OVERSHOOT * miss_noise)
    total, by_hits, by_misses = hits + misses, (z * hit_noise) ** 2, (z * miss_noise) ** 2
    if total <= 0 or total**2 <= by_hits + by_misses:
        return Estimate(value=value, low=0, high=1)
    by_chance = z**2 * clustering * total
    ends = _roots(
        total**2 - by_hits - by_misses + by_chance,
        hits * total - by_hits + by_chance / 2,
        hits**2 - by_hits,
    )
    return _estimate(value, *ends)


def noised_ratio(hits: float, misses: float, noises: tuple[float, float]) -> Estimate:
    """`ratio`, with the deviation that the noise alone adds to it."""
    estimate = ratio(hits, misses, *noises)
    spread = math.hypot((1 - estimate.value) * noises[0], estimate.value * noises[1])
    total = max(max(hits, 0) + max(misses, 0), math.hypot(*noises), 1e-9)
    return estimate.model_copy(update={"noise": float(spread / total)})


def scaled(share: Estimate, span: float) -> Estimate:
    """From a share of a range to the score in that range."""
    value, low, high, noise = (span * x for x in (share.value, *share.interval, share.noise))
    return Estimate(value=value, low=low, high=high, noise=noise, span=span)


def mean_of_ratios(
    hits: Floats, misses: Floats, hit_noise: float, miss_noise: float, *, clustering: float
) -> Estimate:
    """The mean of hits / (hits + misses) over classes, such as macro-F1.

    Dividing by a noised total, or clipping at 0, would bias each ratio. Instead each count is
    multiplied by g(total) ≈ 1 / total, and Stein's lemma removes what their shared noise adds. On
    average that gives the true ratio times a weight, which is 1 for a class that stands clear of
    the noise and 0 for one that is lost in it. The value gives the missing weight the ratio of
    the smallest classes that can be seen, and the interval lets it fall either way.
    """
    total, variance = hits + misses, hit_noise**2 + miss_noise**2
    positive = total.clip(min=0)
    square = positive**2 + 2 * variance
    g = np.divide(1, np.sqrt(square), out=np.zeros_like(total), where=square > 1e-12)
    slope = -positive * g**3

    def weighted(g: Floats, slope: Floats) -> tuple[Floats, Floats]:
        return hits * g - hit_noise**2 * slope, misses * g - miss_noise**2 * slope

    right, wrong = weighted(g, slope)
    weight = float(np.mean(right + wrong))
    like_them = weighted(g**3, 3 * g**2 * slope) if variance else (right, wrong)
    filler = np.clip(like_them[0].sum() / max(np.sum(like_them), 1e-300), 0, 1)
    value = float(np.clip(right.mean() + (1 - weight) * filler, 0, 1))

    own = np.clip(right + (1 - right - wrong) * value, 0, 1)
    cautious = (own * positive + 2) / (positive + 4)  # As Agresti and Coull do for few cases.
    by_chance = clustering * cautious * (1 - cautious) * positive * g**2

    def margin(counts: Floats, own_noise: float, other_noise: float) -> float:
        change = counts * slope
        by_noise = ((g + change) * own_noise) ** 2 + (change * other_noise) ** 2
        return Z_95 * math.sqrt((by_noise + by_chance).sum()) / len(total)

    low = min(1.0, right.mean()) - margin(hits, hit_noise, miss_noise)
    high = 1 - min(1.0, wrong.mean()) + margin(misses, miss_noise, hit_noise)
    shortfall = np.mean(cautious * (1 - cautious) * g) / 2  # F1 of few records is low on average.
    return _estimate(value, low, high + shortfall)


def _roots(a: float, b: float, c: float) -> tuple[float, float]:
    """Of a·x² − 2b·x + c."""
    spread = math.sqrt(max(0.0, b**2 - a * c))
    return (b - spread) / a, (b + spread) / a


def _estimate(*figures: float, noise: float = 0) -> Estimate:
    value, low, high = np.clip(np.array(figures), 0, 1).round(12).tolist()
    return Estimate(value=value, low=min(low, value), high=max(high, value), noise=noise)


def class_scores(
    accuracy: Estimate,
    hits: Floats,
    misses: Floats,
    alarms: Floats,
    hit_noise: float,
    noise: float,
    units: float,
) -> Scores:
    def ratios(others: Floats, **options: float) -> list[Estimate]:
        pairs = zip(hits.tolist(), others.tolist(), strict=True)
        return [ratio(*pair, hit_noise, noise, **options) for pair in pairs]

    classes, support = len(hits), hits + misses
    recall, precision = ratios(misses), ratios(alarms)
    # F1 is hits over hits and half of the errors. A record's labels are right or wrong together.
    errors, error_noise = (misses + alarms) / 2, noise / math.sqrt(2)
    clustering = float(np.clip((hits + errors).sum() / units, 1, classes))
    macro = mean_of_ratios(hits, errors, hit_noise, error_noise, clustering=clustering)
    noises = math.sqrt(classes) * hit_noise, math.sqrt(classes) * error_noise
    micro = ratio(hits.sum(), errors.sum(), *noises, clustering=clustering)
    # Of many classes, some look bad by chance, so the worst one's upper end allows for them all.
    high = min(r.high for r in ratios(misses, z=NormalDist().inv_cdf(1 - 0.025 / classes)))
    occurring = [r.value for r, count in zip(recall, support, strict=True) if noise or count]
    worst = Estimate(value=min(occurring, default=0), low=min(r.low for r in recall), high=high)
    values = np.array([r.value for r in recall])
    spread = np.hypot((1 - values) * hit_noise, values * noise)
    noises = np.minimum(1, spread / (hits.clip(min=0) + misses.clip(min=0)).clip(min=1e-9)).tolist()
    recall = [r.model_copy(update={"noise": n}) for r, n in zip(recall, noises, strict=True)]
    majority = Estimate.of(float(np.clip(support.max() / units, 0, 1)))
    metrics = {"accuracy": accuracy, "macro_f1": macro, "micro_f1": micro, "worst_recall": worst}
    return Scores(
        metrics=metrics | {"majority_share": majority},
        by_class={"recall": tuple(recall), "precision": tuple(precision)},
    )
