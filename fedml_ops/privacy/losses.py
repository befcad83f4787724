"""Privacy loss distributions of releases. All discretisation errs towards a larger loss."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np
from dp_accounting import NeighboringRelation
from dp_accounting.pld import pld_pmf, privacy_loss_mechanism
from dp_accounting.pld import privacy_loss_distribution as pld

from fedml_ops.privacy import pairs
from fedml_ops.privacy.pairs import Pair, Step
from fedml_ops.schema.release import Release

Steps = tuple[tuple[Step, int], ...]


def mu_squared(releases: Sequence[Release]) -> float:
    """Full-batch steps together are one Gaussian mechanism with noise 1/μ."""
    return sum(r.steps * (r.sensitivity / r.sigma) ** 2 if r.sigma else math.inf for r in releases)


def distinct_steps(releases: Sequence[Release]) -> Steps:
    """Each kind of step, and how often it is taken."""
    steps: Counter[Step] = Counter()
    for release in releases:
        if release.sampler != "full":
            steps[pairs.worst_case(release)] += release.steps
    if full := mu_squared([release for release in releases if release.sampler == "full"]):
        steps[pairs.gaussian(full**-0.5)] = 1
    return tuple(steps.items())


def compose(steps: Steps, rough_epsilon: float) -> pld.PrivacyLossDistribution:
    # Any grid gives an upper bound. One well below a step's typical loss, q/σ, gives a tight
    # one; the floor bounds memory, and powers of two let calls share their distributions.
    wanted = min(0.004, 0.04 * min(step[0].rate / step[0].sigma for step, _ in steps))
    floor = max(1.25e-4 * min(1.0, rough_epsilon), 2e-5 * rough_epsilon, 1e-6)
    grid = 2.0 ** math.floor(math.log2(max(wanted, floor)))
    parts = [_repeated(step, count, grid) for step, count in steps]
    return reduce(lambda left, right: left.compose(right), parts)


@lru_cache(maxsize=64)
def _repeated(step: Step, count: int, grid: float) -> pld.PrivacyLossDistribution:
    """Calibration tries many σ for one stage after the same earlier stages."""
    return _step(step, grid) if count == 1 else _step(step, grid).self_compose(count)


@lru_cache(maxsize=256)
def _step(step: Step, grid: float) -> pld.PrivacyLossDistribution:
    usual, *others = step
    mixture = _pair(usual, grid)
    for other in others:
        mixture = _pair(other, grid).compute_mixture(mixture, other.weight)
    return mixture


def _pair(pair: Pair, grid: float) -> pld.PrivacyLossDistribution:
    if pair.shape == "symmetrised":
        return _symmetrised(pair, grid)
    relations = {
        "one_sided": NeighboringRelation.ADD_OR_REMOVE_ONE,
        "two_sided": NeighboringRelation.REPLACE_ONE,
    }
    return pld.from_gaussian_mechanism(
        pair.sigma,
        sampling_prob=pair.rate,
        value_discretization_interval=grid,
        pessimistic_estimate=True,
        neighboring_relation=relations[pair.shape],
    )


def _symmetrised(pair: Pair, grid: float) -> pld.PrivacyLossDistribution:
    """δ(ε) is that of removing a unit for ε ≥ 0, and δ(−ε) = 1 − e^(−ε)·(1 − δ(ε))."""
    removal = privacy_loss_mechanism.GaussianPrivacyLoss(pair.sigma, sampling_prob=pair.rate)
    top = math.ceil(removal.connect_dots_bounds().epsilon_upper / grid)
    epsilons = np.arange(top + 1) * grid
    deltas = removal.get_delta_for_epsilon(epsilons)
    mirrored = (deltas * np.exp(-epsilons) - np.expm1(-epsilons))[:0:-1]
    profile = np.concatenate([mirrored, deltas]).clip(0, 1)
    return pld.PrivacyLossDistribution(
        pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(grid, -top, top, profile)
    )
