"""Warnings that a target is out of reach, with what would bring it within reach."""

import math
from collections.abc import Sequence

from fedml_ops.planning import forecast
from fedml_ops.planning.forecast import Forecast
from fedml_ops.privacy import accounting
from fedml_ops.privacy.calibration import rough_sigma
from fedml_ops.protocol.release import AS_PLANNED, Release, SitePlan


def out_of_reach(target: float | None, plans: Sequence[SitePlan], curve: Forecast) -> list[str]:
    """A warning if the forecast for `plans` is below `target`."""
    if target is None or (expected := curve.accuracy(forecast.total_noise(plans))) >= target:
        return []
    count = len(curve.outcomes)
    basis = f"{count} comparable run{'s' * (count > 1)}" if count else "the noise, on an easy task"
    amount = f"about {expected:.2f}" + " at best" * (not count)
    head = f"Accuracy {target:g} looks out of reach: expect {amount}, from {basis}."
    return [f"{head} {remedies(target, plans, curve)}"]


def remedies(target: float, plans: Sequence[SitePlan], curve: Forecast) -> str:
    plans = [plan for plan in plans if plan.of_kind("gradient")]
    noise, weakest = forecast.total_noise(plans), max(plans, key=forecast.site_noise)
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
    ratio = min(1.0, forecast.site_noise(quieter) / forecast.site_noise(plan))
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
