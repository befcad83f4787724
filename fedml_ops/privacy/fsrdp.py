"""The Rényi bounds of Birrell, Ebrahimi, Behnia and Pacheco (2024), for the Rényi accountants.

Under add/remove they equal `renyi.divergence`. Under replace-one they are Taylor expansions to
fourth order in the sampling rate, for fixed-size and for Poisson batches.
"""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, logsumexp

from fedml_ops.privacy import renyi
from fedml_ops.privacy.renyi import ORDERS, Orders
from fedml_ops.protocol.release import Release

Floats = NDArray[np.float64]

_HIGHEST_ORDER = 256
"""An order needs as many moments as it is high. Those above this one get no bound."""


def divergence(releases: Iterable[Release], orders: Orders = ORDERS) -> Floats:
    """A bound on the Rényi divergence of all of `releases` together, at each order."""
    total = np.zeros(len(orders))
    for r in releases:
        if r.adjacency == "replace_one" and r.sampler in ("poisson", "fixed") and r.sigma > 0:
            step = _step(r.sampler == "fixed", r.sampling_rate, r.sigma, orders)
            total += r.priced_steps * step
        else:
            total += renyi.divergence([r], orders)
    return total


@lru_cache(maxsize=4096)
def _step(fixed: bool, q: float, sigma: float, orders: Orders) -> Floats:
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
