"""Proposes the next setting. What a trial may cost is decided afterwards, whoever proposed it.

Every sampler works on a copy of the study in memory, so that the shared study's states can say
what really happened. In that copy a stopped trial is completed with what it would have cost.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import optuna
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from fedml_ops.common.errors import InputError, cause_of
from fedml_ops.search import front
from fedml_ops.search.budget import Pace
from fedml_ops.search.config import EPSILON, Interval, Measure, Params, Space, from_stored
from fedml_ops.search.definition import Definition
from fedml_ops.search.results import TrialRecord

_LEAST_STARTUP_TRIALS = 5

_TRIES = 100
"""Proposals in a row that may be repeats or too dear, before their ε is lowered to what fits."""


class Proposer:
    """Our samplers see listed numbers as ordered, and only the ε that fits. Optuna's do not."""

    def __init__(self, definition: Definition, done: int = 0, worker: int = 0) -> None:
        self._definition, self._space, self._worker = definition, definition.space, worker
        self._distributions = {key: d.distribution for key, d in self._space.items()}
        self._sampler = _optuna_sampler(definition, done, worker)
        directions = front.directions(definition.config.objectives)
        self._study = optuna.create_study(sampler=self._sampler, directions=directions)
        self._asked: list[tuple[optuna.Trial, Params]] = []
        self._known: set[int] = set()

    def propose(self, records: Sequence[TrialRecord], pace: Pace) -> Params | None:
        """A new setting whose ε the pace allows, or None if none is left to try."""
        settled = [record for record in records if is_settled(record, pace)]
        taken = [record.params for record in settled]
        if self._sampler:
            proposals = self._from_optuna(records, pace, taken)
        else:
            proposals = self._from_ours(
                settled, pace, _seed(self._definition, len(records), self._worker)
            )
        return next((params for params in proposals if params not in taken), None)

    def _from_ours(self, settled: Sequence[TrialRecord], pace: Pace, seed: int) -> Iterator[Params]:
        space, measured = affordable(self._space, pace), sum(bool(r.measures) for r in settled)
        is_warm = measured >= max(_LEAST_STARTUP_TRIALS, len(space) + 1)
        if self._definition.config.sampler == "gp" and is_warm:
            yield _most_promising(self._definition, space, settled, seed)
        yield from random_settings(space, seed, 3 * _TRIES)

    def _from_optuna(
        self, records: Sequence[TrialRecord], pace: Pace, taken: Sequence[Params]
    ) -> Iterator[Params]:
        for record in records:
            if record.state != "running" and record.number not in self._known:
                self._learn(record)
        most, lowered = self._definition.epsilons.up_to(pace.largest_epsilon), []
        for _ in range(_TRIES):
            trial, params = self._ask()
            if params.get(EPSILON, 0) > most.high:
                fitting = most.from_model(most.high) if isinstance(most, Interval) else most.high
                lowered.append(params | {EPSILON: fitting})
            elif params not in taken:
                self._asked.append((trial, params))
                yield params
            self._tell(trial, next((r for r in records if r.params == params), None))
        yield from lowered

    def _ask(self) -> tuple[optuna.Trial, Params]:
        try:
            with warnings.catch_warnings(action="ignore"):
                trial = self._study.ask(self._distributions)
        except (ValueError, TypeError, ImportError) as error:
            raise InputError(
                f"The sampler cannot search this space with these objectives: {cause_of(error)}"
            ) from error
        return trial, {
            key: d.from_model(value) if isinstance(d := self._space[key], Interval) else value
            for key, value in from_stored(self._space, trial.params).items()
        }

    def _learn(self, record: TrialRecord) -> None:
        self._known.add(record.number)
        if own := next((pair for pair in self._asked if pair[1] == record.params), None):
            self._asked.remove(own)
            self._tell(own[0], record)
        elif record.measures:
            values, constraints = self._outcome(record)
            params = {key: d.store(record.params[key]) for key, d in self._space.items()}
            self._study.add_trial(
                optuna.create_trial(
                    values=values,
                    params=params,
                    distributions=self._distributions,
                    constraints=constraints,
                )
            )

    def _tell(self, trial: optuna.Trial, record: TrialRecord | None) -> None:
        values, constraints = self._outcome(record) if record and record.measures else (None, {})
        for name, excess in constraints.items():
            trial.set_constraint(name, excess)
        # A sampler that has run out calls `study.stop`, which is for `optimize` alone.
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            self._study.tell(trial, values, TrialState.COMPLETE if values else TrialState.FAIL)

    def _outcome(self, record: TrialRecord) -> tuple[list[float], dict[str, float]]:
        config, measures = self._definition.config, record.outlook
        values = [measures[name] for name in config.objectives]
        return values, front.violations(config.bounds, measures)


def affordable(space: Space, pace: Pace) -> Space:
    """Without the values of ε that the next trial may not take."""
    return {key: d.up_to(pace.largest_epsilon) if key == EPSILON else d for key, d in space.items()}


def random_settings(space: Space, seed: int, count: int) -> Iterator[Params]:
    draws = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    for _ in range(count):
        yield _values(space, draws.ask({key: d.modelled for key, d in space.items()}).params)


def _optuna_sampler(definition: Definition, done: int, worker: int) -> BaseSampler | None:
    """None if the search uses one of our own."""
    config, seed = definition.config, _seed(definition, done, worker)
    if definition.sampler:
        if worker:
            definition.sampler.reseed_rng()
        return definition.sampler
    if config.sampler == "nsga2":  # Its usual population of 50 would outlast most searches.
        population = min(max(4, config.trials // 4), 50)
        return optuna.samplers.NSGAIISampler(seed=seed, population_size=population)
    return (
        optuna.samplers.TPESampler(seed=seed, n_startup_trials=5)
        if config.sampler == "tpe"
        else None
    )


def _seed(definition: Definition, done: int, worker: int) -> int:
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
