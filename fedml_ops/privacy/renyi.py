"""Rényi divergences of releases. They add up even when a release is chosen from earlier ones."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, logsumexp

from fedml_ops.privacy.pairs import Pair, Step, worst_case
from fedml_ops.protocol.release import Release

Orders = tuple[float, ...]

ORDERS: Orders = (
    *(1 + tenths / 10 for tenths in range(1, 100)),
    *range(11, 64),
    *(64, 80, 96, 128, 160, 192, 256, 384, 512, 768, 1024),
)
_EDGE_MARGIN = 1e-4
Floats = NDArray[np.float64]

_HIGHEST_ORDER = 256
"""An order needs as many moments as it is high. Those above this one get no bound."""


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


def taylor_divergence(releases: Iterable[Release], orders: Orders = ORDERS) -> Floats:
    """The bound of Birrell, Ebrahimi, Behnia and Pacheco (2024), for the Rényi accountants.

    Under add/remove it equals `divergence`. Under replace-one it is a Taylor expansion to fourth
    order in the sampling rate, for fixed-size and for Poisson batches.
    """
    total = np.zeros(len(orders))
    for r in releases:
        if r.adjacency == "replace_one" and r.sampler in ("poisson", "fixed") and r.sigma > 0:
            step = _taylor_step(r.sampler == "fixed", r.sampling_rate, r.sigma, orders)
            total += r.priced_steps * step
        else:
            total += divergence([r], orders)
    return total


@lru_cache(maxsize=4096)
def _taylor_step(fixed: bool, q: float, sigma: float, orders: Orders) -> Floats:
    alpha = np.minimum(orders, _HIGHEST_ORDER)
    log_b = _log_moment_bounds((2 if fixed else 1) / sigma, math.ceil(alpha.max()) + 4)
    high, low = (4 / sigma**2, 2 / sigma**2) if fixed else (1 / sigma**2, -1 / sigma**2)
    log_l = high + math.log(-math.expm1(low - high))
    terms = [
        np.zeros(len(alpha)),
        np.log(q**2 * alpha * (alpha - 1)) + log_l,
        np.log(q**3 / 6 * _third_order(alpha)) + log_b[3],
        *(_log_remainder(alpha, q, log_b, j) for j in range(5)),
    ]
    return np.where(alpha == orders, np.logaddexp.reduce(terms) / (alpha - 1), np.inf)


def _log_moment_bounds(mu: float, highest: int) -> Floats:
    """ln Bₖ for k up to `highest`, where Bₖ ≥ E|R − 1|ᵏ and R is the ratio of N(μ, 1) to N(0, 1).

    The paper's alternating sum for the even moments cancels in floating point. As integrals they
    have no negative term.
    """
    even, step = np.arange(0, highest + 2, 2), 0.25
    reach = 12 + math.sqrt(highest)
    z = np.arange(-reach, mu * even[-1] + reach, step)
    log_ratio = mu * z - mu**2 / 2
    distance = -np.expm1(-np.abs(log_ratio))
    log_distance = np.maximum(log_ratio, 0) + np.log(distance.clip(min=1e-300))
    terms = even[:, None] * log_distance - z**2 / 2
    log_moments = logsumexp(terms, axis=1) + math.log(step / math.sqrt(2 * math.pi))
    return np.interp(np.arange(highest + 1), even, log_moments)


def _third_order(alpha: Floats) -> Floats:
    total = np.full(len(alpha), 3.0)
    for j in range(4):
        product = _falling(alpha, j) * _rising(alpha - 1, 3 - j) / alpha**3
        total += math.comb(3, j) * np.abs(alpha / (alpha - 1) * product - 1)
    return (alpha - 1) * alpha**2 * total


def _log_remainder(alpha: Floats, q: float, log_b: Floats, j: int) -> Floats:
    """The logarithm of term `j` of the expansion's remainder."""
    spans, span_of = np.unique(np.maximum(np.ceil(alpha) - j, 0), return_inverse=True)
    i = np.arange(int(spans[-1]) + 1)
    left = spans[:, None] - i
    log_ways = gammaln(spans + 1)[:, None] - gammaln(np.abs(left) + 1) + gammaln(5) - gammaln(5 + i)
    series = np.where(left >= 0, i * math.log(q) + log_b[4 + i] + log_ways, -np.inf)
    log_integral = np.where(
        alpha <= j,
        (alpha - j) * math.log1p(-q) + log_b[4],
        np.logaddexp(log_b[4], np.logaddexp.reduce(series, axis=1))[span_of],
    )
    factor = q**4 / 24 * math.comb(4, j) * np.abs(_falling(alpha, j)) * _rising(alpha - 1, 4 - j)
    with np.errstate(divide="ignore"):
        return np.log(factor) + (j - alpha - 3) * math.log1p(-q) + log_integral


def _falling(x: Floats, count: int) -> Floats:
    return np.prod(x[:, None] - np.arange(count), axis=1)


def _rising(x: Floats, count: int) -> Floats:
    return np.prod(x[:, None] + np.arange(count), axis=1)
