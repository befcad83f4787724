"""From a pipeline and its sites' public sizes to a recipe. It imports no torch."""

import difflib
from collections.abc import Mapping
from typing import Any

from fedml_ops.common.errors import InputError
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.planning.widths import Scoring
from fedml_ops.privacy.releases import default_delta
from fedml_ops.protocol.recipe import (
    Compression,
    Compute,
    ModelSpec,
    Phase,
    PrivacyTarget,
    Recipe,
    Selection,
)
from fedml_ops.protocol.release import BREACHES, Filter, SiteSize, uncertified
from fedml_ops.tasks import defaults, task_of

_HISTOGRAM_SHARE = 0.05
_MOST_ROUNDS_A_PHASE = 10


def scale_of(pipeline: Pipeline, sizes: Mapping[str, SiteSize]) -> defaults.Scale:
    """Raises `InputError` if the pipeline has a setting for a site that there is not."""
    memory = pipeline.requirements.memory_mb
    limited = list(memory) if isinstance(memory, dict) else []
    for key, names in (("per_site", list(pipeline.per_site)), ("memory_mb", limited)):
        if unknown := [name for name in names if name not in sizes]:
            close = ", ".join(difflib.get_close_matches(unknown[0], sizes, n=5, cutoff=0))
            raise InputError(f"{key}: there is no site {unknown[0]!r}. Did you mean {close}?")
    privacy = pipeline.privacy
    largest = max(size.train + size.validation for size in sizes.values())
    guarantee = PrivacyTarget(
        epsilon=privacy.epsilon if privacy else None,
        delta=privacy.delta if privacy and privacy.delta else default_delta(largest),
        accountant=privacy.accountant if privacy else "pld",
        adjacency=privacy.adjacency if privacy else "add_remove",
        repeatable_seed=pipeline.seed if privacy and privacy.repeatable_noise else None,
        sites_per_person=pipeline.sites_per_person,
    )
    own = tuple(guarantee.adjusted(pipeline.per_site.get(name)) for name in sizes)
    if (honest_sites := pipeline.honest_sites) > len(sizes):
        raise InputError(
            f"privacy.honest_sites is {honest_sites}, above the number of sites, {len(sizes)}. "
            "Lower it."
        )
    if honest_sites > 1:  # All sites are protected by the same noise, so the strictest sets it.
        strictest = {key: min(getattr(g, key) for g in own) for key in ("epsilon", "delta")}
        guarantee, own = guarantee.model_copy(update=strictest), ()
    return defaults.Scale(tuple(sizes.values()), guarantee, own, honest_sites=honest_sites)


def compute_of(pipeline: Pipeline) -> Compute:
    return Compute(**pipeline.training.model_dump(include=set(Compute.model_fields)))


def metric_of(pipeline: Pipeline) -> str:
    return pipeline.training.metric or task_of(pipeline).metrics[0].name


def scoring_of(pipeline: Pipeline, classes: int, scale: defaults.Scale, **more: Any) -> Scoring:
    """At the sites. `more` has further fields of it."""
    task, metric = task_of(pipeline), metric_of(pipeline)
    return Scoring(task, classes, metric, scale, is_exact=pipeline.data.public, **more)


def recipe_of(pipeline: Pipeline, spec: ModelSpec, scale: defaults.Scale, width: int) -> Recipe:
    """For `run` and `plan` alike. `width` is the length of the centre to find, or 0."""
    width = 0 if pipeline.data.public_text else width
    training = pipeline.training
    task = task_of(pipeline)
    metric = metric_of(pipeline)
    histogram = pipeline.privacy.histogram_share if pipeline.privacy else None
    is_declined = histogram == 0 and not task.needs_prior(metric)
    prior = None if is_declined else task.prior(metric, scale, len(spec.labels))
    if histogram is None:
        histogram = _HISTOGRAM_SHARE if prior or training.site_selection == "labels" else 0.0
    elif prior and not histogram:
        raise InputError(
            f"privacy.histogram_share is 0, but the head's bias is set from the labels' counts for "
            f"{metric}. Remove the key, or give it a share such as {_HISTOGRAM_SHARE}."
        )
    is_exact = pipeline.privacy is None or pipeline.data.public
    radii, centre = defaults.centring(pipeline, scale, width) if width else ((), 0.0)
    return Recipe(
        model=spec,
        compute=compute_of(pipeline),
        guarantee=scale.guarantee,
        centre_radii=radii,
        centre_share=centre * (1 - histogram),
        histogram_share=histogram,
        phases=_phases(pipeline, spec, scale, (1 - centre) * (1 - histogram)),
        compression=Compression(bits=training.update_bits, top_k=training.top_k),
        selection=Selection(
            kind=training.site_selection, fraction=training.site_fraction, seed=pipeline.seed
        ),
        per_site={} if scale.sharing else pipeline.per_site,
        sharing=scale.sharing and scale.sharing.model_copy(update={"may_lose": may_lose(pipeline)}),
        metric=metric,
        prior=prior,
        class_counts="every_round" if is_exact else "last_round",
    )


def best_filter(pipeline: Pipeline) -> Filter:
    """For a budget that pays for such runs. LoRA samples its batches unless it is told not to."""
    sizes = [pipeline.training.batch_size, *(own.batch_size for own in pipeline.per_site.values())]
    has_lora = sizes[0] is None and task_of(pipeline).model_config(pipeline).rank
    return "renyi" if has_lora or {*sizes} - {None, "full"} else "gaussian"


def may_lose(pipeline: Pipeline) -> int:
    """With shared noise: how many sites a run goes on without. They may all be honest ones."""
    sites, federation = len(pipeline.data.sites), pipeline.federation
    return min(sites - ((federation and federation.min_sites) or sites), pipeline.honest_sites - 2)


def _phases(
    pipeline: Pipeline, spec: ModelSpec, scale: defaults.Scale, share: float
) -> tuple[Phase, ...]:
    """A task plans one aggregation a round. Gathering them into rounds changes only the scores."""
    task, training = task_of(pipeline), pipeline.training
    phases = task.phases(pipeline, spec, scale, share)
    if each := training.aggregations:
        counts = {"rounds": each * sum(phase.rounds for phase in phases)}
        counts["head_rounds"] = each * sum(phase.rounds for phase in phases if not phase.lora)
        longer = pipeline.model_copy(update={"training": training.model_copy(update=counts)})
        return tuple(p.in_rounds(p.rounds // each) for p in task.phases(longer, spec, scale, share))
    if training.rounds or training.head_rounds or training.site_fraction < 1:
        return phases
    for most in range(_MOST_ROUNDS_A_PHASE, 0, -1):
        rounds = [max(n for n in range(1, most + 1) if p.rounds % n == 0) for p in phases]
        if scoring_of(pipeline, len(spec.labels), scale, rounds=sum(rounds)).has_usable_rounds:
            break
    return tuple(map(Phase.in_rounds, phases, rounds))


def guarantee_warnings(scale: defaults.Scale) -> list[str]:
    warnings = []
    exposed = [
        (size.train + size.validation, guarantee.delta)
        for size, guarantee in zip(scale.sizes, scale.guarantees, strict=True)
        if guarantee.epsilon is not None and guarantee.delta > 1 / (size.train + size.validation)
    ]
    if exposed:
        units, delta = max(exposed)
        warnings.append(
            f"δ = {delta:g} is above 1/n for a site of {units:,} units, which would "
            "allow publishing some records outright. Lower privacy.delta."
        )
    if scale.guarantee.repeatable_seed is not None:
        warnings.append(uncertified(BREACHES["repeatable_noise"]))
    return warnings
