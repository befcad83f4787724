"""Compiles a recipe into the list of releases that one site will make."""

from collections.abc import Collection, Sequence

from fedml_ops.privacy.calibration import Stage, calibrate_stages
from fedml_ops.schema.recipe import Guarantee, Recipe
from fedml_ops.schema.release import Release, SiteSize

METRICS_CLIP = 2.0
"""The most that one unit adds to the validation counts, in L2 norm."""

_LAST_ROUND_SHARE = 0.4
"""Of the validation units' budget. The last round's scores are the ones that get acted on."""


def default_delta(units: int) -> float:
    return min(1e-5, 1 / (10 * units))


def plan_releases(
    recipe: Recipe,
    size: SiteSize,
    rounds: Collection[int],
    *,
    exact_metrics: bool = False,
    reused: tuple[Release, ...] = (),
) -> tuple[Release, ...]:
    """The releases of a site that trains in `rounds`, in order, calibrated to the guarantee.

    It is scored after those rounds and after the last. Training and validation units are
    disjoint, so each side may spend the whole ε.
    """
    guarantee = recipe.guarantee
    releases = _noised(_training_stages(recipe, size.train, rounds), guarantee, reused)
    if size.validation:
        stages = _metrics_stages(recipe.rounds, rounds)
        releases += _exact(stages) if exact_metrics else _noised(stages, guarantee, ())
    return tuple(sorted(releases, key=lambda release: release.round))


def _training_stages(recipe: Recipe, units: int, rounds: Collection[int]) -> list[Stage]:
    centre = (Release(kind="centre", round=0, sigma=0, clip=clip) for clip in recipe.centre_radii)
    stages = [Stage(tuple(centre), recipe.centre_share)]
    for index, phase in enumerate(recipe.phases):
        rate = phase.sampling_rate(units)
        releases = tuple(
            Release(
                kind="gradient",
                round=round,
                steps=phase.steps(units),
                sampler="full" if rate == 1 else "poisson",
                sampling_rate=rate,
                sigma=0,
                clip=phase.clip,
            )
            for round in recipe.rounds_of(index)
            if round in rounds
        )
        stages.append(Stage(releases, phase.share))
    return stages


def _metrics_stages(last: int, rounds: Collection[int]) -> list[Stage]:
    def scoring(round: int) -> Release:
        return Release(kind="metrics", round=round, sigma=0, clip=METRICS_CLIP)

    earlier = tuple(scoring(round) for round in sorted(rounds) if round != last)
    share = max(_LAST_ROUND_SHARE, 1 / (len(earlier) + 1))
    return [Stage(earlier, 1 - share), Stage((scoring(last),), share)]


def _noised(
    stages: Sequence[Stage], guarantee: Guarantee, reused: tuple[Release, ...]
) -> list[Release]:
    if guarantee.epsilon is None:
        return _exact(stages)
    return calibrate_stages(
        stages,
        epsilon=guarantee.epsilon,
        delta=guarantee.delta,
        accountant=guarantee.accountant,
        after=reused,
    )


def _exact(stages: Sequence[Stage]) -> list[Release]:
    return [r.model_copy(update={"clip": None}) for stage in stages for r in stage.releases]
