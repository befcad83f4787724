"""The worst case of one step of a release, as pairs of one-dimensional distributions.

No two neighbouring data sets are easier to tell apart than these pairs. Privacy loss
distributions and Rényi divergences are both computed from them, so a sampler is analysed here and
nowhere else.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

from scipy.special import bdtrc

from fedml_ops.protocol.release import Release


class Pair(NamedTuple):
    """With M(x) = (1 − rate)·N(0, σ²) + rate·N(x, σ²), the shapes compare:

    - `one_sided`: M(1) with M(0), in the worse order (Zhu, Dong and Wang 2022);
    - `two_sided`: M(1) with M(−1);
    - `symmetrised`: M(1) with M(0), in whichever order is worse at each step (Dong, Roth and Su
      2022).
    """

    shape: Literal["one_sided", "two_sided", "symmetrised"]
    rate: float
    sigma: float
    weight: float = 1.0
    """The probability that a step is this pair. The attacker is told which one it was."""


Step = tuple[Pair, ...]


def gaussian(sigma: float) -> Step:
    return (Pair("one_sided", 1.0, sigma),)


def worst_case(release: Release) -> Step:
    """Under the release's adjacency. That of replace-one also bounds add/remove."""
    rate, sigma = release.sampling_rate, release.sigma
    replaces = release.adjacency == "replace_one"
    if release.sampler == "full":
        return gaussian(sigma / release.sensitivity)
    if release.sampler == "fixed":
        # A unit that enters the batch displaces another, which moves the sum twice as far.
        return (Pair("symmetrised" if replaces else "one_sided", rate, sigma / 2),)
    poisson = Pair("two_sided" if replaces else "one_sided", rate, sigma)
    if release.units is None or release.max_batch is None:
        return (poisson,)
    chance, displacing_rate = _truncation(release.units, rate, release.max_batch)
    if chance == 0:
        return (poisson,)
    displacing = Pair("two_sided", displacing_rate, sigma / 2, chance)
    return poisson._replace(weight=1 - chance), displacing


@lru_cache(maxsize=4096)
def _truncation(units: int, rate: float, max_batch: int) -> tuple[float, float]:
    """The chance that the other units fill the batch, and that a unit then enters (Ganesh 2025)."""
    chance = float(bdtrc(max_batch - 1, units - 1, rate)) if max_batch < units else 0.0
    if chance == 0:
        return 0.0, 0.0
    return chance, min(rate, float(bdtrc(max_batch, units, rate)) * max_batch / units / chance)
