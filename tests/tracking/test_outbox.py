import os

import pytest
from mlflow.exceptions import MlflowException

from fedml_ops.common.errors import InputError
from fedml_ops.tracking import outbox
from fedml_ops.tracking.outbox import Write


def test_what_a_store_missed_is_delivered_by_a_later_process(client, tmp_path, monkeypatch):
    def down(*_):
        raise ConnectionError

    experiment = client.create_experiment("notes", (tmp_path / "artifacts").as_uri())
    run_id, root, delays = client.create_run(experiment).info.run_id, tmp_path / "outbox", []
    with monkeypatch.context() as patch:
        patch.setattr(outbox, "_PROMPT_SECONDS", 0.1)
        patch.setattr(client, "log_batch", down)
        box = outbox.Outbox(client, root, lambda _: delays.append(1))
        box.post(Write(run_id, metrics={"epsilon": float("inf")}, step=2, timestamp=5))
        box.post(Write(run_id, files={"a/b.bin": b"\0\1"}, folder="rounds"))
        box.post(Write(run_id, status="FINISHED", timestamp=6))
        outbox.deliver_leftovers(
            client, root, pytest.fail
        )  # It leaves alone an outbox that is in use.
        assert not box.close(patience=0)
    assert (delays, client.get_run(run_id).info.status) == ([1], "RUNNING")

    outbox.deliver_leftovers(client, root, pytest.fail)
    assert client.get_run(run_id).info.status == "FINISHED"
    assert [metric.step for metric in client.get_metric_history(run_id, "epsilon")] == [2]
    assert [path.read_bytes() for path in tmp_path.rglob("rounds/a/b.bin")] == [b"\0\1"]
    assert not box.folder.exists()


def test_a_write_that_can_never_succeed_is_reported_and_blocks_nothing(client, tmp_path):
    run_id = client.create_run("0").info.run_id
    box = outbox.Outbox(client, tmp_path / "outbox", pytest.fail)
    with pytest.raises(MlflowException):
        box.post(Write(run_id, metrics={"a,b": 1}))
    box.post(Write(run_id, metrics={"a": 1}))
    assert box.close(patience=0)
    assert client.get_run(run_id).data.metrics == {"a": 1}


def test_a_write_of_a_later_format_is_kept_and_not_made(client, tmp_path, monkeypatch):
    run_id, path = client.create_run("0").info.run_id, tmp_path / "outbox/1/00000000.zip"
    path.parent.mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr(outbox, "FORMAT_VERSION", 99)
        outbox._save(path, Write(run_id, metrics={"a": 1}))
    with pytest.raises(InputError, match=r"00000000\.zip is from a later release"):
        outbox.deliver_leftovers(client, tmp_path / "outbox", pytest.fail)
    assert (path.exists(), client.get_run(run_id).data.metrics) == (True, {})


def test_a_write_that_is_cut_short_is_set_aside_by_name_and_the_rest_are_sent(client, tmp_path):
    run_id, folder, warnings = client.create_run("0").info.run_id, tmp_path / "outbox/1", []
    folder.mkdir(parents=True)
    for number, key in enumerate("abc"):
        outbox._save(folder / f"{number:08}.zip", Write(run_id, metrics={key: 1}))
    os.truncate(folder / "00000001.zip", 40)
    for _ in range(2):
        outbox.deliver_leftovers(client, folder.parent, warnings.append)
    (kept,) = folder.parent.glob("set-aside/*")
    assert (len(warnings), str(kept) in warnings[0]) == (1, True)
    assert client.get_run(run_id).data.metrics == {"a": 1, "c": 1}
