import threading

import pytest

import fedml_ops
from fedml_ops.config.data import DataConfig
from fedml_ops.privacy.noise import Mechanism
from fedml_ops.protocol.messages import Message
from fedml_ops.runs.checkpoint import Checkpoint
from fedml_ops.runs.log import RunLog
from fedml_ops.site.ledger import Ledger
from fedml_ops.site.site import Site
from fedml_ops.site.training import LocalTrainer
from fedml_ops.tasks.learner import Learner
from tests.forks import forking
from tests.services import Command
from tests.support import Follower, interrupt, write_notes, write_yaml

STATEFUL = {
    "privacy.repeatable_noise": True,
    "training.rounds": 4,
    "training.local_steps": 2,
    "training.optimizer": "adamw",
    "training.decay": 1,
    "training.server_momentum": 0.5,
    "training.top_k": 0.5,
}


def interrupted(pipeline, owner, method, is_time, overrides=None):
    """The id of a run that was stopped just after the first call for which `is_time` holds."""
    follower = Follower()
    with interrupt(owner, method, is_time):
        fedml_ops.run(pipeline, overrides=overrides, listener=follower)
    assert follower.warnings[-1].endswith(f"--resume {follower.run_id}")
    return follower.run_id


def request(kind, **fields):
    def matches(site, raw):
        header = Message.decode(raw).header
        return header.type == kind and all(getattr(header, k) == v for k, v in fields.items())

    return matches


def steps(client, run_id, key):
    return [metric.step for metric in client.get_metric_history(run_id, key)]


STOPS = {
    "centring, logging and training": (
        {},
        (Site, "handle", request("centre", step=1)),
        (RunLog, "round", lambda log, record, *_: record.round == 3),
        (Site, "handle", request("train", round=4)),
    ),
    "public scoring": ({"data.public": True}, (Site, "handle", request("evaluate", round=1))),
    "moving turns": (
        {"training.site_selection": "labels", "training.site_fraction": 0.5},
        (Site, "handle", request("reschedule")),
    ),
}


@pytest.mark.exhaustive(routine=["centring, logging and training"])
@pytest.mark.parametrize("case", STOPS)
def test_a_resumed_run_equals_one_that_never_stopped(pipeline, client, tmp_path, case):
    more, first, *later = STOPS[case]
    expected = fedml_ops.run(pipeline, overrides=STATEFUL | more)
    run_id = interrupted(pipeline, *first, STATEFUL | more)
    for stop in later:
        with interrupt(*stop):
            fedml_ops.resume(run_id)
    result = fedml_ops.resume(run_id[:10])

    assert result.rounds[-1].adapter_sha256 == expected.rounds[-1].adapter_sha256
    assert (result.run_id, result.sites) == (run_id, expected.sites)
    assert client.get_run(run_id).info.status == "FINISHED"
    assert steps(client, run_id, "round_seconds") == [1, 2, 3, 4]
    for statement in fedml_ops.budget():
        assert statement.runs[0].sites == statement.runs[1].sites
    assert not list(tmp_path.glob("*/checkpoints/*")) + list(tmp_path.glob("*/simulated/*"))
    with pytest.raises(fedml_ops.InputError, match="has finished"):
        fedml_ops.resume(run_id)


def test_a_site_that_forgets_all_between_requests_goes_on_from_its_journal(
    pipeline, client, monkeypatch
):
    whole, restarted, handle = Follower(), Follower(), Site.handle

    def forgetful(site, raw):
        if request("train")(site, raw):
            site.set_aside()
        return handle(site, raw)

    fedml_ops.run(pipeline, overrides=STATEFUL, listener=whole)
    monkeypatch.setattr(Site, "handle", forgetful)
    fedml_ops.run(pipeline, overrides=STATEFUL, listener=restarted)
    assert restarted.rounds[-1].adapter_sha256 == whole.rounds[-1].adapter_sha256
    assert restarted.rounds[-1].bytes_down > whole.rounds[-1].bytes_down


def test_a_round_that_was_charged_and_lost_is_not_trained_again(
    pipeline, client, tmp_path, monkeypatch
):
    file = write_yaml(tmp_path / "pipeline.yaml", pipeline)
    fedml_ops.set_budget(file, epsilon=8)  # The run fits only whole, and then closes the budget.
    updates, update = [], LocalTrainer.update
    monkeypatch.setattr(LocalTrainer, "update", lambda *a: updates.append(1) or update(*a))
    run_id = interrupted(pipeline, LocalTrainer, "update", lambda *_: len(updates) == 3)
    follower = Follower()
    result = fedml_ops.resume(run_id, listener=follower)

    assert len(updates) == 2 * 3
    assert [record.absent for record in follower.rounds] == [(), ("site-1",), ()]
    assert result.epsilon == pytest.approx(8, abs=0.01)
    assert result.total.certified
    assert not result.unsigned


def test_a_run_is_not_resumed_on_other_records_or_past_a_budget(pipeline, client, tmp_path, quick):
    fedml_ops.set_budget(write_yaml(tmp_path / "pipeline.yaml", pipeline), epsilon=10)
    run_id = interrupted(pipeline, Site, "handle", request("centre", step=0))
    with pytest.raises(fedml_ops.InputError, match=r"privacy\.epsilon cannot change"):
        fedml_ops.resume(run_id, overrides={"privacy.epsilon": 1})
    write_notes(tmp_path / "notes.csv", 240, seed=1)
    with pytest.raises(fedml_ops.RefusedError, match="not those that the run began with"):
        fedml_ops.resume(run_id)
    write_notes(tmp_path / "notes.csv", 240)
    fedml_ops.run(pipeline, overrides={"privacy.epsilon": 7})
    with pytest.raises(fedml_ops.RefusedError, match="cannot pay"):
        fedml_ops.resume(run_id)
    assert fedml_ops.budget()[0].spent.epsilon < 10


def stall():
    """Has the run wait for ever between saving its third round and logging it."""
    log_round = RunLog.round

    def stalling(log, record, *rest):
        if record.round == 3:
            print("Stalled")
            threading.Event().wait()
        log_round(log, record, *rest)

    RunLog.round = stalling


@pytest.mark.exhaustive
@forking
def test_a_simulation_that_was_killed_resumes_once_it_is_dead(pipeline, client, tmp_path):
    pipeline |= {"data": {"synthetic": "vitals"}, "training": {"rounds": 4, "head_rounds": 2}}
    process = Command(
        ["run", write_yaml(tmp_path / "pipeline.yaml", pipeline)], tmp_path / "log", prepare=stall
    )
    try:
        process.wait_for("Stalled")
        run_id = process.output.partition("Started run ")[2].split()[0]
        with pytest.raises(fedml_ops.InputError, match="still going on"):
            fedml_ops.resume(run_id)
    finally:
        process.kill()
    result = fedml_ops.resume(run_id)
    assert steps(client, run_id, "epsilon") == list(range(1, 5))
    assert steps(client, run_id, "accuracy") == list(range(1, 5))
    (statement,) = fedml_ops.budget()
    assert statement.spent.epsilon == pytest.approx(result.epsilon, abs=1e-3)


def test_a_run_that_died_between_its_reservation_and_its_journal_registers(bench, quick):
    def die(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, interrupt(Ledger, "reserve"):
        patch.setattr("fedml_ops.runs.checkpoint.Checkpoint.remove", lambda self: None)
        patch.setattr("fedml_ops.coordinator.session.FederatedSession.close", die)
        bench.run()
    (run,) = bench.client.search_runs([bench.client.get_experiment_by_name("notes").experiment_id])
    result = fedml_ops.resume(run.info.run_id)
    assert bench.register(dry_run=True).certificate.total.epsilon == result.epsilon


def test_an_interrupt_while_a_site_scores_loses_no_score(bench):
    calls = []
    run_id = interrupted(
        bench.pipeline, Learner, "predict", lambda *_: calls.append(1) or calls[5:]
    )
    follower = Follower()
    fedml_ops.resume(run_id, listener=follower)
    assert all(site.scores for site in follower.rounds[-1].sites.values())


@pytest.mark.exhaustive
def test_a_round_that_lost_a_score_is_no_candidate(bench):
    def is_last_score(mechanism, *_):
        return (mechanism.release.kind, mechanism.release.round) == ("metrics", 3)

    follower = Follower()
    run_id = interrupted(bench.pipeline, Mechanism, "step", is_last_score)
    result = fedml_ops.resume(run_id, listener=follower)

    assert follower.rounds[-1].scores is None
    assert any("score of site-1 for round 3 was lost" in warning for warning in follower.warnings)
    assert result.round < 3
    assert all(site.accuracy is not None for site in result.sites.values())
    assert bench.register(dry_run=True).certificate.round == result.round

    alone = {"training.rounds": 3, "training.site_fraction": 0.5}
    run_id = interrupted(bench.pipeline, Mechanism, "step", is_last_score, alone)
    assert fedml_ops.resume(run_id).accuracy is None
    assert "signed no score of round 3" in bench.refusal(run_id)


@pytest.mark.exhaustive
def test_a_checkpoint_with_one_flipped_bit_is_refused(bench, tmp_path):
    run_id = interrupted(bench.pipeline, RunLog, "round", lambda *_: True)
    files = [*tmp_path.glob("*/checkpoints/*/*.safetensors"), *tmp_path.glob("*/simulated/*/*")]
    assert len(files) == 5
    for file in files:
        whole = file.read_bytes()
        start = 8 + int.from_bytes(whole[:8], "little")  # Of the first array, after the header.
        file.write_bytes(whole[:start] + bytes([whole[start] ^ 1]) + whole[start + 1 :])
        with pytest.raises(fedml_ops.FedmlOpsError, match=f"{file.name} is missing, damaged"):
            fedml_ops.resume(run_id)
        file.write_bytes(whole)
    assert fedml_ops.resume(run_id).run_id == run_id


@pytest.mark.exhaustive(routine=["2"])
@pytest.mark.parametrize("honest_sites", [1, 2])
def test_gathering_aggregations_into_rounds_changes_only_the_scores(pipeline, client, honest_sites):
    """Even when the run is stopped within a round. The seed's noise is that of the same steps."""
    pipeline["privacy"] |= {"honest_sites": honest_sites, "repeatable_noise": True}
    pipeline["data"] |= {"validation": 0, "public": True}
    pipeline["training"] = {"decay": 1, "server_momentum": 0.5, "batch_size": 60, "local_steps": 1}
    apart = fedml_ops.run(pipeline, overrides={"training.rounds": 9, "training.head_rounds": 6})
    gathered = {"training.rounds": 3, "training.head_rounds": 2, "training.aggregations": 3}
    run_id = interrupted(pipeline, Site, "handle", request("train", round=2, step=1), gathered)
    resumed = fedml_ops.resume(run_id)
    digests = [record.adapter_sha256 for record in resumed.rounds]
    assert digests == [record.adapter_sha256 for record in apart.rounds[2::3]]
    assert resumed.epsilon == apart.epsilon
    assert steps(client, run_id, "bytes_up") == [1, 2, 3]


def test_a_run_keeps_the_validation_share_that_it_began_with(quick, tmp_path, monkeypatch):
    quick["data"]["partition"]["sites"] = 3
    with (
        monkeypatch.context() as earlier
    ):  # Earlier releases held back a fifth, and stored no share.
        earlier.setattr(DataConfig, "for_sizes", lambda self, *_: self)
        earlier.setattr(
            Checkpoint,
            "begin",
            lambda self, setup, begin=Checkpoint.begin: begin(
                self, setup.model_copy(update={"validation_share": None})
            ),
        )
        old = interrupted(quick, Site, "handle", request("train", round=1))
    new = interrupted(quick, Site, "handle", request("train", round=1))
    for run_id, units in ((old, 16), (new, 24)):
        plans = []
        follower = Follower()
        follower.on_plan = plans.append
        assert fedml_ops.resume(run_id, listener=follower).scores
        assert plans[0].sites["site-1"].plan.size.validation == units
