"""Optuna's own samplers, and a user's."""

import optuna
import pytest

import fedml_ops
from fedml_ops.search.budget import Pace
from fedml_ops.search.definition import load_search
from fedml_ops.search.results import TrialRecord
from fedml_ops.search.sampler import Proposer


@pytest.mark.exhaustive
def test_a_grid_is_searched_once_and_then_ends(search):
    search |= {"trials": 9, "space": {"privacy.epsilon": [1, 2], "training.rounds": [1, 2, 3]}}
    grid = optuna.samplers.GridSampler({"privacy.epsilon": [1.0], "training.rounds": [1, 3]})
    result = fedml_ops.run_search(search, sampler=grid)
    assert sorted(trial.params["training.rounds"] for trial in result.history) == [1, 3]
    assert "the sampler offers" in result.ended


def test_a_sampler_that_cannot_search_spends_nothing(search):
    for sampler in ("tpe", optuna.samplers.GridSampler({"another key": [1]})):
        with pytest.raises(fedml_ops.InputError, match="sampler"):
            fedml_ops.run_search(search, sampler=sampler)
    assert not any(account.runs for account in fedml_ops.budget())


@pytest.mark.parametrize("name", ["tpe", "nsga2"])
def test_a_sampler_of_the_file_learns_from_the_trials(name, search):
    space = {"privacy.clip": {"low": 0.01, "high": 100, "log": True}, "privacy.epsilon": [1, 2, 4]}
    search |= {"sampler": name, "trials": 32, "objectives": "accuracy", "space": space}
    search["space"] |= {"training.decay": {"low": 0, "high": 1}}
    definition, records = load_search(search), []
    proposer = Proposer(definition, 0, 0)
    pace = Pace(float("inf"), 40, definition.epsilons, 1e-5, most_epsilon=2)
    for number in range(100):
        params = proposer.propose(records, pace)
        measures = {"accuracy": params["training.decay"]}
        records.append(
            TrialRecord(number=number, state="finished", params=params, measures=measures)
        )
    assert max(record.params["privacy.epsilon"] for record in records) == 2
    assert sum(record.measures["accuracy"] for record in records[50:]) / 50 > 0.65
