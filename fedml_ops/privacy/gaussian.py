"""The exact privacy curve of one Gaussian release (Balle and Wang 2018, theorem 8).

μ is the sensitivity over the noise. Any number of full-batch steps are one release, whose μ² is the
sum of theirs. dp-accounting has the same curve, but takes a second to import.
"""

import math
from collections.abc import Callable
from functools import lru_cache

from scipy.special import log_ndtr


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
