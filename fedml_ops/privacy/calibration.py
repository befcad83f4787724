"""From a target ε to σ."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat

from fedml_ops.common.errors import InputError
from fedml_ops.privacy import accounting
from fedml_ops.protocol.release import Accountant, Release

LEAST_SAMPLED_SIGMA = 0.25
"""Below this a sampled step's privacy loss distribution grows too wide to compute quickly."""
_LEAST_SIGMA, _MOST_SIGMA = 0.01, 1e6
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Stage:
    """Releases that get one σ, and the share of the budget that they may use."""

    releases: tuple[Release, ...]
    share: float


def calibrate_stages(
    stages: Sequence[Stage],
    *,
    epsilon: float,
    delta: float,
    accountant: Accountant,
    after: tuple[Release, ...] = (),
) -> list[Release]:
    """The stages' releases, with σ set so that with `after` they cost at most (ε, δ).

    Shares are relative, and measured in μ² of the Gaussian mechanism with that (ε, δ), the
    currency in which full-batch steps add up. The last stage takes all that is left.
    """
    stages = [stage for stage in stages if stage.releases]
    spent = accounting.mu_squared(after)
    free = accounting.gaussian_mu_squared(epsilon, delta) - spent
    shares = [stage.share for stage in stages]
    done = after
    for count, stage in enumerate(stages, 1):
        target = epsilon
        if count < len(stages) and free > 0:
            share = sum(shares[:count]) / sum(shares)
            target = accounting.gaussian_epsilon(spent + free * share, delta)
        sigma = calibrate(
            stage.releases, epsilon=target, delta=delta, accountant=accountant, after=done
        )
        done += _with_sigma(stage.releases, sigma)
    return list(done[len(after) :])


@lru_cache(maxsize=4096)
def calibrate(
    releases: tuple[Release, ...],
    *,
    epsilon: float,
    delta: float,
    accountant: Accountant,
    after: tuple[Release, ...] = (),
) -> float:
    """A σ for `releases` that keeps them, with those of `after`, within (ε, δ).

    It is within 0.05% of the least such σ, except that sampled steps never get less than
    `LEAST_SAMPLED_SIGMA`, or twice that for fixed-size batches.

    Raises:
        InputError: No σ is large enough.
    """

    def sigma_at(log_sigma: float) -> float:
        return accounting.round_up(math.exp(log_sigma), 5)

    @lru_cache
    def cost(sigma: float) -> float:
        return accounting.epsilon(after + _with_sigma(releases, sigma), delta, accountant)

    def excess(log_sigma: float) -> float:
        return cost(sigma_at(log_sigma)) - epsilon

    floors = {"full": _LEAST_SIGMA, "fixed": 2 * LEAST_SAMPLED_SIGMA}
    floor = math.log(max(floors.get(r.sampler, LEAST_SAMPLED_SIGMA) for r in releases))
    guess = max(math.exp(floor), rough_sigma(releases, epsilon, delta))
    if any(release.sampler != "full" for release in (*after, *releases)):
        before = accounting.epsilon(after, delta, accountant)
        guess = _better_guess(cost, guess, before, epsilon, delta)
    low = high = max(floor, math.log(guess) + _TOLERANCE / 2)
    strides = chain((_TOLERANCE, 0.003, 0.03), repeat(0.3))
    while excess(high) > 0:
        low, high = high, high + next(strides)
        if high > math.log(_MOST_SIGMA):
            raise InputError(
                f"No amount of noise reaches ε = {epsilon:g} at δ = {delta:g} with the "
                f"{accountant} accountant. Raise privacy.epsilon or privacy.delta."
            )
    while excess(low) <= 0 and low > floor:
        low, high = max(floor, low - next(strides)), low
    if excess(low) <= 0:
        high = low
    elif high - low > 2 * _TOLERANCE:
        from scipy.optimize import brentq  # Full batches never get here.

        high = brentq(excess, low, high, xtol=_TOLERANCE)
    sigma = sigma_at(high)
    while cost(sigma) > epsilon - 1e-9:
        sigma = accounting.round_up(sigma * (1 + _TOLERANCE), 5)
    return sigma


def rough_sigma(
    releases: Sequence[Release], epsilon: float, delta: float, share: float = 1
) -> float:
    """σ by the central limit theorem, for a `share` of the budget. It guarantees nothing."""
    exposure = sum(release.priced_steps * release.sampling_rate**2 for release in releases)
    ratio = share * accounting.gaussian_mu_squared(epsilon, delta) / exposure
    full = all(release.sampler == "full" for release in releases)
    return releases[0].sensitivity / math.sqrt(ratio if full else math.log1p(ratio))


def _better_guess(
    cost: Callable[[float], float], sigma: float, before: float, epsilon: float, delta: float
) -> float:
    """A few secant steps, since each `cost` is slow, and as μ² it is nearly linear in 1/σ².

    `before` is the cost at infinite σ. Where that is far from true, at small σ, it gives up.
    """

    def mu_squared(epsilon: float) -> float:
        return accounting.gaussian_mu_squared(epsilon, delta) if epsilon > 0 else 0.0

    last_x, last_y = 0.0, mu_squared(min(before, epsilon))
    for _ in range(4):
        if cost(sigma) > 10 * epsilon:
            break
        x, y = sigma**-2, mu_squared(cost(sigma))
        aim = x + (mu_squared(epsilon) - y) * (x - last_x) / (y - last_y) if y != last_y else 0
        if not x / 100 < aim < min(100 * x, (2 * LEAST_SAMPLED_SIGMA) ** -2):
            break
        last_x, last_y, sigma = x, y, aim**-0.5
        if abs(aim / x - 1) < 0.01:
            break
    return sigma


def _with_sigma(releases: Sequence[Release], sigma: float) -> tuple[Release, ...]:
    return tuple(release.model_copy(update={"sigma": sigma}) for release in releases)
