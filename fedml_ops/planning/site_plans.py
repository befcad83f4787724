"""Every site's releases, quickly enough for a hundred sites."""

from collections.abc import Mapping
from dataclasses import dataclass

from fedml_ops.config.data import DataConfig
from fedml_ops.planning.estimate import estimate_sigma, usual_pair
from fedml_ops.privacy import accounting, pairs
from fedml_ops.privacy.calibration import rough_sigma
from fedml_ops.privacy.releases import gradient_release, plan_releases, site_plan
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import Release, SitePlan, SiteSize

_MOST_CALIBRATIONS = 3
_RARE_TRUNCATION = 1e-8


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
        rounds = recipe.rounds_of(index)
        share = accounting.mu_squared(gradients[rounds.start - 1 : rounds.stop - 1])
        spent, count = spent + share, step.steps * len(rounds)
        epsilon = accounting.gaussian_epsilon(spent, delta)
        guess = rough_sigma([step] * len(rounds), epsilon, delta, share / spent)
        sigma = estimate_sigma(step, count, done, epsilon=epsilon, delta=delta, guess=guess)
        releases += [step.model_copy(update={"round": r, "sigma": round(sigma, 3)}) for r in rounds]
        done.append((usual_pair(releases[-1]), count))
    return tuple(releases)
