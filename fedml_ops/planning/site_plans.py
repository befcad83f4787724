"""Every site's releases, quickly enough for a hundred sites.

The accountant takes about a second for a sampled run, so where many sites differ, σ is estimated
from a coarse privacy loss distribution. That guarantees nothing. A run always uses the accountant.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from fedml_ops.config.data import DataConfig
from fedml_ops.privacy import accounting, pairs
from fedml_ops.privacy.calibration import LEAST_SAMPLED_SIGMA, rough_sigma
from fedml_ops.privacy.pairs import Pair
from fedml_ops.privacy.releases import gradient_release, plan_releases, site_plan
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import Release, SitePlan, SiteSize

_MOST_CALIBRATIONS = 3
_RARE_TRUNCATION = 1e-8
_DEVIATIONS = np.linspace(-8, 8, 321)
_DENSITY = np.exp(-(_DEVIATIONS**2) / 2) / np.exp(-(_DEVIATIONS**2) / 2).sum()


@dataclass(frozen=True)
class SitePlans:
    """The plans of sites that train in every round."""

    by_site: dict[str, SitePlan]
    estimated: set[str]
    """The sites whose σ is an estimate."""
    distinct: list[SitePlan]
    """One of each calibrated plan. For an estimate, full batches at the same (ε, δ) stand in."""


def site_plans(
    recipe: Recipe, sizes: Mapping[str, SiteSize], data: DataConfig, *, exact: bool = True
) -> SitePlans:
    """Sampled batches are estimated unless `exact`, and also if many sites differ in them."""
    recipes = {name: recipe.for_site(name) for name in sizes}
    mean = recipe.sharing and SiteSize(train=recipe.sharing.mean_units, validation=0)
    steps = {
        name: tuple(gradient_release(p, mean or sizes[name], own.guarantee) for p in own.phases)
        for name, own in recipes.items()
    }
    sampled = {name for name in sizes if any(step.sampler != "full" for step in steps[name])}
    exact &= len({(steps[name], recipes[name].guarantee) for name in sampled}) <= _MOST_CALIBRATIONS
    estimated = {
        name
        for name in sampled
        if not exact and recipe.guarantee.accountant == "pld" and all(map(_is_plain, steps[name]))
    }

    by_site, distinct = {}, dict[object, SitePlan]()
    for name, size in sizes.items():
        own = recipes[name]
        key = own.guarantee, size.validation > 0, None if name in estimated else steps[name]
        if key not in distinct:
            priced = _with_full_batches(own) if name in estimated else own
            distinct[key] = site_plan(name, size, data, priced.guarantee, calibrated(priced, size))
        releases = distinct[key].releases
        if name in estimated:
            releases = _estimated(own, steps[name], releases)
        by_site[name] = distinct[key].model_copy(
            update={"site": name, "size": size, "releases": releases}
        )
    return SitePlans(by_site, estimated, list(distinct.values()))


def calibrated(recipe: Recipe, size: SiteSize) -> tuple[Release, ...]:
    return plan_releases(recipe, size, range(1, recipe.rounds + 1))


def _is_plain(release: Release) -> bool:
    return all(pair.weight < _RARE_TRUNCATION for pair in pairs.worst_case(release)[1:])


def _with_full_batches(recipe: Recipe) -> Recipe:
    full = {"batch_size": None, "max_batch_size": None}
    phases = tuple(phase.model_copy(update=full) for phase in recipe.phases)
    return recipe.model_copy(update={"phases": phases})


def _estimated(
    recipe: Recipe, steps: tuple[Release, ...], full: tuple[Release, ...]
) -> tuple[Release, ...]:
    """`full` with each phase's `steps`, at the σ that leaves ε as it is at the phase's end."""
    delta, gradients = recipe.guarantee.delta, [r for r in full if r.kind == "gradient"]
    spent = accounting.mu_squared([r for r in full if r.round == 0])
    done = [(pairs.gaussian(spent**-0.5)[0], 1)] if spent else []
    releases = [release for release in full if release.kind != "gradient"]
    for index, step in enumerate(steps):
        planned = [r for r in gradients if r.round in recipe.rounds_of(index)]
        rounds, share = [r.round for r in planned], accounting.mu_squared(planned)
        spent, count = spent + share, step.steps * len(rounds)
        epsilon = accounting.gaussian_epsilon(spent, delta)
        guess = rough_sigma([step] * len(rounds), epsilon, delta, share / spent)
        sigma = estimate_sigma(step, count, done, epsilon=epsilon, delta=delta, guess=guess)
        releases += [step.model_copy(update={"round": r, "sigma": round(sigma, 3)}) for r in rounds]
        done.append((usual_pair(releases[-1]), count))
    return tuple(releases)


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
