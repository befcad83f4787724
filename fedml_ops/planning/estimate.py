"""σ in milliseconds, from a coarse privacy loss distribution. It guarantees nothing.

The accountant takes about a second for a sampled run, since it rounds every error towards a
larger ε on a fine grid. A run always uses the accountant.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from fedml_ops.privacy import pairs
from fedml_ops.privacy.calibration import LEAST_SAMPLED_SIGMA
from fedml_ops.privacy.pairs import Pair
from fedml_ops.protocol.release import Release

_DEVIATIONS = np.linspace(-8, 8, 321)
_DENSITY = np.exp(-(_DEVIATIONS**2) / 2) / np.exp(-(_DEVIATIONS**2) / 2).sum()


def estimate_sigma(
    release: Release,
    steps: int,
    after: Sequence[tuple[Pair, int]],
    *,
    epsilon: float,
    delta: float,
    guess: float,
) -> float:
    """For `steps` steps like those of `release`, which with `after` cost (ε, δ).

    The cap of a truncated batch is taken to be out of reach.
    """
    size = 2 ** max(11, math.ceil(math.log2(100 * math.sqrt(steps + sum(n for _, n in after)))))
    grid = 6 * epsilon / size
    gains = -np.expm1(np.minimum(0, epsilon - np.fft.fftfreq(size, 1 / size) * grid))
    before = np.prod([_spectrum(pair, grid, size) ** count for pair, count in after], axis=0)
    unit = usual_pair(release.model_copy(update={"sigma": 1.0}))

    def excess(log_sigma: float) -> float:
        pair = unit._replace(sigma=unit.sigma * math.exp(log_sigma))
        masses = np.fft.irfft(before * _spectrum(pair, grid, size) ** steps)
        return math.log(max(masses @ gains + 1 - masses.sum(), 1e-3 * delta) / delta)

    floor = math.log(LEAST_SAMPLED_SIGMA / unit.sigma)
    low = high = max(floor, math.log(guess))
    while excess(high) > 0 and high < floor + 20:
        low, high = high, high + 0.3
    while excess(low) <= 0 and low > floor:
        low, high = max(floor, low - 0.3), low
    is_bracketed = excess(low) > 0 >= excess(high)
    return math.exp(brentq(excess, low, high, xtol=1e-3) if is_bracketed else low)


def usual_pair(release: Release) -> Pair:
    return pairs.worst_case(release)[0]


def _spectrum(pair: Pair, grid: float, size: int) -> NDArray[np.complex128]:
    """Of one step's loss. One too large for half the window is left out, and so counts in δ."""
    rate, mu = pair.rate, 1 / pair.sigma
    z = np.concatenate([_DEVIATIONS, _DEVIATIONS + mu])
    masses = np.concatenate([(1 - rate) * _DENSITY, rate * _DENSITY])

    def log_ratio(z: NDArray[np.float64]) -> NDArray[np.float64]:
        absent = math.log1p(-rate) if rate < 1 else -math.inf
        return np.logaddexp(absent, math.log(rate) + mu * z - mu**2 / 2)

    loss = log_ratio(z) - (log_ratio(-z) if pair.shape == "two_sided" else 0)
    if pair.shape == "symmetrised":
        loss, masses = loss[loss > 0], masses[loss > 0]
        masses = np.concatenate([masses, masses * np.exp(-loss)])
        loss, masses = np.concatenate([loss, -loss, [0]]), np.append(masses, 1 - masses.sum())
    kept = loss < 0.4 * size * grid
    cells, share = np.divmod(np.maximum(loss[kept] / grid, -size / 4), 1)
    below = cells.astype(int)
    histogram = np.bincount(below % size, masses[kept] * (1 - share), size)
    return np.fft.rfft(histogram + np.bincount((below + 1) % size, masses[kept] * share, size))
