"""Finds, before training, the constraints that a setting or a whole search is sure to break."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedml_ops import process
from fedml_ops.errors import InputError, RefusedError
from fedml_ops.privacy.accounting import round_up
from fedml_ops.runs.preflight import least_traffic
from fedml_ops.runs.preparation import PreparedRun, prepare
from fedml_ops.search.config import COSTS, Measure
from fedml_ops.search.sampler import propose
from fedml_ops.search.session import Session
from fedml_ops.search.space import EPSILON, Choices, Dimension, Params

_RANDOM_SETTINGS = 8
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
    definition, pace = session.definition, session.pace([])
    has_cost_limits = bool(session.config.bounds.keys() & COSTS.keys())
    if session.records() or not (has_cost_limits and pace.fits):
        return
    space = dict(definition.space)
    if EPSILON in space:
        space[EPSILON] = space[EPSILON].up_to(pace.largest_epsilon)
    waiting = [propose(definition, [], pace, n) or {} for n in range(_RANDOM_SETTINGS)]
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
