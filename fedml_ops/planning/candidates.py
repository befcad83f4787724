"""The pipelines that `plan` considers, each compiled as `run` would compile it."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fedml_ops.common.errors import InputError
from fedml_ops.config.data import DataConfig, refuse_unused_keys
from fedml_ops.config.loading import validate, with_overrides
from fedml_ops.config.pipeline import Pipeline, locate_paths
from fedml_ops.config.requirements import Requirements
from fedml_ops.model import costs, layers
from fedml_ops.model.costs import Costs, Home
from fedml_ops.planning import forecast, goals, recipes, site_plans
from fedml_ops.planning.forecast import Forecast
from fedml_ops.planning.proposal import SamplerOption
from fedml_ops.planning.request import PlanRequest
from fedml_ops.privacy.attacks import TradeOff
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.losses import gaussian_epsilon
from fedml_ops.privacy.releases import default_delta, usual_cap
from fedml_ops.protocol.charges import LedgerEntry
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import ACCOUNTANTS, BatchSampler, SitePlan, SiteSize
from fedml_ops.tasks import defaults, task_of

_SHRINKING = 0.98
_LEAST_MICRO_BATCH_TOKENS = 64
_COMPARED_BATCH_SHARE = 0.1
"""Where a plan has full batches, the samplers are compared at this share of the site."""


@dataclass(frozen=True)
class CandidatePipeline:
    """The keys of a pipeline, and all that follows from them and the sites' sizes."""

    request: PlanRequest
    config: dict[str, Any]

    def changed(self, overrides: Mapping[str, Any]) -> "CandidatePipeline":
        return replace(self, config=with_overrides(self.config, overrides))

    def within_memory(self) -> "CandidatePipeline":
        """With smaller micro-batches, if a site's memory calls for them."""
        candidate, tokens, request = self, self.costs.micro_batch_tokens, self.request
        least = _LEAST_MICRO_BATCH_TOKENS if request.device == "cpu" else tokens
        while tokens > least and any(
            candidate.costs.memory_mb([records]) > (request.memory_of(name) or math.inf)
            for name, records in request.records.items()
        ):
            tokens //= 2
            candidate = self.changed({"training.micro_batch_tokens": tokens})
        return candidate

    def within_goals(self) -> "CandidatePipeline":
        """With less ε, if runs share it, or if sampled batches miss a goal."""
        candidate, share, budget = self, 1.0, self.budget
        if (runs := self.request.runs) > 1:
            each = gaussian_epsilon(budget.as_mu_squared(budget.capacity) / runs, budget.delta)
            # The loop's first try is then just under an even share.
            share = each / budget.epsilon / _SHRINKING * 0.999
        while (runs > 1 and not candidate._fits(budget, runs)) or not all(
            check.met for check in goals.attack_checks(self.request, candidate.trade_off)
        ):
            share *= _SHRINKING
            candidate = replace(self, config=_with_epsilons(self.config, self.request, share))
        return candidate

    @property
    def budget(self) -> Budget:
        """The one that the goals allow. Only a Gaussian filter keeps goals about attacks."""
        request, delta = self.request, self.scale.guarantee.delta
        is_exact = request.limits_attacks and request.runs > 1
        filter = "gaussian" if is_exact else recipes.best_filter(self.pipeline)
        return Budget.of(goals.largest_epsilon(request, delta), delta, request.honest_sites, filter)

    def _fits(self, budget: Budget, runs: int) -> bool:
        charges = [LedgerEntry("", plan.site, plan, plan.unit).planned for plan in self.exact_plans]
        return runs * budget.used(charges) <= budget.capacity

    @cached_property
    def pipeline(self) -> Pipeline:
        return validate(Pipeline, self.config, "the planned pipeline")

    @cached_property
    def data(self) -> DataConfig:
        labels = task_of(self.pipeline).declared_labels(self.pipeline.data) or ()
        return self.pipeline.data.for_sizes(self.request.records.values(), len(labels))

    @cached_property
    def sizes(self) -> dict[str, SiteSize]:
        share = self.data.validation_share
        return {name: SiteSize.of(units, share) for name, units in self.request.records.items()}

    @cached_property
    def scale(self) -> defaults.Scale:
        return recipes.scale_of(self.pipeline, self.sizes)

    @cached_property
    def costs(self) -> Costs:
        pipeline, data = self.pipeline, self.pipeline.data
        model = (task := task_of(pipeline)).model_config(pipeline)
        pairs, name = task.reads_pairs(data.text), str(model.name)
        encoder = costs.KNOWN.get(name) or costs.read_shape(name, model.revision)
        if (labels := task.declared_labels(data)) is None:
            raise InputError("data.labels is needed, since the files are not opened. List them.")
        spec = layers.outline(
            model,
            name,
            encoder.depth,
            labels=labels,
            pairs=pairs,
            task=task.name,
            head=task.head(model),
        )
        width = encoder.width * spec.pooled_vectors
        recipe = recipes.recipe_of(pipeline, spec, self.scale, width)
        home: Home = "gpu" if self.request.device == "cuda" else "memory"
        return Costs(recipe, encoder, self.request.tokens, home)

    @property
    def recipe(self) -> Recipe:
        return self.costs.recipe

    @property
    def plans(self) -> dict[str, SitePlan]:
        return self._plans.by_site

    @property
    def estimated(self) -> set[str]:
        return self._plans.estimated

    @property
    def exact_plans(self) -> list[SitePlan]:
        return self._plans.distinct

    @cached_property
    def trade_off(self) -> TradeOff:
        return TradeOff.of_plans(self.exact_plans)

    @cached_property
    def _plans(self) -> site_plans.SitePlans:
        return site_plans.site_plans(self.recipe, self.sizes, self.data)


def first_candidate(request: PlanRequest, folder: Path) -> CandidatePipeline:
    """With ε from the goals, and the quietest sampler. Relative paths start at `folder`."""
    given = request.model_dump(mode="json", exclude_unset=True)
    data = given.get("data", {"synthetic": "vitals"})
    if request.data.synthetic:
        data |= {"records_per_site": request.records}
    delta = request.delta or default_delta(max(request.records.values()))
    sections = {
        "name": request.name,
        "task": given.get("task"),
        "data": data,
        "model": given.get("model"),
        "training": {
            key: given[key]
            for key in ("metric", "rounds", "batch_size", "sampler", "device")
            if key in given
        },
        "privacy": {
            "delta": delta,
            "accountant": request.accountant,
            "adjacency": request.adjacency,
        }
        | ({"honest_sites": request.honest_sites} if request.honest_sites > 1 else {}),
        "per_site": given.get("per_site"),
        "requirements": {key: given[key] for key in Requirements.model_fields if key in given},
    }
    config = _with_epsilons({key: value for key, value in sections.items() if value}, request, 1)
    candidate = CandidatePipeline(request, config)
    if request.max_batch_size is not None:
        candidate = _within_cap(candidate, request.max_batch_size)
    elif request.accountant == "fsrdp" and request.sampler is None:
        candidate = candidate.changed({"training.sampler": "fixed"})
    refuse_unused_keys(candidate.pipeline.data)
    return candidate.changed(locate_paths(candidate.pipeline, folder))


def sampler_options(candidate: CandidatePipeline, curve: Forecast) -> tuple[SamplerOption, ...]:
    """The three samplers at the noisiest site, with one batch size and the PLD accountant."""
    chosen = max(candidate.plans.values(), key=forecast.site_noise)
    last, units = chosen.of_kind("gradient")[-1], chosen.size.train
    rate = _COMPARED_BATCH_SHARE if last.sampler == "full" else last.sampling_rate
    batch_size, noise = (
        max(1, round(rate * units)),
        forecast.total_noise([*candidate.plans.values()]),
    )
    recipe = candidate.recipe.for_site(chosen.site)

    def option(sampler: BatchSampler) -> SamplerOption:
        batches = {"sampler": sampler, "batch_size": batch_size, "max_batch_size": None}
        phases = tuple(
            phase.model_copy(update=batches)
            if phase.batch_size or rate != last.sampling_rate
            else phase
            for phase in recipe.phases
        )
        guarantee = recipe.guarantee.model_copy(update={"accountant": "pld"})
        changed = recipe.model_copy(update={"phases": phases, "guarantee": guarantee})
        plan = chosen.model_copy(update={"releases": site_plans.calibrated(changed, chosen.size)})
        step = plan.of_kind("gradient")[-1]
        largest = step.max_batch or units
        ratio = forecast.site_noise(plan) / forecast.site_noise(chosen)
        return SamplerOption(
            sampler=step.sampler,
            sigma=step.sigma,
            batch_size=batch_size,
            max_batch_size=largest,
            step_memory_mb=round(candidate.costs.step_mb(largest * candidate.request.tokens)),
            accuracy=round(curve.accuracy(noise * ratio), 3),
        )

    return option("poisson"), option("truncated"), option("fixed")


def _with_epsilons(config: dict[str, Any], request: PlanRequest, share: float) -> dict[str, Any]:
    """Gives each site `share` of the largest ε that meets the goals at its δ, or its own."""

    def largest(delta: float) -> float:
        epsilon = goals.largest_epsilon(request, delta)
        return epsilon if share == 1 else float(f"{epsilon * share:.4g}")

    privacy = config["privacy"]
    config = config | {
        "privacy": {"epsilon": 0, **privacy} | {"epsilon": largest(privacy["delta"])}
    }
    for name, own in request.per_site.items():
        delta = own.delta or privacy["delta"]
        allowed = goals.largest_epsilon(request, delta)
        if (own.epsilon or 0) > allowed or delta > (request.delta or 1):
            raise InputError(
                f"per_site.{name}: the goals allow at most ε = {allowed:g} at δ = "
                f"{min(delta, request.delta or 1):g}. Lower the site's own, or loosen the goals."
            )
        if own.epsilon or own.delta:
            settings = config["per_site"][name] | {
                "epsilon": min(own.epsilon or allowed, largest(delta))
            }
            config = config | {"per_site": config["per_site"] | {name: settings}}
    return config


def _within_cap(candidate: CandidatePipeline, cap: int) -> CandidatePipeline:
    """Sites that fit take full batches. The rest take whichever bounded sampler is quieter."""
    request = candidate.request
    large = max(candidate.sizes, key=lambda name: candidate.sizes[name].train)
    units, wanted = candidate.sizes[large].train, min(cap, request.batch_size or cap)
    per_site = candidate.config.get("per_site", {})
    for name, own in request.per_site.items():
        size = (
            candidate.sizes[name].train
            if own.batch_size == "full" and name in candidate.sizes
            else own.batch_size
        )
        if max(size if isinstance(size, int) else 0, own.max_batch_size or 0) > cap:
            raise InputError(
                f"per_site.{name}: its batch is over max_batch_size, {cap:,}. Lower it."
            )
    if units <= cap:
        return candidate.changed(
            {"training.sampler": "fixed"} if request.accountant == "fsrdp" else {}
        )
    if request.batch_size is None:
        small = (name for name, size in candidate.sizes.items() if size.train <= cap)
        per_site = per_site | {
            name: {"batch_size": "full"} | per_site.get(name, {}) for name in small
        }

    largest = candidate.sizes[large]
    fitting = bisect.bisect(range(1, wanted + 1), cap, key=lambda size: usual_cap(size, largest))
    options: dict[BatchSampler, dict[str, int]] = {
        "truncated": {"batch_size": max(1, fitting), "max_batch_size": cap},
        "fixed": {"batch_size": wanted},
    }
    candidates = [
        candidate.changed(
            {"training": candidate.config.get("training", {}) | {"sampler": sampler, **keys}}
            | ({"per_site": per_site} if per_site else {})
        )
        for sampler, keys in options.items()
        if sampler == request.sampler
        or (request.sampler is None and request.accountant in ACCOUNTANTS[sampler])
    ]
    if not candidates:
        raise InputError("The rdp accountant has no sampler with a max_batch_size. Use pld.")
    # Fixed batches need twice the σ, and noise falls no faster than the batch grows.
    if len(candidates) == 1 or (request.adjacency == "add_remove" and fitting >= wanted / 2):
        return candidates[0]

    def noise(candidate: CandidatePipeline) -> float:
        sizes = {large: candidate.sizes[large]}
        plans = site_plans.site_plans(candidate.recipe, sizes, candidate.data, exact=False)
        return forecast.site_noise(plans.by_site[large])

    return min(candidates, key=noise)
