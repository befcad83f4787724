"""Finds, before anything is spent, the constraints or the policy that a search is sure to break."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedml_ops.common import process
from fedml_ops.common.errors import InputError, RefusedError
from fedml_ops.config.policy import Policy
from fedml_ops.privacy.accounting import round_up
from fedml_ops.privacy.losses import gaussian_mu_squared
from fedml_ops.protocol.release import Release
from fedml_ops.registry.rules import Violation
from fedml_ops.runs import preflight
from fedml_ops.runs.preflight import least_traffic
from fedml_ops.runs.preparation import PreparedRun, prepare
from fedml_ops.search import sampler
from fedml_ops.search.budget import epsilon_within
from fedml_ops.search.config import COSTS, Choices, Dimension, Measure, Params
from fedml_ops.search.session import Session

_LOWEST_WHOLE_NUMBERS = 8
"""Of a range, so many are tried, since the very lowest may be invalid beside another key."""
_SHORTEST_ROUND_SECONDS = 0.1
"""A round's time is rounded up to a multiple of this."""


@dataclass(frozen=True)
class BrokenConstraint:
    measure: Measure
    least: float
    limit: float

    def __str__(self) -> str:
        name, least, limit = self.measure, f"{self.least:,.10g}", f"{self.limit:,.10g}"
        return f"{name} would be at least {least}, and constraints.{name}.max is {limit}"


def broken_constraints(session: Session, prepared: PreparedRun) -> list[BrokenConstraint]:
    """Those on costs that the trial will break, however its training goes."""
    plan, limits = prepared.plan, session.config.bounds
    least: dict[Measure, float] = {}
    if "epsilon" in limits and plan.epsilon > round_up(limits["epsilon"]):
        least["epsilon"] = plan.epsilon
    if "bytes" in limits:
        least["bytes"] = sum(least_traffic(prepared, site) for site in plan.sites)
    if "train_seconds" in limits:
        least["train_seconds"] = round(_SHORTEST_ROUND_SECONDS * plan.recipe.rounds, 1)
    if "memory_mb" in limits:
        process.reset_peak_memory()
        least["memory_mb"] = process.peak_memory_mb()
    if "latency_ms" in limits:
        least["latency_ms"] = round(session.speed(prepared).latency_p50_ms, 2)
    return [BrokenConstraint(m, cost, limits[m]) for m, cost in least.items() if cost > limits[m]]


def require_feasible(session: Session) -> None:
    """Refuses a new study if even its cheapest setting breaks a constraint.

    It tries a few random settings. If all fail, it takes the nearest miss and changes one key at a
    time for as long as that comes nearer, which finds the cheapest where costs grow with each key.
    """
    pace = session.pace([])
    has_cost_limits = bool(session.config.bounds.keys() & COSTS.keys())
    if session.records() or not (has_cost_limits and pace.fits):
        return
    space, waiting = (
        sampler.affordable(session.definition.space, pace),
        list(session.sample_settings(pace)),
    )
    tried: list[Params] = []
    misses: list[tuple[Params, list[BrokenConstraint]]] = []
    while waiting:
        for params in waiting:
            if params in tried:
                continue
            tried.append(params)
            try:
                prepared = prepare(session.pipeline(params), session.trial_sites)
            except (InputError, RefusedError):
                continue
            if not (broken := broken_constraints(session, prepared)):
                return
            misses.append((params, broken))
        if not misses:  # No setting was valid, and the search's plan says why.
            return
        nearest, broken = min(misses, key=lambda miss: _excess(miss[1]))
        changed = (nearest | {key: value} for key in space for value in _extremes(space[key]))
        waiting = [params for params in changed if params not in tried]
    setting = ", ".join(f"{key}={value}" for key, value in nearest.items())
    raise RefusedError(
        f"No trial is feasible, and nothing was spent. With the cheapest setting ({setting}), "
        f"{'; '.join(map(str, broken))}. Raise that limit, or add cheaper settings to the space."
    )


def _excess(broken: Sequence[BrokenConstraint]) -> float:
    return sum(math.log(one.least / one.limit) for one in broken)


def _extremes(dimension: Dimension) -> Sequence[Any]:
    """The values among which a key's cheapest is."""
    if isinstance(dimension, Choices):
        return dimension.values
    low, high = dimension.low, dimension.high
    lowest = range(int(low), int(high))[:_LOWEST_WHOLE_NUMBERS] if dimension.whole else [low]
    return [*lowest, high]


def require_policy(session: Session) -> None:
    """Some setting must be able to meet the policy, with all that the search may spend."""
    records = session.records()
    policy, pace, accounts = session.definition.policy, session.pace(records), session.accounts
    if policy is None or session.has_unfinished_final:
        return
    session.require_a_trial()
    reasons: list[Violation] = []
    for params in session.sample_settings(pace) if pace.fits else ():
        try:
            pipeline = session.pipeline(params, final=True)
            prepared = prepare(pipeline, session.sites, scope=accounts.scope)
        except (InputError, RefusedError):
            continue
        whole = _most_spent(session, pace.trials)
        reasons = preflight.plan_violations(
            policy, prepared, instead=whole, scope=accounts.scope, budget=accounts.budget
        ) or preflight.package_violations(policy, prepared)
        if not reasons:
            return
    if any(violation.key == "total_epsilon" for violation in reasons):
        hint = "the total counts all that the search may spend, which budget.epsilon sets"
        reasons.append(Violation(hint))
    preflight.refuse(reasons)


def objections(policy: Policy, prepared: PreparedRun) -> list[Violation]:
    """To one run of a search. Its total was judged with the whole search."""
    own = policy.model_copy(update={"total_epsilon": None, "require_budget": False})
    reasons = preflight.plan_violations(own, prepared)
    has_cost_limit = policy.max_size_mb or policy.max_latency_ms
    return reasons or (preflight.package_violations(policy, prepared) if has_cost_limit else [])


def _most_spent(session: Session, trials: int) -> Release:
    """One release that costs as much as all the runs that are still to come can."""
    config, most = session.config, session.most_epsilon
    highest = gaussian_mu_squared(session.definition.epsilons.up_to(most).high, session.delta)
    runs = highest * (1 if config.stand_in else max(0, trials))
    final = gaussian_mu_squared(most, session.delta) if config.budget.final_share else 0
    whole = epsilon_within(min(session.accounts.left(), runs + final), session.delta)
    mu_squared = gaussian_mu_squared(whole, session.delta) if whole else 1e-12
    sigma = 1 / math.sqrt(mu_squared * (honest := session.definition.pipeline.honest_sites))
    return Release(kind="gradient", round=1, sigma=sigma, clip=1, honest_sites=honest)
