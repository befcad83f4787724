"""Accuracy as a function of noise, and what would bring a target within reach.

Accuracy falls from a ceiling to chance as 1 / (1 + (noise / halfway)²). The shape and the usual
halfway point come from `benchmarks/noise_and_accuracy.py`. Earlier runs correct the curve: each
leaves a line of released values in `outcomes.jsonl`, which may be deleted.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError, field_validator

from fedml_ops.common.schema import Schema
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.coordinator.events import RoundRecord
from fedml_ops.planning.widths import USUAL_ACCURACY
from fedml_ops.privacy import accounting
from fedml_ops.privacy.calibration import rough_sigma
from fedml_ops.protocol.recipe import DEFAULT_TASK, ModelSpec
from fedml_ops.protocol.release import AS_PLANNED, Release, SitePlan
from fedml_ops.reporting import figures

_FILE = "outcomes.jsonl"
_MOST_RECENT = 20
_HALFWAY, _HALFWAY_SPREAD = 0.025, 0.6
"""The noise at which half the gain over chance is lost, and the deviation of its logarithm."""
_CURVE_ERROR = 0.02
_LEAST_TREND_ROUNDS = 3


class Outcome(Schema):
    format_version: Literal[1] = 1
    task: str
    noise: float
    """See `total_noise`."""
    accuracy: float
    error: float
    """The standard deviation of `accuracy`, from privacy noise and from the number of units."""

    @field_validator("task")
    @classmethod
    def _upgraded(cls, stored: str) -> str:
        """Earlier releases called the default task `files`."""
        return stored.replace(', "files", ', f', "{DEFAULT_TASK}", ', 1)


def kind_of(pipeline: Pipeline, model: ModelSpec) -> str:
    """Runs are comparable if this is the same."""
    data = pipeline.data.synthetic or model.task
    return json.dumps(
        [pipeline.name, data, model.name, model.head, model.pool_layers, model.labels]
    )


def comparable(home: Path, task: str) -> list[Outcome]:
    outcomes = []
    with suppress(OSError):
        for line in (home / _FILE).read_bytes().splitlines():
            with suppress(ValidationError):
                outcomes.append(Outcome.model_validate_json(line))
    return [outcome for outcome in outcomes if outcome.task == task][-_MOST_RECENT:]


def remember(home: Path, outcome: Outcome) -> None:
    """A home that cannot be written to does not fail a finished run."""
    with suppress(OSError), (home / _FILE).open("ab", buffering=0) as file:
        file.write(outcome.model_dump_json().encode() + b"\n")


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

    def assumed(self, noise: float) -> float:
        """The accuracy for which to give the widths of intervals."""
        return (
            round(min(max(self.accuracy(noise), 0.02), 0.98), 2)
            if self.outcomes
            else USUAL_ACCURACY
        )

    def range(self, noise: float) -> tuple[float, float] | None:
        """Where a run should land. Without outcomes, nothing tells how hard the task is."""
        if not self.outcomes:
            return None
        curves = self._curves(noise)
        ends = np.quantile(curves, (0.025, 0.975), weights=self._weights, method="inverted_cdf")
        # The curve's shape is a guess, which counts for more the further it is taken.
        tried = (outcome.noise for outcome in self.outcomes)
        reach = min(abs(math.log((noise + 1e-4) / (other + 1e-4))) for other in tried)
        slack = 2 * _CURVE_ERROR * (1 + reach)
        low, high = (ends + np.array([-slack, slack])).clip(0, 1).round(3).tolist()
        return low, high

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
    scored = [(round, one.value, one.noise) for round, one in by_round.items() if one.is_known]
    if len(scored) < max(_LEAST_TREND_ROUNDS, last_round / 3):
        return None
    rounds, accuracies, noises = np.array(scored).T
    weights = 1 / np.hypot(noises, _CURVE_ERROR / 2)
    ahead = np.log(rounds / last_round)
    (slope, final), covariance = np.polyfit(ahead, accuracies, 1, w=weights, cov="unscaled")
    level = np.average(accuracies, weights=weights**2)
    return min(1.0, float(final if slope > 0 else level)), math.sqrt(covariance[1, 1])


def out_of_reach(target: float | None, plans: Sequence[SitePlan], curve: Forecast) -> list[str]:
    """A warning if the forecast for `plans` is below `target`."""
    if target is None or (expected := curve.accuracy(total_noise(plans))) >= target:
        return []
    count = len(curve.outcomes)
    basis = figures.count(count, "comparable run") if count else "the noise, on an easy task"
    amount = f"about {expected:.2f}" + (" at best" if not count else "")
    head = f"Accuracy {target:g} looks out of reach: expect {amount}, from {basis}."
    return [f"{head} {remedies(target, plans, curve)}"]


def remedies(target: float, plans: Sequence[SitePlan], curve: Forecast) -> str:
    plans = [plan for plan in plans if plan.of_kind("gradient")]
    noise, weakest = total_noise(plans), max(plans, key=site_noise)
    if noise == 0:
        return "There is no noise to blame: try another model, more rounds or more records."
    records = weakest.size.train + weakest.size.validation
    lines = [
        f"The limiting site is {weakest.site}, with the most noise for its {records:,} records."
    ]
    wanted = curve.noise_for(target)
    if wanted is None:
        lines[0] += (
            f" But even without noise, expect {curve.accuracy(0):.2f}: try another model, or LoRA."
        )
    factor = noise / wanted if wanted and wanted < noise else 2.0
    reached = f"about {curve.accuracy(noise / factor):.2f}"

    extra = (factor - 1) * sum(plan.size.train for plan in plans) / (1 - weakest.validation_share)
    spent = accounting.epsilon(_training(weakest), weakest.delta, weakest.accountant)
    mu_squared = accounting.gaussian_mu_squared(spent, weakest.delta)
    larger = accounting.gaussian_epsilon(mu_squared * factor**2, weakest.delta)
    lines += [
        f"More records: {_two_digits(extra):,.0f} more, there or elsewhere, give {reached}.",
        f"A larger ε: {_two_digits(larger):g} in place of {spent:.3g} there, and as much less "
        f"noise at the other sites, gives {reached}.",
        _other_sampler(weakest, noise, curve),
        _fewer_rounds(weakest, spent, noise, curve),
    ]
    return "\n  - ".join(lines)


def _other_sampler(plan: SitePlan, noise: float, curve: Forecast) -> str:
    last = plan.of_kind("gradient")[-1]
    if last.sampler == "full":
        return "Another sampler: none has less noise than these full batches."
    if last.sampler == "fixed" and last.adjacency == "add_remove":
        return (
            f"Another sampler: truncated bounds the batch too, with σ = {last.sigma / 2:.3g} in "
            f"place of {last.sigma:.3g}, and gives about {curve.accuracy(noise / 2):.2f}."
        )
    steps = plan.of_kind("gradient")
    full = [r.model_copy(update={"sampler": "full", "sampling_rate": 1.0}) for r in steps]
    spent = accounting.epsilon(steps, plan.delta, plan.accountant)
    sigma = rough_sigma(full, spent, plan.delta)
    quieter = plan.model_copy(
        update={"releases": tuple(r.model_copy(update={"sigma": sigma}) for r in full)}
    )
    ratio = min(1.0, site_noise(quieter) / site_noise(plan))
    return (
        f"Another sampler: full batches have {1 - ratio:.0%} less noise, and give about "
        f"{curve.accuracy(noise * ratio):.2f}."
    )


def _fewer_rounds(plan: SitePlan, epsilon: float, noise: float, curve: Forecast) -> str:
    steps = plan.of_kind("gradient")
    half, last = steps[::2], steps[-1]
    if len(steps) == 1:
        return "Fewer rounds: this site trains in one only."
    ratio = rough_sigma(half, epsilon, plan.delta) / rough_sigma(steps, epsilon, plan.delta)
    overall = noise * ratio * math.sqrt(len(steps) / len(half))
    return (
        f"Fewer rounds: {len(half)} like these in place of {len(steps)} lower σ from "
        f"{last.sigma:.3g} to {last.sigma * ratio:.3g}, but average over fewer steps, and give "
        f"about {curve.accuracy(overall):.2f}."
    )


def _training(plan: SitePlan) -> list[Release]:
    return [r.assuming(AS_PLANNED) for r in (*plan.reused, *plan.releases) if r.side == "train"]


def _two_digits(value: float) -> float:
    """Rounded up."""
    return accounting.round_up(value, 1 - math.floor(math.log10(value)))
