"""Every site's releases, quickly enough for a hundred sites.

Full batches cost nothing to calibrate. Sampled ones take about a second for each size of site, so
among many sizes a few are calibrated and the rest interpolated.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from fedml_ops.privacy.calibration import rough_sigma
from fedml_ops.privacy.planning import plan_releases, training_stages
from fedml_ops.schema.data import DataConfig
from fedml_ops.schema.recipe import Recipe
from fedml_ops.schema.release import Release, SitePlan, SiteSize

_MOST_EXACT_SIZES, _ANCHORS = 4, 3


def site_plans(
    recipe: Recipe, sizes: Mapping[str, SiteSize], data: DataConfig
) -> tuple[dict[str, SitePlan], set[str]]:
    """The plans of sites that train in every round, and the names of those that are estimates."""
    alike: dict[object, list[str]] = defaultdict(list)
    for name, size in sizes.items():
        own = recipe.for_site(name)
        sampled = tuple(phase.sampling_rate(size.train) < 1 for phase in own.phases)
        alike[own.guarantee, own.phases, sampled].append(name)

    plans, estimated = {}, set()
    for names in alike.values():
        own = recipe.for_site(names[0])
        distinct = sorted({sizes[name] for name in names}, key=lambda size: size.train)
        exact = {size: calibrated(own, size) for size in _anchors(own, distinct)}
        for name in names:
            if sizes[name] not in exact:
                estimated.add(name)
            releases = exact.get(sizes[name]) or _interpolated(own, sizes[name], exact)
            plans[name] = site_plan(name, own, sizes[name], data, releases)
    return {name: plans[name] for name in sizes}, estimated


def calibrated(recipe: Recipe, size: SiteSize) -> tuple[Release, ...]:
    return plan_releases(recipe, size, range(1, recipe.rounds + 1), exact_metrics=False)


def site_plan(
    name: str, recipe: Recipe, size: SiteSize, data: DataConfig, releases: tuple[Release, ...]
) -> SitePlan:
    return SitePlan(
        site=name,
        size=size,
        unit=data.unit,
        validation_share=data.validation_share,
        delta=recipe.guarantee.delta,
        accountant=recipe.guarantee.accountant,
        releases=releases,
    )


def _rough_sigmas(recipe: Recipe, units: int) -> list[tuple[Release, float]]:
    """For each phase: a round's release, and about the σ that it will get."""
    guarantee = recipe.guarantee
    stages = training_stages(recipe, units, range(1, recipe.rounds + 1))[-len(recipe.phases) :]
    epsilon, delta = guarantee.epsilon or math.inf, guarantee.delta
    return [(s.releases[0], rough_sigma(s.releases, epsilon, delta, s.share)) for s in stages]


def _anchors(recipe: Recipe, sizes: list[SiteSize]) -> list[SiteSize]:
    """Of ascending `sizes`, those to calibrate."""
    is_full = all(phase.sampling_rate(sizes[0].train) == 1 for phase in recipe.phases)
    if is_full or len(sizes) <= _MOST_EXACT_SIZES:
        return sizes
    logs = np.log([size.train for size in sizes])
    wanted = np.linspace(logs[0], logs[-1], _ANCHORS)
    return [sizes[i] for i in np.unique(np.abs(logs - wanted[:, None]).argmin(1))]


def _interpolated(
    recipe: Recipe, size: SiteSize, exact: Mapping[SiteSize, tuple[Release, ...]]
) -> tuple[Release, ...]:
    """The ratio of the true σ to the rough one changes slowly and smoothly with the rough one."""
    rough = {anchor: _rough_sigmas(recipe, anchor.train) for anchor in exact}
    by_phase = []
    for index, (release, guess) in enumerate(_rough_sigmas(recipe, size.train)):
        points = sorted(
            (rough[anchor][index][1], r.sigma / rough[anchor][index][1])
            for anchor, releases in exact.items()
            for r in releases
            if r.kind == "gradient" and r.round == release.round
        )
        guesses, ratios = np.array(points).T
        sigma = guess * np.interp(-1 / guess, -1 / guesses, ratios)
        by_phase.append(release.model_copy(update={"sigma": round(float(sigma), 3)}))
    return tuple(
        by_phase[recipe.phase_index(r.round)].model_copy(update={"round": r.round})
        if r.kind == "gradient"
        else r
        for r in next(reversed(exact.values()))
    )
