"""The runs of a membership audit.

The runs hold different canaries, so together they are one mechanism with the ε of each.
"""

import math
from collections.abc import Callable, Mapping
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedml_ops.auditing import results
from fedml_ops.auditing.attack import (
    Canaries,
    Eavesdropper,
    MembershipAttack,
    SumEavesdropper,
    revealing,
)
from fedml_ops.auditing.results import AuditResult
from fedml_ops.coordinator.coordinator import Coordinator
from fedml_ops.coordinator.selection import schedule
from fedml_ops.privacy.accounting import plan_epsilon
from fedml_ops.privacy.attacks import TradeOff
from fedml_ops.privacy.noise import Randomness
from fedml_ops.protocol.messages import Transport, Weights
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import Adjacency, SitePlan
from fedml_ops.runs.preparation import PreparedRun
from fedml_ops.runs.sites import transport_to
from fedml_ops.site.declaring import SiteData
from fedml_ops.site.local import LocalSites
from fedml_ops.tables.records import Records


class _Evidence(NamedTuple):
    """From one site in one run."""

    scores: NDArray[np.float64]
    coins: NDArray[np.bool_]
    plan: SitePlan


def run_audit(
    prepared: PreparedRun,
    run_id: str,
    *,
    canaries: int,
    guesses: int | None,
    runs: int,
    on_round: Callable[[int, int], None],
) -> tuple[AuditResult, list[tuple[float, float]], TradeOff]:
    """The result, the attack's ROC curve, and the curve that the claim allows."""
    recipe, done = prepared.plan.recipe, count(1)
    if guesses is None:
        needed = 10 * math.exp(min(prepared.plan.epsilon, 20))
        guesses = min(canaries, math.ceil(max(canaries / 10, needed)))
    adjacency = adjacency_of(recipe)

    sites = recipe.sharing.honest_sites if recipe.sharing else len(prepared.plan.sites)
    groups = np.array_split(np.arange(canaries), runs * sites)
    counts = np.reshape([len(group) for group in groups], (runs, -1)).tolist()
    found = [
        evidence
        for run in range(runs)
        for evidence in _one_run(
            prepared,
            run,
            counts[run],
            adjacency,
            lambda: on_round(next(done), runs * recipe.rounds),
        )
    ]
    scores = np.concatenate([evidence.scores for evidence in found])
    coins = np.concatenate([evidence.coins for evidence in found])
    plans = [evidence.plan for evidence in found]
    claimed, delta = max(map(plan_epsilon, plans)), max(plan.delta for plan in plans)
    correct, roc = results.correct_guesses(scores, coins, guesses), results.roc_curve(scores, coins)
    lower, detectable = (
        results.epsilon_lower_bound(canaries=canaries, guesses=guesses, correct=right, delta=delta)
        for right in (correct, guesses)
    )
    false_rates, true_rates = zip(*roc, strict=True)
    result = AuditResult(
        run_id=run_id,
        epsilon_lower=lower,
        epsilon_claimed=claimed,
        delta=delta,
        adjacency=adjacency,
        confidence=results.CONFIDENCE,
        refuted=lower > claimed,
        epsilon_detectable=detectable,
        canaries=canaries,
        guesses=guesses,
        correct=correct,
        runs=runs,
        auc=float(np.trapezoid(true_rates, false_rates)),
    )
    return result, roc, TradeOff.of_plans(plans)


def _one_run(
    prepared: PreparedRun,
    run: int,
    counts: list[int],
    adjacency: Adjacency,
    on_round: Callable[[], None],
) -> list[_Evidence]:
    engine, sites, recipe = prepared.engine, simulated(prepared), _recipe(prepared, run)
    seed = recipe.guarantee.repeatable_seed
    secret = Randomness() if seed is None else Randomness.repeatable(seed, "coins")
    public = np.random.default_rng([prepared.pipeline.seed, run])

    if recipe.sharing:
        return [_on_the_sum(prepared, sites, recipe, run, counts, secret, adjacency, on_round)]
    attacks, coins, planted = {}, {}, {}
    for (name, data), size in zip(sites.data.items(), counts, strict=True):
        canaries = Canaries.invent(
            size, engine.spec, engine.backbone.tokenizer, public, swap=adjacency == "replace_one"
        )
        attacks[name] = MembershipAttack(engine, recipe.for_site(name), data.split.train, canaries)
        coins[name] = secret.uniform(size) < 0.5
        planted[name] = canaries.plant(data, coins[name])
    plans, _ = train(prepared, recipe, planted, run, on_round, lambda t: Eavesdropper(t, attacks))
    return [_Evidence(attacks[n].scores(), coins[n], under(adjacency, p)) for n, p in plans.items()]


def _on_the_sum(
    prepared: PreparedRun,
    sites: LocalSites,
    recipe: Recipe,
    run: int,
    counts: list[int],
    secret: Randomness,
    adjacency: Adjacency,
    on_round: Callable[[], None],
) -> _Evidence:
    """Only the honest sites take part, since an attacker can subtract all that the others add."""
    engine, honest = prepared.engine, dict(list(sites.data.items())[: len(counts)])
    public, swap = np.random.default_rng([prepared.pipeline.seed, run]), adjacency == "replace_one"
    canaries = Canaries.invent(
        sum(counts), engine.spec, engine.backbone.tokenizer, public, swap=swap
    )
    coins, own = (
        secret.uniform(sum(counts)) < 0.5,
        np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1]),
    )
    planted = {
        name: canaries.part(rows).plant(data, coins[rows])
        for (name, data), rows in zip(honest.items(), own, strict=True)
    }
    known = Records.together([data.split.train for data in honest.values()])
    attack = MembershipAttack(engine, recipe, known, canaries)
    plans, _ = train(prepared, recipe, planted, run, on_round, lambda t: SumEavesdropper(t, attack))
    return _Evidence(attack.scores(), coins, under(adjacency, next(iter(plans.values()))))


def _recipe(prepared: PreparedRun, run: int) -> Recipe:
    recipe, guarantee = prepared.plan.recipe, prepared.plan.recipe.guarantee
    if guarantee.repeatable_seed is not None:
        seed = guarantee.repeatable_seed * 1_000_003 + run
        guarantee = guarantee.model_copy(update={"repeatable_seed": seed})
    return revealing(recipe).model_copy(update={"guarantee": guarantee})


def simulated(prepared: PreparedRun) -> LocalSites:
    if not isinstance(prepared.sites, LocalSites):
        raise TypeError("an audit plants canaries among records, so its sites must be simulated")
    return prepared.sites


def train(
    prepared: PreparedRun,
    recipe: Recipe,
    planted: Mapping[str, SiteData],
    run: int,
    on_round: Callable[[], None],
    eavesdropper: Callable[[Transport], Transport] = lambda transport: transport,
) -> tuple[dict[str, SitePlan], Weights]:
    """What each site was charged for, and the last round's weights."""
    engine = prepared.engine
    transport = transport_to(simulated(prepared), lambda _: engine, True, planted=planted)
    units, weights = {name: data.size.train for name, data in planted.items()}, prepared.weights
    coordinator = Coordinator(
        eavesdropper(transport), recipe, schedule(recipe, units), name="audit"
    )
    try:
        coordinator.open(f"audit-{run}")
        for round in coordinator.rounds(prepared.weights, engine.network):
            weights = round.weights
            on_round()
    finally:
        reports = coordinator.session.close()
    return {name: report.read().charged_plan for name, report in reports.items()}, weights


def adjacency_of(recipe: Recipe) -> Adjacency:
    """A sampler that is priced for an exact size cannot gain a unit, so it swaps one instead."""
    is_sized = any(phase.sampler != "poisson" for phase in recipe.phases)
    return "replace_one" if is_sized else recipe.guarantee.adjacency


def under(adjacency: Adjacency, plan: SitePlan) -> SitePlan:
    releases = tuple(r.model_copy(update={"adjacency": adjacency}) for r in plan.releases)
    return plan.model_copy(update={"releases": releases})
