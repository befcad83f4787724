"""From releases to ε, each release priced for its own sampler and adjacency."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fedml_ops.privacy import losses, renyi
from fedml_ops.privacy.losses import gaussian_epsilon as gaussian_epsilon
from fedml_ops.privacy.losses import gaussian_mu_squared as gaussian_mu_squared
from fedml_ops.privacy.losses import least
from fedml_ops.privacy.losses import mu_squared as mu_squared
from fedml_ops.protocol.release import AS_PLANNED, SIDES, Accountant, Release, SitePlan, assuming

_GAUSSIAN_SLACK = 0.1
"""The share of δ that `gaussian_bound` may use."""


def epsilon(releases: Sequence[Release], delta: float, accountant: Accountant = "pld") -> float:
    """An upper bound on ε for units that take part in every one of `releases`.

    The noise, rates and step counts must have been fixed before the first release. For plans
    chosen from earlier results, see `budget`. With `pld`, full batches are priced exactly.
    If the releases mix adjacencies, the bound is for add/remove.
    """
    if any(release.sigma == 0 for release in releases):
        return math.inf
    if needs_gaussian_bound(releases):
        slack = _GAUSSIAN_SLACK * delta
        return gaussian_epsilon(gaussian_bound(tuple(releases), slack), delta - slack)
    if accountant == "pld" and all(release.sampler == "full" for release in releases):
        return gaussian_epsilon(mu_squared(releases), delta)
    if accountant != "pld":
        return renyi.to_epsilon(renyi.taylor_divergence(releases), delta)
    by_renyi = renyi.to_epsilon(renyi.divergence(releases), delta)
    # Both are upper bounds. The PLD's is the lower one, unless δ is below its rounding error.
    return min(by_renyi, _pld_epsilon(losses.distinct_steps(releases), delta, by_renyi))


def needs_gaussian_bound(releases: Sequence[Release]) -> bool:
    return any(r.sites_per_person > 1 for r in releases) and any(
        r.sampler != "full" for r in releases
    )


@lru_cache(maxsize=4096)
def gaussian_bound(releases: tuple[Release, ...], slack: float) -> float:
    """μ² of a Gaussian mechanism that bounds a person's sites together, but for `slack` in δ.

    The person's sites may sample at different rates, and composing two different privacy loss
    distributions can cost more than composing either with itself. Gaussian bounds do not have that
    problem, since their μ² add. So one site's releases are bounded by a Gaussian first.
    """
    sites = max(release.sites_per_person for release in releases)
    at_one = [release.model_copy(update={"sites_per_person": 1}) for release in releases]
    rough = renyi.to_epsilon(renyi.divergence(at_one), slack / sites)
    epsilons = np.linspace(0, rough, 2001)
    deltas = losses.compose(losses.distinct_steps(at_one), rough).get_delta_for_epsilon(epsilons)
    # Both curves fall, so comparing each point with the next covers all that lies between them.
    needed = np.asarray(deltas)[:-1] - slack / sites
    if needed.max() <= 0:
        return 0.0
    mu = least(lambda mu: bool((losses.gaussian_delta(epsilons[1:], mu) >= needed).all()))
    return sites * mu**2


def site_epsilon(releases: Sequence[Release], delta: float, accountant: Accountant) -> float:
    """ε of one site, whose training and validation units are disjoint: the larger of the two."""
    return max(
        epsilon([release for release in releases if release.side == side], delta, accountant)
        for side in SIDES
    )


def plan_epsilon(
    plan: SitePlan, through_round: float = math.inf, honest_sites: int = AS_PLANNED
) -> float:
    """ε of a plan, or of its releases up to a round, rounded up."""
    releases = [release for release in plan.releases if release.round <= through_round]
    if plan.public:
        releases = [release for release in releases if release.side == "train"]
    seen = assuming(honest_sites, (*plan.reused, *releases))
    return round_up(site_epsilon(seen, plan.delta, plan.accountant))


def round_up(value: float, digits: int = 4) -> float:
    if math.isinf(value):
        return value
    nearest = round(value, digits)
    return nearest if nearest >= value else round(nearest + 10.0**-digits, digits)


@lru_cache(maxsize=16384)
def _pld_epsilon(steps: losses.Steps, delta: float, rough_epsilon: float) -> float:
    return float(losses.compose(steps, rough_epsilon).get_epsilon_for_delta(delta))
