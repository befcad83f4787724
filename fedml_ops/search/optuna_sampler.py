"""Lets any Optuna sampler propose a search's settings.

It works on a study in memory, with the real keys, values and directions, which mirrors the shared
study. It only proposes: what a trial may cost is decided afterwards, as for any other proposal.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import optuna
from optuna.samplers import BaseSampler
from optuna.trial import TrialState

from fedml_ops.errors import InputError, cause_of
from fedml_ops.search import front
from fedml_ops.search.definition import Definition
from fedml_ops.search.pacing import Pace
from fedml_ops.search.record import TrialRecord
from fedml_ops.search.sampler import is_settled, seed_of
from fedml_ops.search.space import EPSILON, Interval, Params, from_stored

_TRIES = 100
"""Proposals in a row that may be repeats or too dear, before their ε is lowered to what fits."""


class OptunaProposer:
    def __init__(self, definition: Definition, sampler: BaseSampler) -> None:
        self._definition, self._space = definition, definition.space
        self._distributions = {key: d.distribution for key, d in self._space.items()}
        directions = front.directions(definition.config.objectives)
        self._study = optuna.create_study(sampler=sampler, directions=directions)
        self._asked: list[tuple[optuna.Trial, Params]] = []
        self._known: set[int] = set()

    @classmethod
    def of(cls, definition: Definition, done: int, worker: int) -> "OptunaProposer | None":
        """None if the search uses one of our own samplers."""
        config, seed = definition.config, seed_of(definition, done, worker)
        if sampler := definition.sampler:
            if worker:
                sampler.reseed_rng()
        elif config.sampler == "tpe":
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=5)
        elif config.sampler == "nsga2":  # Its usual population of 50 would outlast most searches.
            population = min(max(4, config.trials // 4), 50)
            sampler = optuna.samplers.NSGAIISampler(seed=seed, population_size=population)
        return cls(definition, sampler) if sampler else None

    def propose(self, records: Sequence[TrialRecord], pace: Pace) -> Params | None:
        """A new setting whose ε the pace allows, or None if the sampler has none."""
        for record in records:
            if record.state != "running" and record.number not in self._known:
                self._learn(record)
        taken = [record.params for record in records if is_settled(record, pace)]
        most = self._definition.epsilons.up_to(pace.largest_epsilon)
        lowered = []
        for _ in range(_TRIES):
            trial, params = self._ask()
            if params.get(EPSILON, 0) > most.high:
                fitting = most.from_model(most.high) if isinstance(most, Interval) else most.high
                lowered.append(params | {EPSILON: fitting})
            elif params not in taken:
                self._asked.append((trial, params))
                return params
            self._tell(trial, next((r for r in records if r.params == params), None))
        return next((params for params in lowered if params not in taken), None)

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
