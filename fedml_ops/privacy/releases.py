"""Compiles a recipe into the releases that one site will make, within the limits of each number."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

from fedml_ops.common import schema
from fedml_ops.common.errors import InputError
from fedml_ops.config.data import MOST_SITES, DataConfig
from fedml_ops.config.pipeline import HIGHEST_RANK, MOST_LOCAL_STEPS, MOST_ROUNDS
from fedml_ops.privacy.accounting import round_up
from fedml_ops.privacy.calibration import Stage, calibrate_stages
from fedml_ops.protocol.recipe import Phase, PrivacyTarget, Recipe, Sharing
from fedml_ops.protocol.release import AS_PLANNED, Release, Sampler, SitePlan, SiteSize, assuming

METRICS_CLIP = 2.0
"""The most that one unit adds to the validation counts, in L2 norm."""
HISTOGRAM_CLIP = 1.0
"""The most that one unit adds to the label counts."""

_TRUNCATION_CHANCE = 1e-9
_OWN_SCORES = 0.4
"""With shared noise: the budget of a site's own scores, relative to that of the sum's."""
MOST_STEPS = 1_000_000
"""In one site's run."""
MOST_SUMS = 5000
"""With shared noise, each step is a message and a charge of its own."""
_MOST_CENTRE_STEPS = 100
_LEAST_SHARE = 1e-9

_Range = tuple[str, float | None, float, float]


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
    if recipe.sharing:
        return _shared_releases(recipe, recipe.sharing, size, exact_metrics, reused)
    require_few_steps(recipe, size.train)
    guarantee = recipe.guarantee
    releases = _noised(_training_stages(recipe, size, rounds), guarantee, reused)
    if size.validation:
        stages = _metrics_stages(recipe, rounds)
        releases += _exact(stages) if exact_metrics else _noised(stages, guarantee, ())
    return tuple(sorted(releases, key=lambda release: release.round))


def evaluation_releases(
    guarantee: PrivacyTarget, sharing: Sharing | None, *, exact: bool
) -> tuple[Release, ...]:
    """The site's own counts; and with shared noise, its share of those over all sites."""
    stages = [Stage((_scoring(1, guarantee),), 1)]
    if exact or not sharing:
        return tuple(_exact(stages) if exact else _noised(stages, guarantee, ()))
    own, together = _noised(_with_sums(stages), guarantee, ())
    return own, _share(together, sharing)


def _shared_releases(
    recipe: Recipe,
    sharing: Sharing,
    size: SiteSize,
    exact_metrics: bool,
    reused: tuple[Release, ...],
) -> tuple[Release, ...]:
    """Every step is a release of its own. The masked ones are the same at every site."""
    require_few_steps(recipe, sharing.mean_units)
    guarantee, rounds = recipe.guarantee, range(1, recipe.rounds + 1)
    stages = _training_stages(recipe, SiteSize(train=sharing.mean_units, validation=0), rounds)
    releases = [
        _share(release.model_copy(update={"steps": 1}), sharing)
        for release in _noised(stages, guarantee, assuming(AS_PLANNED, reused))
        for _ in range(release.steps)
    ]
    stages = _metrics_stages(recipe, rounds)
    if exact_metrics:
        scoring = _exact(stages)
    else:
        scoring = _noised(_with_sums(stages) if recipe.sums_scores else stages, guarantee, ())
    releases += [r for r in scoring if r.kind == "metrics" and size.validation]
    releases += [_share(r, sharing) for r in scoring if r.kind == "metrics_sum"]
    return tuple(sorted(releases, key=lambda release: release.round))


def _with_sums(stages: Sequence[Stage]) -> list[Stage]:
    """Most of each stage's budget goes to the masked score over all sites."""
    sums = [
        Stage(tuple(r.model_copy(update={"kind": "metrics_sum"}) for r in s.releases), s.share)
        for s in stages
    ]
    return [*(Stage(s.releases, s.share * _OWN_SCORES) for s in stages), *sums]


def _share(release: Release, sharing: Sharing) -> Release:
    """Rounded up, so that the honest sites' shares together are no less than was calibrated."""
    shares = max(1, sharing.honest_sites / release.sites_per_person)
    sigma = round_up(release.sigma / math.sqrt(shares), 7)
    terms = sharing.model_dump(include={"honest_sites", "may_lose"})
    return release.model_copy(update={"sigma": sigma} | terms)


def usual_cap(batch_size: int, size: SiteSize) -> int:
    """The cap of a truncated batch that is reached too seldom to need more noise."""
    from scipy.stats import binom  # It is slow to import.

    return int(binom.isf(_TRUNCATION_CHANCE, size.most_train, batch_size / size.train)) + 1


def _training_stages(recipe: Recipe, size: SiteSize, rounds: Collection[int]) -> list[Stage]:
    """What the training units pay for, with no σ yet."""

    def before_training(kind: Literal["histogram", "centre"], clip: float) -> Release:
        return Release(kind=kind, round=0, sigma=0, clip=clip, **recipe.guarantee.neighbours)

    histogram = (before_training("histogram", HISTOGRAM_CLIP),) if recipe.histogram_share else ()
    centre = tuple(before_training("centre", radius) for radius in recipe.centre_radii)
    stages = [Stage(histogram, recipe.histogram_share), Stage(centre, recipe.centre_share)]
    for index, phase in enumerate(recipe.phases):
        release = gradient_release(phase, size, recipe.guarantee)
        joined = (round for round in recipe.rounds_of(index) if round in rounds)
        by_round = (release.model_copy(update={"round": round}) for round in joined)
        releases = tuple(one for one in by_round for _ in range(phase.aggregations))
        stages.append(Stage(releases, phase.share))
    return stages


def gradient_release(phase: Phase, size: SiteSize, guarantee: PrivacyTarget) -> Release:
    batch_size, units, cap = min(phase.batch_size or size.train, size.train), None, None
    sampler: Sampler = "full" if batch_size == size.train else phase.sampler
    if phase.batch_size and phase.max_batch_size and phase.max_batch_size < batch_size:
        raise InputError(
            f"max_batch_size is {phase.max_batch_size:,}, below the expected batch size of "
            f"{batch_size:,}. Raise it, or lower batch_size."
        )
    if sampler == "fixed":
        units, cap = size.train, batch_size
    elif sampler == "truncated":
        units = size.most_train
        cap = min(units, phase.max_batch_size or usual_cap(batch_size, size))
    return Release(
        kind="gradient",
        round=1,
        steps=phase.steps(size.train),
        sampler=sampler,
        sampling_rate=phase.sampling_rate(size.train),
        sigma=0,
        clip=phase.clip,
        units=units,
        max_batch=cap,
        **guarantee.neighbours,
    )


def _scoring(round: int, guarantee: PrivacyTarget) -> Release:
    return Release(kind="metrics", round=round, sigma=0, clip=METRICS_CLIP, **guarantee.neighbours)


def last_round_share(rounds: int, class_counts: str | None = "last_round") -> float:
    """Of the validation units' budget. The last scores are the ones acted on."""
    return max(0.8 if class_counts == "last_round" else 0.4, 1 / rounds)


def _metrics_stages(recipe: Recipe, rounds: Collection[int]) -> list[Stage]:
    last, guarantee = recipe.rounds, recipe.guarantee
    # Where turns can move, the number of releases must not depend on who gets the last round.
    unscored = max(rounds, default=last) if recipe.selection.kind == "labels" else last
    earlier = tuple(_scoring(round, guarantee) for round in sorted(rounds) if round != unscored)
    share = last_round_share(len(earlier) + 1, recipe.class_counts)
    return [Stage(earlier, 1 - share), Stage((_scoring(last, guarantee),), share)]


def _noised(
    stages: Sequence[Stage], guarantee: PrivacyTarget, reused: tuple[Release, ...]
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


def site_plan(
    site: str,
    size: SiteSize,
    data: DataConfig,
    target: PrivacyTarget,
    releases: tuple[Release, ...],
    **more: Any,
) -> SitePlan:
    """`more` has the fields that only a site with its records can fill in."""
    return SitePlan(
        site=site,
        size=size,
        unit=data.unit,
        validation_share=data.validation_share,
        delta=target.delta,
        accountant=target.accountant,
        releases=releases,
        **more,
    )


def out_of_range(recipe: Recipe, reused: Sequence[Release], *, trains: bool = True) -> str | None:
    """In words, the first number of one site's recipe that no pipeline can ask for."""
    for what, value, least, most in _ranges(recipe, reused, trains):
        if value is not None and not least <= value <= most:
            return f"{what} of {value:g}: it accepts {least:g} to {most:g}"
    return None


def require_few_steps(recipe: Recipe, units: int) -> None:
    """Raises `InputError` if a site of that size would take more steps than the limits allow."""
    in_a_round = max(phase.steps(units) for phase in recipe.phases)
    in_all = sum(phase.all_aggregations * phase.steps(units) for phase in recipe.phases)
    for steps, where, most in (
        (in_a_round, "a round", MOST_LOCAL_STEPS),
        (in_all, "the run", MOST_SUMS if recipe.sharing else MOST_STEPS),
    ):
        if steps > most:
            raise InputError(
                f"A site of {units:,} training units would take {steps:,} steps in {where}, and "
                f"the limit is {most:,}. Lower training.rounds, local_steps or local_epochs, or "
                "raise training.batch_size."
            )


def _ranges(recipe: Recipe, reused: Sequence[Release], trains: bool) -> Iterator[_Range]:
    model, guarantee = recipe.model, recipe.guarantee
    yield "an ε", guarantee.epsilon, schema.LEAST_EPSILON, schema.MOST_EPSILON
    yield "a δ", guarantee.delta, schema.LEAST_DELTA, 1
    yield "a number of sites per person", guarantee.sites_per_person, 1, MOST_SITES
    yield "a number of rounds", recipe.rounds, trains, MOST_ROUNDS
    yield "a number of aggregations", recipe.aggregations, 0, MOST_ROUNDS
    yield "a rank", model.rank, 0, HIGHEST_RANK
    yield "a dropout", model.dropout, 0, 1
    yield "a number of bits", recipe.compression.bits, 16, 32
    yield "a top_k", recipe.compression.top_k, 0, 1
    yield "a number of centring steps", len(recipe.centre_radii), 0, _MOST_CENTRE_STEPS
    for radius in recipe.centre_radii:
        yield "a centring radius", radius, schema.LEAST_CLIP, schema.MOST_CLIP
        yield "a centre's share", recipe.centre_share, _LEAST_SHARE, 1
    yield "a histogram's share", recipe.histogram_share or None, _LEAST_SHARE, 1
    for phase in recipe.phases:
        yield "a clip", phase.clip, schema.LEAST_CLIP, schema.MOST_CLIP
        yield "a phase's share", phase.share, _LEAST_SHARE, 1
        yield "a number of local steps", phase.local_steps, 1, MOST_LOCAL_STEPS
        yield "a number of local epochs", phase.local_epochs, 0, MOST_LOCAL_STEPS
    yield "a number of reused steps", sum(r.steps for r in reused), 0, _MOST_CENTRE_STEPS
