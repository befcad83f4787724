"""Rényi divergences of releases. They add up even when a release is chosen from earlier ones."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fedml_ops.privacy.pairs import Pair, Step, worst_case
from fedml_ops.protocol.release import Release

Orders = tuple[float, ...]

ORDERS: Orders = (
    *(1 + tenths / 10 for tenths in range(1, 100)),
    *range(11, 64),
    *(64, 80, 96, 128, 160, 192, 256, 384, 512, 768, 1024),
)
_EDGE_MARGIN = 1e-4


def divergence(releases: Iterable[Release], orders: Orders = ORDERS) -> NDArray[np.float64]:
    """The Rényi divergence of all of `releases` together, at each order.

    It always bounds that of adding or removing a unit. It bounds that of replacing one only if
    every release is priced for that.
    """
    total = np.zeros(len(orders))
    for release in releases:
        total += release.priced_steps * _step(worst_case(release), orders)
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
def _step(step: Step, orders: Orders) -> NDArray[np.float64]:
    if step[0].sigma == 0:
        return np.full(len(orders), np.inf)
    logs = [math.log(pair.weight) + _log_moments(pair, orders) for pair in step if pair.weight]
    return np.maximum(0, np.logaddexp.reduce(logs)) / (np.array(orders) - 1)


def _log_moments(pair: Pair, orders: Orders) -> NDArray[np.float64]:
    """ln E[(P/Q)^α] under Q, for the pair's worse order (Mironov, Talwar and Zhang 2019).

    dp-accounting bounds this loosely at fractional orders, and Opacus needs torch. The integrands
    are analytic within πσ² of the real line, so on these grids the trapezoid rule is exact to
    rounding, except at the symmetrised pair's edge, for which `_EDGE_MARGIN` allows.
    """
    shape, rate, sigma, _ = pair
    if shape == "one_sided" and rate == 1:
        return np.array(orders) * (np.array(orders) - 1) / (2 * sigma**2)
    step = min(sigma, sigma**2) / {"one_sided": 2, "two_sided": 4, "symmetrised": 8}[shape]
    reach = 2 if shape == "two_sided" else 1
    start = 0.5 + step if shape == "symmetrised" else -12 * sigma - (reach - 1)
    z = np.arange(start, reach * max(orders) + 12 * sigma, step)

    def log_ratio(z: NDArray[np.float64]) -> NDArray[np.float64]:
        absent = math.log1p(-rate) if rate < 1 else -math.inf
        return np.logaddexp(absent, math.log(rate) + (2 * z - 1) / (2 * sigma**2))

    log_q = math.log(step / (sigma * math.sqrt(2 * math.pi))) - z**2 / (2 * sigma**2)
    loss = log_ratio(z)
    if shape == "two_sided":
        log_q, loss = log_q + log_ratio(-z), loss - log_ratio(-z)

    def log_moment(order: float) -> float:
        near = slice(np.searchsorted(z, reach * order + 12 * sigma))
        terms = log_q[near] + order * loss[near]
        if shape == "symmetrised":
            # Each positive loss L has a mirror image, and the rest of the mass is at 0. That adds
            # e^(αL) + e^((1−α)L) − e^L − 1 to a moment of 1.
            terms += np.log(np.expm1(-order * loss[near]) * np.expm1((1 - order) * loss[near]))
            terms = np.append(terms + _EDGE_MARGIN, 0)
        top = float(terms.max())
        return top + math.log(np.exp(terms - top).sum())

    return np.array([log_moment(order) for order in orders])
