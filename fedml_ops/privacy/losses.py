"""Privacy loss distributions of releases. All discretisation errs towards a larger loss.

Full-batch steps are one Gaussian release, whose μ² is the sum of theirs. μ is the sensitivity over
the noise, and the exact curve is that of Balle and Wang (2018, theorem 8).
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr, ndtr

from fedml_ops.privacy import pairs
from fedml_ops.privacy.pairs import Pair, Step
from fedml_ops.protocol.release import Release

if TYPE_CHECKING:
    from dp_accounting.pld import privacy_loss_distribution as pld

Steps = tuple[tuple[Step, int], ...]
Floats = NDArray[np.float64]

_TAIL_DEVIATIONS = 9.5
"""Noise beyond this, a chance of 1e-21, counts as an infinite loss."""


@lru_cache(maxsize=4096)
def gaussian_epsilon(mu_squared: float, delta: float) -> float:
    if math.isinf(mu_squared):
        return math.inf
    mu, allowed = math.sqrt(mu_squared), math.log(delta)
    if mu == 0 or _log_delta(mu, 0) <= allowed:
        return 0.0
    return least(lambda epsilon: _log_delta(mu, epsilon) <= allowed)


@lru_cache(maxsize=4096)
def gaussian_mu_squared(epsilon: float, delta: float) -> float:
    return least(lambda sigma: _log_delta(1 / sigma, epsilon) <= math.log(delta)) ** -2


def _log_delta(mu: float, epsilon: float) -> float:
    first = log_ndtr(mu / 2 - epsilon / mu)
    ratio = epsilon + log_ndtr(-mu / 2 - epsilon / mu) - first
    return float(first + math.log(-math.expm1(ratio))) if ratio < 0 else -math.inf


def least(holds: Callable[[float], bool]) -> float:
    """The least positive number from which on `holds` does, to 13 digits and never below it."""
    low, high = 0.0, 1.0
    while not holds(high):
        low, high = high, 4 * high
    while high - low > 1e-13 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def mu_squared(releases: Sequence[Release]) -> float:
    """Full-batch steps together are one Gaussian mechanism with noise 1/μ."""
    return sum(
        r.priced_steps * (r.sensitivity / r.sigma) ** 2 if r.sigma else math.inf for r in releases
    )


def distinct_steps(releases: Sequence[Release]) -> Steps:
    """Each kind of step, and how often it is taken."""
    steps: Counter[Step] = Counter()
    for release in releases:
        if release.sampler != "full":
            steps[pairs.worst_case(release)] += release.priced_steps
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
    with np.errstate(over="ignore"):  # dp-accounting drops the tail bounds that overflow.
        return _step(step, grid) if count == 1 else _step(step, grid).self_compose(count)


@lru_cache(maxsize=256)
def _step(step: Step, grid: float) -> pld.PrivacyLossDistribution:
    usual, *others = step
    mixture = _pair(usual, grid)
    for other in others:
        mixture = _pair(other, grid).compute_mixture(mixture, other.weight)
    return mixture


def _pair(pair: Pair, grid: float) -> pld.PrivacyLossDistribution:
    """Connects the dots of the pair's δ(ε) (Doroshenko et al. 2022).

    dp-accounting has no symmetrised pair, and finds the others' δ one ε at a time, which would be
    most of the work of calibrating σ.
    """
    from dp_accounting.pld import pld_pmf  # Full batches do without its second of imports.
    from dp_accounting.pld import privacy_loss_distribution as pld

    rate, mu = pair.rate, 1 / pair.sigma
    absent = math.log1p(-rate) if rate < 1 else -math.inf
    largest_loss = np.logaddexp(absent, math.log(rate) + mu * (mu / 2 + _TAIL_DEVIATIONS))
    if pair.shape == "two_sided" and rate < 1:
        largest_loss -= absent

    def pmf(low: int, deltas: Floats) -> pld_pmf.PLDPmf:
        return pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(
            grid, low, low + len(deltas) - 1, deltas.clip(0, 1)
        )

    def mirrored(epsilons: Floats, deltas: Floats) -> Floats:
        """δ(−ε) of the pair in the other order, by ascending −ε."""
        return (deltas * np.exp(-epsilons) - np.expm1(-epsilons))[:0:-1]

    top = math.ceil(largest_loss / grid)
    epsilons = np.arange(top + 1, dtype=np.float64) * grid
    if pair.shape == "two_sided" and rate < 1:
        deltas = _two_sided_delta(epsilons, rate, mu)
    else:
        deltas = rate * gaussian_delta(_unsampled(epsilons, rate), mu)
    if pair.shape != "one_sided" or rate == 1:
        return pld.PrivacyLossDistribution(
            pmf(-top, np.concatenate([mirrored(epsilons, deltas), deltas]))
        )

    # Adding a unit loses at most −ln(1 − q).
    bottom = math.ceil(-absent / grid)
    few = np.arange(bottom + 1, dtype=np.float64) * grid
    few_deltas, possible = np.zeros_like(few), few + absent < -1e-12
    weights = -np.expm1(few[possible] + absent)
    few_deltas[possible] = weights * gaussian_delta(-_unsampled(-few[possible], rate), mu)
    return pld.PrivacyLossDistribution(
        pmf(-bottom, np.concatenate([mirrored(few, few_deltas), deltas])),
        pmf(-top, np.concatenate([mirrored(epsilons, deltas), few_deltas])),
    )


def gaussian_delta(epsilons: Floats, mu: float) -> Floats:
    """δ(ε) of the Gaussian mechanism with noise 1/μ."""
    return ndtr(mu / 2 - epsilons / mu) - np.exp(epsilons + log_ndtr(-mu / 2 - epsilons / mu))


def _unsampled(epsilons: Floats, rate: float) -> Floats:
    """The loss that sampling at `rate` amplifies to each ε: ln(1 + (e^ε − 1)/q)."""
    return epsilons + np.log1p(-np.expm1(-epsilons) * (1 - rate) / rate)


def _two_sided_delta(epsilons: Floats, rate: float, mu: float) -> Floats:
    """For ε ≥ 0. The loss passes ε at `edge` deviations of the noise."""
    with np.errstate(divide="ignore"):
        log_growth = epsilons + np.log(-np.expm1(-epsilons))
    log_sinh = log_growth - epsilons / 2 + mu**2 / 2 + math.log((1 - rate) / (2 * rate))
    edge = (epsilons / 2 + np.logaddexp(log_sinh, np.logaddexp(2 * log_sinh, 0) / 2)) / mu
    present = ndtr(mu - edge) - np.exp(epsilons + log_ndtr(-mu - edge))
    return rate * present - (1 - rate) * np.exp(log_growth + log_ndtr(-edge))
