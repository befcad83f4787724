"""From requirements to a pipeline. It opens no data, and imports neither torch nor MLflow."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fedml_ops.common.errors import InputError, writing
from fedml_ops.config.loading import read_source, validate, with_overrides
from fedml_ops.config.settings import Settings
from fedml_ops.planning import forecast, goals, recipes
from fedml_ops.planning.candidates import CandidatePipeline, first_candidate, sampler_options
from fedml_ops.planning.forecast import Forecast
from fedml_ops.planning.proposal import (
    AttackBounds,
    BudgetAdvice,
    Proposal,
    SharedNoise,
    SiteProposal,
)
from fedml_ops.planning.request import PlanRequest
from fedml_ops.planning.widths import small_cohort
from fedml_ops.privacy.accounting import round_up
from fedml_ops.privacy.attacks import TradeOff
from fedml_ops.privacy.losses import gaussian_epsilon, gaussian_mu_squared
from fedml_ops.privacy.totals import model_guarantee
from fedml_ops.protocol.release import BREACHES, uncertified
from fedml_ops.reporting.charts import attack_plot, curve
from fedml_ops.tasks import task_named

_CURVE_RATES = tuple(float(f"{rate:.3g}") for rate in np.logspace(-4, 0, 41))


def plan(
    requirements: Mapping[str, Any] | Path | str | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    compare_samplers: bool = False,
    output: Path | str | None = None,
) -> Proposal:
    """Chooses ε, δ, batches and σ for each site, and says what they mean and cost.

    Args:
        requirements: A YAML file, or a mapping with the same keys.
        overrides: Values by dotted key, such as `{"max_advantage": 0.1}`.
        compare_samplers: Also calibrate each sampler for the noisiest site.
        output: A new YAML file for the pipeline. The attack curve goes beside it, as a PNG.

    Raises:
        InputError: A key or value is wrong, the goals cannot be met, or `output` exists.
    """
    config, origin, folder = read_source(requirements or {}, "requirements")
    request = validate(PlanRequest, with_overrides(config, overrides or {}), origin)
    if compare_samplers and request.honest_sites > 1:
        raise InputError(
            "Shared noise has the poisson sampler alone. Leave out --compare-samplers."
        )
    candidate = first_candidate(request, folder).within_memory().within_goals()
    plans, spec = list(candidate.plans.values()), candidate.recipe.model

    earlier = forecast.comparable(Settings.load().home, forecast.kind_of(candidate.pipeline, spec))
    outlook = Forecast(task_named(spec.task).chance(len(spec.labels)), earlier)
    noise, rounds = forecast.total_noise(plans), candidate.recipe.rounds
    accuracy, span = outlook.accuracy(noise), outlook.range(noise)
    scoring = recipes.scoring_of(
        candidate.pipeline,
        len(spec.labels),
        candidate.scale,
        rounds=rounds,
        accuracy=outlook.assumed(noise),
    )
    # An easy task's accuracy can show that a target is out of reach, but not that it is within.
    target = request.target_accuracy or 0
    is_informed = accuracy < target or (span is not None and span[0] >= target)
    sites = {name: _site(candidate, name) for name in candidate.plans}
    epsilon, delta = (max(getattr(s, key) for s in sites.values()) for key in ("epsilon", "delta"))
    on_gpu = candidate.costs.gpu_memory_mb or 0
    memory = goals.memory_checks(request, {n: max(s.memory_mb, on_gpu) for n, s in sites.items()})
    samplers = {site.sampler for site in sites.values()}
    is_skewed = candidate.pipeline.data.sizes_depend_on_labels
    shared = _shared_noise(candidate, outlook) if len(plans) > 1 else None
    proposal = Proposal(
        epsilon=epsilon,
        delta=delta,
        sampler="full" if samplers == {"full"} else candidate.pipeline.training.sampler,
        accountant=request.accountant,
        adjacency=request.adjacency,
        model=spec.name,
        rounds=rounds,
        aggregations=candidate.recipe.aggregations,
        sites=sites,
        bytes=sum(site.bytes_up + site.bytes_down for site in sites.values()),
        memory_mb=candidate.costs.memory_mb(list(request.records.values()))
        + candidate.costs.writing_mb,
        device=request.device,
        tokens=request.tokens,
        gpu_memory_mb=candidate.costs.gpu_memory_mb,
        accuracy=round(accuracy, 3),
        accuracy_range=span,
        widths=scoring.widths(list(sites)),
        comparable_runs=len(earlier),
        attacks=_bounds(candidate.trade_off),
        samplers=sampler_options(candidate, outlook) if compare_samplers else (),
        requirements=(
            *goals.privacy_checks(request, candidate.exact_plans),
            *goals.accuracy_checks(request, accuracy if is_informed else None),
            *memory,
        ),
        meaning=tuple(goals.meaning(request, candidate.trade_off, plans[0])),
        warnings=(
            *recipes.guarantee_warnings(candidate.scale),
            *([uncertified(BREACHES["sizes_depend_on_labels"])] if is_skewed else []),
            *forecast.out_of_reach(request.target_accuracy, plans, outlook),
            *filter(None, (scoring.advice(), small_cohort(candidate.scale))),
            *(
                f"{v.site} needs about {v.value:,.0f} MB and has {v.limit:,.0f}, even with the "
                "smallest micro-batches. Choose a smaller model.name, or fewer model.pool_layers."
                for v in memory
                if not v.met
            ),
        ),
        pipeline=candidate.config,
        epsilon_alone=shared.epsilon_alone if shared and shared.is_planned else epsilon,
        honest_sites=request.honest_sites,
        shared_noise=shared,
        budget=BudgetAdvice(
            runs=request.runs, epsilon=candidate.budget.epsilon, filter=candidate.budget.filter
        ),
    )
    if output is not None:
        _write(proposal, Path(output).expanduser())
    return proposal


def _site(candidate: CandidatePipeline, name: str) -> SiteProposal:
    plan, guarantee = candidate.plans[name], candidate.recipe.for_site(name).guarantee
    steps, records = plan.of_kind("gradient"), candidate.request.records[name]
    last, (up, down) = steps[-1], candidate.costs.traffic(plan)
    return SiteProposal(
        records=records,
        epsilon=guarantee.epsilon or 0,
        delta=guarantee.delta,
        sampler=last.sampler,
        accountant=guarantee.accountant,
        batch_size=round(last.sampling_rate * plan.size.train),
        max_batch_size=plan.size.train if last.sampler == "full" else last.max_batch,
        steps=sum(release.steps for release in steps),
        sigma=last.sigma,
        sigma_is_estimate=name in candidate.estimated,
        noise=forecast.site_noise(plan),
        bytes_up=up,
        bytes_down=down,
        memory_mb=candidate.costs.memory_mb([records]),
        seconds=round(candidate.costs.seconds(plan), 1),
    )


def _shared_noise(candidate: CandidatePipeline, outlook: Forecast) -> SharedNoise:
    plans, guarantee = list(candidate.plans.values()), candidate.scale.guarantee
    noise, honest_sites = forecast.total_noise(plans), candidate.request.honest_sites
    if is_planned := honest_sites > 1:
        noise, alone = noise * math.sqrt(honest_sites), model_guarantee(plans[0]).accepting(1)
    else:
        honest_sites = candidate.scale.usual_honest_sites
        mu_squared = honest_sites * gaussian_mu_squared(guarantee.epsilon or 0, guarantee.delta)
        alone = round_up(gaussian_epsilon(mu_squared, guarantee.delta))
    own, shared = (outlook.range(noise / math.sqrt(h)) for h in (1, honest_sites))
    return SharedNoise(
        honest_sites=honest_sites,
        is_planned=is_planned,
        noise_ratio=honest_sites**-0.5,
        epsilon_alone=alone,
        own_accuracy_range=own,
        accuracy_range=shared,
    )


def _bounds(trade_off: TradeOff) -> AttackBounds:
    rates = tuple((rate, trade_off.true_positive_rate(rate)) for rate in _CURVE_RATES)
    return AttackBounds(advantage=trade_off.advantage, curve=rates)


def _write(proposal: Proposal, path: Path) -> None:

    if path.suffix.casefold() not in (".yaml", ".yml"):
        raise InputError(f"The pipeline is a YAML file: write {path.stem}.yaml, not {path.name}.")
    header = (
        "# Written by `fedml-ops plan`. `fedml-ops run` logs whether it meets `requirements`.\n"
    )
    if "synthetic" in proposal.pipeline["data"]:
        header += (
            "# The data is a synthetic stand-in of the same size: put your own in its place.\n"
        )
    keys = yaml.safe_dump(proposal.pipeline, sort_keys=False, allow_unicode=True)
    files = {path: (header + keys).encode(), path.with_suffix(".png"): _attack_png(proposal)}
    with writing(path):
        for file in files:
            if os.path.lexists(file):
                raise InputError(f"{file} exists. Delete it, or choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            file.write_bytes(content)


def _attack_png(proposal: Proposal) -> bytes:
    from fedml_ops.reporting.png import png

    generic, own = TradeOff.of_guarantee(proposal.epsilon, proposal.delta), proposal.attacks.curve
    rates = [(rate, generic.true_positive_rate(rate)) for rate, _ in own]
    title = f"The best membership attack at ε = {proposal.epsilon:g}, δ = {proposal.delta:g}"
    allowed = curve("(ε, δ) alone", rates, kind="dashed")
    return png(attack_plot(title, allowed, curve("this plan", own)))
