"""A store over the years: moved, interrupted, cleaned up and grown."""

import errno
import os
import shutil
import signal
import sqlite3
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa
from mlflow import MlflowClient

import fedml_ops
from fedml_ops.common import durable, process
from fedml_ops.common.errors import cause_of
from fedml_ops.config.settings import Settings
from fedml_ops.tracking.store import Store, empty_store
from tests.bench import copy_homes, use_homes
from tests.support import Follower, collect_garbage, interrupt


def interrupted(pipeline):
    follower = Follower()
    with interrupt(Follower, "on_round"):
        fedml_ops.run(pipeline, listener=follower)
    return follower.run_id


@pytest.mark.exhaustive(routine=["copied"])
@pytest.mark.parametrize("move", [shutil.move, shutil.copytree], ids=["moved", "copied"])
def test_a_moved_or_copied_folder_keeps_to_itself(move, pipeline, tmp_path, monkeypatch, quick):
    old, new = tmp_path / "old", tmp_path / "josé 100%"
    old.mkdir()
    monkeypatch.setenv("FEDML_OPS_HOME", str(old / "mlruns"))
    pipeline["data"]["files"] = shutil.copy(pipeline["data"]["files"][0], old)
    pipeline["model"]["name"] = str(shutil.copytree(pipeline["model"]["name"], old / "base"))
    policy = {"epsilon": 8, "delta": 1e-5}
    fedml_ops.register("triage", policy=policy, run_id=fedml_ops.run(pipeline).run_id)
    stopped = interrupted(pipeline)
    move(old, new)
    before = sorted(old.rglob("*"))
    monkeypatch.setenv("FEDML_OPS_HOME", str(new / "mlruns"))
    assert len(fedml_ops.predict("triage", new / "notes.csv").rows) == 240
    fedml_ops.resume(stopped)
    assert fedml_ops.register("triage", policy=policy, run_id=stopped).version == 2
    assert sorted(old.rglob("*")) == before
    assert stopped[:8] in next(new.rglob("budget.html")).read_text()
    source = Store(Settings.load()).client.get_model_version("triage", "1").source
    assert source.startswith(new.as_uri())


@pytest.fixture
def open_folder():
    """One that every user can reach, which pytest's own is not."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@contextmanager
def read_only(folder):
    """Root may write anywhere, so it becomes another user meanwhile."""
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    for path in modes:
        path.chmod(0o555 if path.is_dir() else 0o444)
    if is_root := os.geteuid() == 0:
        os.setresuid(65534, 65534, 0)
    try:
        yield
    finally:
        if is_root:
            os.setresuid(0, 0, 0)
        for path, mode in modes.items():
            path.chmod(mode)


def test_a_read_only_store_can_be_verified(registered, tmp_path, open_folder, monkeypatch):
    use_homes(monkeypatch, open_folder)
    copy_homes(tmp_path, open_folder)
    run_id = fedml_ops.verify("triage").certificate.run_id
    assert run_id == registered.run_id
    monkeypatch.chdir(open_folder)
    with read_only(open_folder):
        assert fedml_ops.verify("triage").certificate.run_id == run_id
        with pytest.raises(fedml_ops.FedmlOpsError, match=r"Give this user .*access"):
            Store(Settings.load()).experiment_id("another")
    monkeypatch.setenv("FEDML_OPS_HOME", str(shutil.move("mlruns", open_folder / "moved")))
    with read_only(open_folder), pytest.raises(fedml_ops.FedmlOpsError, match="write access"):
        fedml_ops.verify("triage")


@pytest.mark.parametrize(
    ("number", "advice"),
    [(errno.EACCES, "access"), (errno.EROFS, "access"), (errno.ENOSPC, "space")],
)
def test_the_advice_on_a_failed_write_fits_its_cause(number, advice, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(number, "failed")

    monkeypatch.setattr(durable, "write_durably", fail)
    with pytest.raises(fedml_ops.FedmlOpsError) as saving:
        durable.save(tmp_path / "state", durable.State(), {})
    store = Store(Settings.load())
    with pytest.raises(fedml_ops.FedmlOpsError) as tracking, store.explaining_faults():
        fail()
    for error in (saving, tracking):
        words = str(error.value).rpartition("failed")[2]
        assert [word for word in ("access", "space") if word in words] == [advice]


def test_a_checkpoint_that_may_not_be_read_is_not_called_damaged(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "read_bytes", refuse)
    with pytest.raises(fedml_ops.FedmlOpsError, match=r"denied\. Give this user access to it\.$"):
        durable.load(tmp_path / "state", durable.State)


def test_artifacts_that_were_never_beside_the_database_stay_where_they_are(client, tmp_path):
    elsewhere = (tmp_path / "other user" / "artifacts").as_uri()
    run_id = client.create_run(client.create_experiment("theirs", elsewhere)).info.run_id
    client.log_text(run_id, "x", "x.txt")
    assert Store(Settings.load()).client.get_run(run_id).info.artifact_uri.startswith(elsewhere)


def test_a_store_whose_creation_was_interrupted_starts_normally(tmp_path, monkeypatch):
    def cut_short(connection, cursor, statement, *_):
        if "CREATE TABLE latest_metrics" in statement:
            raise KeyboardInterrupt

    database = tmp_path / "mlruns/mlflow.db"
    sa.event.listen(sa.Engine, "after_cursor_execute", cut_short)
    try:
        with monkeypatch.context() as patch:
            patch.setattr("fedml_ops.tracking.store.empty_store", empty_store.__wrapped__)
            with pytest.raises(KeyboardInterrupt):
                Store(Settings.load())
        assert not database.exists()
        with pytest.raises(KeyboardInterrupt):  # As release 0.1.0 left it.
            MlflowClient(f"sqlite:///{tmp_path}/half.db")
    finally:
        sa.event.remove(sa.Engine, "after_cursor_execute", cut_short)
    shutil.copy(tmp_path / "half.db", database)
    assert Store(Settings.load()).experiment_id("notes") == "1"


def test_a_damaged_store_is_never_replaced(client, tmp_path):
    database = tmp_path / "mlruns/mlflow.db"
    os.truncate(database, 5000)
    with pytest.raises(fedml_ops.FedmlOpsError, match="malformed"):
        Store(Settings.load())
    assert database.stat().st_size == 5000


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:1/ledger",
        "postgresql://me:hunter2%40x@127.0.0.1:1/ledger",
        "postgresql://me@127.0.0.1:1/ledger?password=hunter2",
    ],
)
def test_no_error_shows_a_password(url, monkeypatch):
    assert "hunter2" not in cause_of(OSError(f"cannot reach {url} now"))
    monkeypatch.setenv("FEDML_OPS_LEDGER_URL", url)
    monkeypatch.setenv("FEDML_OPS_STUDY_URL", url)
    findings = [checkup.finding for checkup in fedml_ops.doctor() if not checkup.ok]
    assert len(findings) == 2
    assert "hunter2" not in "".join(findings)


def test_a_model_and_what_it_cost_outlive_the_run(bench, tmp_path, quick, registered):
    run_id = registered.run_id
    collect_garbage(bench.client, run_id)
    assert fedml_ops.verify("triage").certificate.run_id == run_id
    assert (bench.model(1) / "MLmodel").exists()
    bench.run()
    assert run_id[:8] in next(tmp_path.rglob("budget.html")).read_text()


def test_an_experiment_is_found_among_more_than_a_page_of_them(tmp_path, trained):
    run_id, now = trained.run_id, int(1000 * time.time())
    with sqlite3.connect(tmp_path / "mlruns/mlflow.db") as db:
        columns = "name, artifact_location, lifecycle_stage, creation_time, workspace"
        rows = [(f"later {n}", now + n) for n in range(1100)]
        insert = f"INSERT INTO experiments ({columns}) VALUES (?, 's3://b', 'active', ?, 'default')"
        db.executemany(insert, rows)
    for found in (fedml_ops.compare(experiment="notes"), fedml_ops.compare([run_id[:8]])):
        assert found.rows[0].run_ids == (run_id,)


def test_any_command_marks_a_dead_run_and_deleting_it_frees_its_checkpoint(
    bench, monkeypatch, quick
):
    run_id, policy = interrupted(bench.pipeline), {"epsilon": 8, "delta": 1e-5}
    monkeypatch.setattr(process.Lease, "has_ended", lambda *_: True)
    for meet in (
        lambda: fedml_ops.compare([run_id]),
        lambda: fedml_ops.register("triage", policy=policy, experiment="notes"),
    ):
        bench.client.update_run(run_id, "RUNNING")
        with pytest.raises(fedml_ops.FedmlOpsError, match="KILLED"):
            meet()
        assert bench.client.get_run(run_id).info.status == "KILLED"
    assert f"Unfinished: {run_id[:8]}" in fedml_ops.doctor()[0].finding
    collect_garbage(bench.client, run_id)
    assert "Unfinished" not in fedml_ops.doctor()[0].finding
    assert not list(Path(Settings.load().home, "checkpoints").iterdir())


def test_a_checkpoint_that_is_cut_short_gets_one_piece_of_advice(pipeline, client, tmp_path, quick):
    run_id, follower = interrupted(pipeline), Follower()
    os.truncate(tmp_path / "mlruns/checkpoints" / run_id / "progress.safetensors", 100)
    with pytest.raises(fedml_ops.FedmlOpsError, match=r"progress\.safetensors.*Start a new run"):
        fedml_ops.resume(run_id, listener=follower)
    assert (follower.warnings, client.get_run(run_id).info.status) == ([], "FAILED")


def test_an_interrupt_waits_for_the_write_that_it_meets(client, monkeypatch):
    from fedml_ops.tracking.tracked_run import TrackedRun

    run, log_batch = TrackedRun.start(Store(Settings.load()), "notes"), type(client).log_batch

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        log_batch(*arguments)

    monkeypatch.setattr(type(client), "log_batch", interrupted)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run.log_metrics({"epsilon": 1})
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    assert client.get_run(run.id).data.metrics == {"epsilon": 1}


def test_a_row_that_another_process_adds_first_is_no_fault(quick, client, tmp_path):
    client.create_experiment("notes", (tmp_path / "mlruns" / "artifacts").as_uri())
    tables = {"datasets", "experiment_tags", "registered_models"}

    def overtake(connection, cursor, statement, parameters, context, many):
        table = statement.partition("INSERT INTO ")[2].partition(" ")[0]
        if table in tables and not cursor.connection.in_transaction:
            tables.remove(table)
            with closing(sqlite3.connect(tmp_path / "mlruns" / "mlflow.db")) as rival, rival:
                rival.executemany(statement, parameters if many else [parameters])

    sa.event.listen(sa.Engine, "before_cursor_execute", overtake)
    try:
        run_id = fedml_ops.run(quick).run_id
        fedml_ops.register("triage", policy={"epsilon": 8, "delta": 1e-5}, run_id=run_id)
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", overtake)
    assert not tables
    assert client.get_run(run_id).inputs.dataset_inputs
    assert fedml_ops.verify("triage").certificate.run_id == run_id
