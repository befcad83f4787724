"""Real processes that race for one budget, and die."""

import os
import random
import time
from collections import Counter

import optuna
import pandas as pd
import pytest

from fedml_ops import SearchListener, run_search
from fedml_ops.config.settings import Settings
from fedml_ops.search import study as study_module
from fedml_ops.search.definition import load_search
from fedml_ops.search.session import Session
from tests.forks import forking, forks
from tests.search.checks import charges, epsilons_after_each_charge, plain_study, query, work


@pytest.fixture
def start():
    """Starts a worker, forked from a process that has already imported the libraries."""
    context, started = forks(), []

    def start(search, count=1):
        barrier = context.Barrier(count) if count > 1 else None
        for _ in range(count):
            started.append(context.Process(target=work, args=(search, dict(os.environ), barrier)))
            started[-1].start()
        barriers.append(barrier)
        return started[-count:]

    barriers = []
    yield start
    for process in started:
        process.kill()
        process.join()


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
@pytest.mark.exhaustive(routine=["postgresql"])
@forking
def test_four_racing_workers_stay_within_one_budget(search, start, database, request, monkeypatch):
    if database == "postgresql":
        url = request.getfixturevalue("postgres_url")
        monkeypatch.setenv("FEDML_OPS_LEDGER_URL", url)
        monkeypatch.setenv("FEDML_OPS_STUDY_URL", url)
    # Five trials fit, so four workers race for the last one.
    space = {"privacy.epsilon": 2.85, "privacy.clip": {"low": 0.1, "high": 1}}
    search |= {"trials": 30, "space": space, "stop_early": False}
    workers = start(search, 4)
    for worker in workers:
        worker.join(300)
    assert [worker.exitcode for worker in workers] == [0] * 4

    assert 7.2 < max(epsilons_after_each_charge()) <= 8
    trials = plain_study().trials
    assert Counter(trial.state.name for trial in trials)["COMPLETE"] == 5
    assert len({trial.params["privacy.clip"] for trial in trials}) == len(trials)
    assert len(query("SELECT DISTINCT pid FROM ledger_reservations")) > 1


@pytest.mark.exhaustive
@forking
def test_killed_workers_lose_only_their_trials(search, start, client):
    search["space"] = {"privacy.epsilon": {"low": 0.5, "high": 4}, "training.batch_size": [48]}
    search |= {"trials": 1}
    search["pipeline"]["training"] = {"rounds": 3, "local_steps": 2}
    run_search(search)
    search["trials"], rng, kills = 5, random.Random(0), 0
    for _ in range(2):
        for worker in start(search, 2):
            mine = f"JOIN ledger_reservations ON id = reservation_id WHERE pid = {worker.pid}"
            sql, enough = (
                f"SELECT position FROM ledger_charges {mine} AND is_open",
                rng.randint(1, 8),
            )
            wait_for(lambda: len(query(sql)) >= enough or not worker.is_alive())  # noqa: B023
            time.sleep(rng.random() / 20)
            kills += worker.is_alive()
            worker.kill()
            worker.join()
            assert max(epsilons_after_each_charge()) <= 8

    before = charges()
    result = run_search(search)
    lost = [trial for trial in result.history if trial.state == "lost"]
    assert result.trials == 5
    assert 1 <= len(lost) <= kills
    assert charges()[: len(before)] == before
    assert {trial.run_id for trial in lost} & {run for run, _, _ in before}
    assert max(epsilons_after_each_charge()) <= 8
    assert not query("SELECT id FROM ledger_reservations WHERE is_open")
    assert not {trial.number for trial in lost} & {trial.number for trial in result.front}
    for trial in lost:
        assert plain_study().trials[trial.number].state.name == "FAIL"
        assert trial.run_id is None or client.get_run(trial.run_id).info.status != "RUNNING"


@pytest.mark.exhaustive
def test_a_trial_on_another_host_is_lost_once_its_heartbeat_stops(search, monkeypatch):
    monkeypatch.setattr(study_module, "HEARTBEAT_SECONDS", 1)
    monkeypatch.setattr(study_module, "SILENT_SECONDS", 3)
    session = Session(load_search(search), Settings.load())
    session.open()
    study = session.study
    record = study.begin({"privacy.epsilon": 1.0, "training.rounds": 1}, None)
    study.save(record.model_copy(update={"host": "elsewhere"}))

    def state():
        study.end_dead_trials()
        return study.records()[0].state

    with study.heartbeat(record):
        time.sleep(4.5)
        assert state() == "running"
    wait_for(lambda: state() == "lost")


class Greedy(optuna.samplers.RandomSampler):
    def sample_independent(self, study, trial, name, distribution):
        if name == "privacy.epsilon":
            return 1000.0
        return super().sample_independent(study, trial, name, distribution)


@pytest.mark.exhaustive
def test_workers_starts_more_processes_and_the_budget_binds_a_greedy_sampler_in_each(search):
    """This process waits after its first trial, so that the other has to do the rest."""

    class Idle(SearchListener):
        def __init__(self):
            self.told = []

        def on_trial(self, trial):
            self.told.append(trial.number)
            wait_for(lambda: len(plain_study().trials) >= 3)

    data, listener = search["pipeline"]["data"], Idle()
    data["files"] = pd.read_csv(data["files"][0])
    search |= {"trials": 3, "budget": {"epsilon": 3}}
    result = run_search(search, sampler=Greedy(seed=0), workers=2, listener=listener)
    assert (result.trials, sorted(listener.told), result.spent.certified) == (3, [0, 1, 2], True)
    assert len(query("SELECT DISTINCT pid FROM ledger_reservations")) == 2
    asked = max(trial.params["privacy.epsilon"] for trial in result.history)
    assert asked < result.spent.epsilon <= 3
