"""From releases to ε. Neighbouring data sets differ by one unit, added or removed."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce

import dp_accounting
from dp_accounting.pld import privacy_loss_distribution as pld

from fedml_ops.privacy import renyi
from fedml_ops.schema.release import SIDES, Accountant, Release, SitePlan

_Steps = tuple[tuple[float, float, int], ...]
"""Sampling rate, σ and count."""


def epsilon(releases: Sequence[Release], delta: float, accountant: Accountant = "pld") -> float:
    """An upper bound on ε for units that take part in every one of `releases`.

    The noise, rates and step counts must have been fixed before the first release. For plans
    chosen from earlier results, see `budget`. With `pld`, full batches are priced exactly.
    """
    if any(release.sigma == 0 for release in releases):
        return math.inf
    if accountant == "pld" and all(release.sampler == "full" for release in releases):
        return gaussian_epsilon(mu_squared(releases), delta)
    by_renyi = renyi.to_epsilon(renyi.divergence(releases), delta)
    if accountant == "rdp":
        return by_renyi
    # Both are upper bounds. The PLD's is the lower one, unless δ is below its rounding error.
    return min(by_renyi, _pld_epsilon(_distinct_steps(releases), delta, by_renyi))


def site_epsilon(releases: Sequence[Release], delta: float, accountant: Accountant) -> float:
    """ε of one site, whose training and validation units are disjoint: the larger of the two."""
    return max(
        epsilon([release for release in releases if release.side == side], delta, accountant)
        for side in SIDES
    )


def plan_epsilon(plan: SitePlan, through_round: float = math.inf) -> float:
    """ε of a plan, or of its releases up to a round, rounded up."""
    releases = [release for release in plan.releases if release.round <= through_round]
    return round_up(site_epsilon([*plan.reused, *releases], plan.delta, plan.accountant))


def round_up(value: float, digits: int = 4) -> float:
    if math.isinf(value):
        return value
    nearest = round(value, digits)
    return nearest if nearest >= value else round(nearest + 10.0**-digits, digits)


def mu_squared(releases: Iterable[Release]) -> float:
    """Full-batch steps together are one Gaussian mechanism with noise 1/μ."""
    return sum(r.steps / r.sigma**2 if r.sigma else math.inf for r in releases)


@lru_cache(maxsize=4096)
def gaussian_epsilon(mu_squared: float, delta: float) -> float:
    if mu_squared == 0:
        return 0.0
    return float(dp_accounting.get_epsilon_gaussian(mu_squared**-0.5, delta))


def gaussian_mu_squared(epsilon: float, delta: float) -> float:
    return float(dp_accounting.get_sigma_gaussian(epsilon, delta)) ** -2


def _distinct_steps(releases: Sequence[Release]) -> _Steps:
    steps: Counter[tuple[float, float]] = Counter()
    for release in releases:
        if release.sampler == "poisson":
            steps[release.sampling_rate, release.sigma] += release.steps
    if full := mu_squared(release for release in releases if release.sampler == "full"):
        steps[1.0, full**-0.5] = 1
    return tuple((rate, sigma, count) for (rate, sigma), count in steps.items())


@lru_cache(maxsize=16384)
def _pld_epsilon(steps: _Steps, delta: float, rough_epsilon: float) -> float:
    # Any grid gives an upper bound. One well below a step's typical loss, q/σ, gives a tight
    # one; the floor bounds memory, and powers of two let calls share their distributions.
    wanted = min(0.004, 0.04 * min(rate / sigma for rate, sigma, _ in steps))
    floor = max(1.25e-4 * min(1.0, rough_epsilon), 2e-5 * rough_epsilon, 1e-6)
    grid = 2.0 ** math.floor(math.log2(max(wanted, floor)))
    parts = [_step(rate, sigma, grid).self_compose(n) for rate, sigma, n in steps]
    composed = reduce(lambda left, right: left.compose(right), parts)
    return float(composed.get_epsilon_for_delta(delta))


@lru_cache(maxsize=256)
def _step(rate: float, sigma: float, grid: float) -> pld.PrivacyLossDistribution:
    return pld.from_gaussian_mechanism(
        sigma, sampling_prob=rate, value_discretization_interval=grid, pessimistic_estimate=True
    )
