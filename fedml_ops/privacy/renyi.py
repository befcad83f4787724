"""Rényi divergences of releases, under add/remove adjacency."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fedml_ops.schema.release import Release

Orders = tuple[float, ...]

ORDERS: Orders = (
    *(1 + tenths / 10 for tenths in range(1, 100)),
    *range(11, 64),
    *(64, 80, 96, 128, 160, 192, 256, 384, 512, 768, 1024),
)


def divergence(releases: Iterable[Release], orders: Orders = ORDERS) -> NDArray[np.float64]:
    """The Rényi divergence of all of `releases` together, at each order."""
    total = np.zeros(len(orders))
    for release in releases:
        total += release.steps * _step(release.sampling_rate, release.sigma, orders)
    return total


def conversion_cost(delta: float, orders: Orders) -> NDArray[np.float64]:
    """What turning a divergence into (ε, δ) adds to it (Canonne, Kamath and Steinke 2020)."""
    alpha = np.array(orders)
    cost: NDArray[np.float64] = np.log1p(-1 / alpha) - np.log(alpha * delta) / (alpha - 1)
    return cost


def to_epsilon(rho: NDArray[np.float64], delta: float, orders: Orders = ORDERS) -> float:
    if not rho.any():
        return 0.0
    return max(0.0, float(np.min(rho + conversion_cost(delta, orders))))


@lru_cache(maxsize=16384)
def _step(rate: float, sigma: float, orders: Orders) -> NDArray[np.float64]:
    if sigma == 0:
        return np.full(len(orders), np.inf)
    if rate == 1:
        return np.array(orders) / (2 * sigma**2)
    return np.array([_log_moment(rate, sigma, order) / (order - 1) for order in orders])


def _log_moment(rate: float, sigma: float, order: float) -> float:
    """ln E[(1 − q + q·exp((2z − 1)/2σ²))^α] for z ~ N(0, σ²) (Mironov, Talwar and Zhang 2019).

    dp-accounting bounds this loosely at fractional orders, and Opacus needs torch. The integrand
    is analytic within πσ² of the real line, so on this grid the trapezoid rule is exact to
    rounding.
    """
    step = min(sigma / 2, sigma**2 / 2)
    z = np.arange(-12 * sigma, order + 12 * sigma, step)
    ratio = np.logaddexp(math.log1p(-rate), math.log(rate) + (2 * z - 1) / (2 * sigma**2))
    terms = order * ratio - z**2 / (2 * sigma**2)
    top = float(terms.max())
    integral = float(np.exp(terms - top).sum()) * step / (sigma * math.sqrt(2 * math.pi))
    return max(0.0, top + math.log(integral))
