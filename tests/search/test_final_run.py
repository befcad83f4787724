"""A final run that is interrupted goes on when the search is repeated."""

import json
import os
import signal

import pytest

import fedml_ops
from fedml_ops import InputError, run_search
from fedml_ops.config.settings import Settings
from fedml_ops.runs.checkpoint import Checkpoint, unfinished
from fedml_ops.runs.log import RunLog
from fedml_ops.search.study import Study
from tests.forks import forking, forks
from tests.search.checks import charges, epsilons_after_each_charge
from tests.support import interrupt, write_notes


@pytest.fixture
def search(search):
    search["budget"]["final_share"] = 0.5
    return search | {"trials": 1, "space": {"privacy.epsilon": 2, "training.rounds": 2}}


def in_the_final_run(log, record, *_):
    return log._run.name.startswith("final") and record.round == 1


def final_runs(client):
    experiment = client.get_experiment_by_name("notes").experiment_id
    return client.search_runs([experiment], "tags.`fedml_ops.final_of_trial` LIKE '%'")


def interrupted(search, client, **options):
    with interrupt(RunLog, "round", in_the_final_run):
        run_search(search, **options)
    (run,) = final_runs(client)
    return run.info.run_id


def assert_resumed(result, client, paid_before):
    (run,) = final_runs(client)
    assert (result.final.run_id, run.info.status) == (run.info.run_id, "FINISHED")
    assert run.data.metrics["search_epsilon"] == result.epsilon_spent
    assert [record.round for record in result.final.rounds] == [1, 2]
    paid = [json.dumps(charge) for charge in charges()]
    assert charges()[: len(paid_before)] == paid_before
    assert len(paid) == len(set(paid))
    assert {run for run, _, _ in charges()[len(paid_before) :]} <= {run.info.run_id}
    assert max(epsilons_after_each_charge()) <= 8
    assert unfinished(Settings.load()) == []
    policy = {"epsilon": 8, "delta": 1e-5}
    certificate = fedml_ops.register("m", policy=policy, run_id=run.info.run_id).certificate
    assert certificate.epsilon == result.final.epsilon


@pytest.mark.exhaustive
def test_after_ctrl_c_it_goes_on_before_any_new_trial(search, client, caplog):
    run_id, paid = interrupted(search, client), charges()
    assert "To go on with this run: repeat the search" in caplog.text
    with pytest.raises(InputError, match="Repeat `fedml-ops search`"):
        fedml_ops.resume(run_id)
    result = run_search(search | {"trials": 5})
    assert_resumed(result, client, paid)
    assert (result.trials, epsilons_after_each_charge()[-1] > 7.9) == (1, True)
    assert run_search(search).final == result.final


@pytest.mark.exhaustive
def test_after_a_stand_in_it_goes_on_within_the_same_policy(search, client, tmp_path):
    del search["budget"]["final_share"]
    files = [str(write_notes(tmp_path / "public.csv", 240, seed=5))]
    search["stand_in"] = search["pipeline"]["data"] | {"public": True, "files": files}
    policy = {"epsilon": 2, "delta": 1e-5, "total_epsilon": 2.3}
    interrupted(search, client, policy=policy)
    paid = charges()
    result = run_search(search | {"trials": 2}, policy=policy)
    assert_resumed(result, client, paid)
    assert result.epsilon_spent == result.final.epsilon


def search_until_killed(search, environment):
    os.environ.clear()
    os.environ.update(environment)
    log_round = RunLog.round

    def dying(*arguments):
        if in_the_final_run(*arguments):
            os.kill(os.getpid(), signal.SIGKILL)
        log_round(*arguments)

    RunLog.round = dying
    run_search(search, allow_inconclusive=True)


@forking
def test_after_a_kill_it_goes_on(search, client):
    """The fork's noise is not seeded. With few records, it may leave the search no winner."""
    search["pipeline"]["data"] = {"synthetic": "vitals", "records_per_site": 400}
    process = forks().Process(target=search_until_killed, args=(search, dict(os.environ)))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    paid = charges()
    assert_resumed(run_search(search), client, paid)


@pytest.mark.exhaustive
@pytest.mark.parametrize("step", [(RunLog, "finished"), (Study, "keep_final")])
def test_an_interrupt_after_the_last_round_costs_nothing(search, client, step):
    with interrupt(*step, lambda *_: final_runs(client)):
        run_search(search)
    paid = charges()
    assert_resumed(run_search(search), client, paid)
    assert charges() == paid


@pytest.mark.exhaustive
def test_one_that_was_interrupted_before_it_paid_begins_anew(search, client):
    with interrupt(RunLog, "started", lambda *_: final_runs(client)):
        run_search(search)
    assert run_search(search).final.epsilon > 4.95


@pytest.mark.exhaustive
def test_without_its_checkpoint_it_pays_nothing_until_the_run_is_given_up(search, client):
    run_id, paid = interrupted(search, client), charges()
    Checkpoint(Settings.load(), run_id).remove()
    with pytest.raises(InputError, match="lacks its checkpoint"):
        run_search(search)
    assert charges() == paid
    client.delete_run(run_id)
    assert run_search(search).final.run_id != run_id
    assert max(epsilons_after_each_charge()) <= 8
