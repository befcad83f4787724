"""Proposes the next setting.

Optuna's Gaussian process learns only from completed trials, and the study's own states should say
what happened. So each proposal is made on a copy of the study in memory, in which a stopped trial
is completed with what it would have cost, and a rejected one is completed as infeasible.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from fedml_ops.search import front
from fedml_ops.search.config import Measure
from fedml_ops.search.definition import Definition
from fedml_ops.search.pacing import Pace
from fedml_ops.search.record import TrialRecord
from fedml_ops.search.space import EPSILON, Params, Space

_LEAST_STARTUP_TRIALS = 5
_RANDOM_DRAWS = 300


def propose(
    definition: Definition, records: Sequence[TrialRecord], pace: Pace, worker: int
) -> Params | None:
    """A new setting whose ε the pace allows, or None if none is left to try."""
    space = dict(definition.space)
    if EPSILON in space:
        space[EPSILON] = space[EPSILON].up_to(pace.largest_epsilon)
    seed = seed_of(definition, len(records), worker)
    records = [record for record in records if is_settled(record, pace)]
    taken = [record.params for record in records]

    measured = sum(bool(record.measures) for record in records)
    if definition.config.sampler == "gp" and measured >= max(_LEAST_STARTUP_TRIALS, len(space) + 1):
        params = _most_promising(definition, space, records, seed)
        if params not in taken:
            return params
    draws = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    for _ in range(_RANDOM_DRAWS):
        params = _values(space, draws.ask({key: d.modelled for key, d in space.items()}).params)
        if params not in taken:
            return params
    return None


def seed_of(definition: Definition, done: int, worker: int) -> int:
    """A seed that did not move on would repeat the first trials after a resume."""
    return int(np.random.SeedSequence([definition.config.seed, done, worker]).generate_state(1)[0])


def is_settled(record: TrialRecord, pace: Pace) -> bool:
    """False for a setting that deserves another try: it was lost, or can be afforded by now."""
    if record.state == "rejected" and record.price is not None:
        return record.price > pace.allowance
    return record.state != "lost"


def _most_promising(
    definition: Definition, space: Space, records: Sequence[TrialRecord], seed: int
) -> Params:
    """By expected gain in hypervolume, weighed by the chance of meeting the constraints."""
    sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=0)
    study = optuna.create_study(directions=["minimize"] * len(definition.config.objectives))
    has_misses = any(record.state in ("rejected", "failed") for record in records)
    study.add_trials(_observation(definition, record, records, has_misses) for record in records)
    free = {key: d.modelled for key, d in space.items() if not d.modelled.single()}
    study.ask()
    chosen = sampler.sample_relative(study, study.trials[-1], free)
    fixed = {key: d.to_model(d.low) for key, d in space.items()}
    return _values(space, fixed | chosen)


def _observation(
    definition: Definition, record: TrialRecord, records: Sequence[TrialRecord], has_misses: bool
) -> FrozenTrial:
    space, config = definition.space, definition.config
    params = {key: d.to_model(record.params[key]) for key, d in space.items()}
    distributions = {key: dimension.modelled for key, dimension in space.items()}
    if record.state == "running":
        return optuna.create_trial(
            state=TrialState.RUNNING, params=params, distributions=distributions
        )
    measures = _measures(space, record, records)
    constraints = front.violations(config.bounds, measures)
    if has_misses:
        constraints["runs"] = -1.0 if record.measures else 1.0
    return optuna.create_trial(
        values=[front.loss(name, measures[name]) for name in config.objectives],
        params=params,
        distributions=distributions,
        constraints=constraints,
    )


def _measures(
    space: Space, record: TrialRecord, records: Sequence[TrialRecord]
) -> dict[Measure, float]:
    """A setting that did not run borrows its nearest neighbour's, which bends the model least."""

    def distance(other: TrialRecord) -> float:
        return sum(d.distance(record.params[k], other.params[k]) ** 2 for k, d in space.items())

    if record.measures:
        return record.outlook
    nearest = min((other for other in records if other.measures), key=distance)
    measures = nearest.outlook
    measures["epsilon"] = record.params.get(EPSILON, measures["epsilon"])
    return measures


def _values(space: Space, modelled: Mapping[str, Any]) -> Params:
    return {key: dimension.from_model(modelled[key]) for key, dimension in space.items()}
