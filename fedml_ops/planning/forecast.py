"""Accuracy as a function of noise: a rough curve, corrected by earlier runs.

Accuracy falls from a ceiling to chance as 1 / (1 + (noise / halfway)²). The shape and the usual
halfway point come from `benchmarks/noise_and_accuracy.py`.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedml_ops.coordinator.events import RoundRecord
from fedml_ops.planning.outcomes import Outcome
from fedml_ops.protocol.release import SitePlan

_HALFWAY, _HALFWAY_SPREAD = 0.025, 0.6
"""The noise at which half the gain over chance is lost, and the deviation of its logarithm."""
_CURVE_ERROR = 0.02
_LEAST_TREND_ROUNDS = 3


def site_noise(plan: SitePlan) -> float:
    """The noise in the mean of a site's gradients over the whole run, relative to the clip."""
    steps = plan.of_kind("gradient")
    if any(release.sigma == 0 for release in steps):
        return 0.0
    precision = sum(r.steps * (r.sampling_rate / r.sigma) ** 2 for r in steps)
    return 1 / (plan.size.train * math.sqrt(precision)) if steps else math.inf


def total_noise(plans: Sequence[SitePlan]) -> float:
    """The same for the average over the sites that train, weighted by their units."""
    training = [plan for plan in plans if plan.of_kind("gradient")]
    summed = math.hypot(*(plan.size.train * site_noise(plan) for plan in training))
    return summed / sum(plan.size.train for plan in training)


class Forecast:
    """The mean of the curves that fit `outcomes`. With none, the curve of an easy task."""

    def __init__(self, chance: float, outcomes: Sequence[Outcome] = ()) -> None:
        self.outcomes, self._chance = tuple(outcomes), chance
        deviations = np.linspace(-3, 3, 41) if outcomes else np.zeros(1)
        self._halfways = _HALFWAY * np.exp(_HALFWAY_SPREAD * deviations)
        self._ceilings = np.linspace(1, self._chance, 201 if outcomes else 1)[:, None]
        misfit = deviations**2 + np.zeros_like(self._ceilings)
        for outcome in outcomes:
            error = math.hypot(outcome.error, _CURVE_ERROR)
            misfit += ((self._curves(outcome.noise) - outcome.accuracy) / error) ** 2
        weights = np.exp((misfit.min() - misfit) / 2)
        self._weights = weights / weights.sum()

    def accuracy(self, noise: float) -> float:
        return float((self._weights * self._curves(noise)).sum())

    def range(self, noise: float) -> tuple[float, float]:
        """Where a run should land. Without outcomes, from chance to the easiest task's accuracy."""
        if not self.outcomes:
            halfway = _HALFWAY * math.exp(2 * _HALFWAY_SPREAD)
            return self._chance, self._chance + (1 - self._chance) / (1 + (noise / halfway) ** 2)
        curves = self._curves(noise)
        ends = np.quantile(curves, (0.025, 0.975), weights=self._weights, method="inverted_cdf")
        # The curve's shape is a guess, which counts for more the further it is taken.
        tried = (outcome.noise for outcome in self.outcomes)
        reach = min(abs(math.log((noise + 1e-4) / (other + 1e-4))) for other in tried)
        slack = 2 * _CURVE_ERROR * (1 + reach)
        return max(0.0, float(ends[0]) - slack), min(1.0, float(ends[1]) + slack)

    def noise_for(self, accuracy: float) -> float | None:
        """The most noise at which `accuracy` is reached; None if less noise would not reach it."""
        if self.accuracy(1e-6) <= accuracy:
            return None
        if self.accuracy(100) >= accuracy:
            return math.inf
        from scipy.optimize import brentq  # A run needs it only for a target.

        return float(brentq(lambda noise: self.accuracy(noise) - accuracy, 1e-6, 100))

    def _curves(self, noise: float) -> NDArray[np.float64]:
        return self._chance + (self._ceilings - self._chance) / (1 + (noise / self._halfways) ** 2)


def projection(records: Sequence[RoundRecord], last_round: int) -> tuple[float, float] | None:
    """The accuracy that the trend reaches in `last_round`, and its standard error.

    The trend is a line in the logarithm of the round, which never falls. Learning slows faster
    than that, so it errs on the high side. None until a third of the rounds have been scored.
    """
    by_round = {record.round: record.scores["accuracy"] for record in records if record.scores}
    scored = [(round, accuracy.value, accuracy.noise) for round, accuracy in by_round.items()]
    if len(scored) < max(_LEAST_TREND_ROUNDS, last_round / 3):
        return None
    rounds, accuracies, noises = np.array(scored).T
    weights = 1 / np.hypot(noises, _CURVE_ERROR / 2)
    ahead = np.log(rounds / last_round)
    (slope, final), covariance = np.polyfit(ahead, accuracies, 1, w=weights, cov="unscaled")
    level = np.average(accuracies, weights=weights**2)
    return min(1.0, float(final if slope > 0 else level)), math.sqrt(covariance[1, 1])
