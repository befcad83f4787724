import subprocess

import pytest

import fedml_ops
from fedml_ops.federation.site import Site
from fedml_ops.schema.messages import Message
from fedml_ops.tracking.run_log import RunLog
from fedml_ops.training.local import LocalTrainer
from tests.support import Follower, command, write_notes, write_yaml

STATEFUL = {
    "privacy.repeatable_noise": True,
    "training.rounds": 4,
    "training.optimizer": "adamw",
    "training.decay": 1,
    "training.server_momentum": 0.5,
    "training.top_k": 0.5,
}


def interrupted(pipeline, owner, method, is_time, overrides=None):
    """The id of a run that was stopped just after the first call for which `is_time` holds."""
    original, follower, stops = getattr(owner, method), Follower(), [KeyboardInterrupt]

    def stopping(*arguments):
        result = original(*arguments)
        if stops and is_time(*arguments):
            raise stops.pop()
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, stopping)
        with pytest.raises(KeyboardInterrupt):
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


@pytest.mark.parametrize(
    ("owner", "method", "is_time", "more"),
    [
        (Site, "handle", request("centre", step=1), {}),
        (Site, "handle", request("train", round=4), {}),
        (Site, "handle", request("evaluate", round=1), {"data.public": True}),
        (RunLog, "round", lambda log, record, *_: record.round == 3, {}),
        (
            Site,
            "handle",
            request("reschedule"),
            {"training.site_selection": "labels", "training.site_fraction": 0.5},
        ),
    ],
    ids=["centring", "training", "public scoring", "logging", "moving turns"],
)
def test_a_resumed_run_equals_one_that_never_stopped(
    pipeline, client, tmp_path, owner, method, is_time, more
):
    whole, resumed = Follower(), Follower()
    expected = fedml_ops.run(pipeline, overrides=STATEFUL | more, listener=whole)
    run_id = interrupted(pipeline, owner, method, is_time, STATEFUL | more)
    result = fedml_ops.resume(run_id[:10], listener=resumed)

    assert resumed.rounds[-1].adapter_sha256 == whole.rounds[-1].adapter_sha256
    assert (result.run_id, result.sites) == (run_id, expected.sites)
    assert client.get_run(run_id).info.status == "FINISHED"
    assert steps(client, run_id, "round_seconds") == [1, 2, 3, 4]
    for statement in fedml_ops.budget():
        assert statement.runs[0].sites == statement.runs[1].sites
    assert not list(tmp_path.glob("*/checkpoints/*")) + list(tmp_path.glob("*/simulated/*"))
    with pytest.raises(fedml_ops.InputError, match="no unfinished run"):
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


def test_a_run_is_not_resumed_on_other_records_or_past_a_budget(pipeline, client, tmp_path):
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


def test_a_simulation_that_was_killed_resumes_once_it_is_dead(pipeline, client, tmp_path):
    pipeline |= {"data": {"synthetic": "vitals"}, "training": {"rounds": 30, "head_rounds": 2}}
    arguments = command("run", write_yaml(tmp_path / "pipeline.yaml", pipeline))
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            run_id = next(line for line in process.stdout if "Started run" in line).split()[-1]
            next(line for line in process.stdout if "Round 3/" in line)
            with pytest.raises(fedml_ops.InputError, match="still going on"):
                fedml_ops.resume(run_id)
        finally:
            process.kill()
    result = fedml_ops.resume(run_id)
    assert steps(client, run_id, "accuracy") == list(range(1, 31))
    (statement,) = fedml_ops.budget()
    assert statement.spent.epsilon == pytest.approx(result.epsilon, abs=1e-3)
