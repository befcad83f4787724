"""A full disk, a read-only store, Ctrl-C and commands at once leave ledger and store whole."""

import hashlib
import os
import sqlite3
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

import pytest
import sqlalchemy as sa

import fedml_ops
from fedml_ops.config.settings import Settings
from fedml_ops.privacy.noise import Mechanism
from fedml_ops.tracking.store import Store
from tests.forks import forking, forks
from tests.support import run_together


@pytest.fixture
def released(monkeypatch):
    """The mechanisms that have computed anything from records."""
    used, step = set(), Mechanism.step
    monkeypatch.setattr(Mechanism, "step", lambda self, *a: used.add(self) or step(self, *a))
    return used


def databases():
    return Settings.load().ledger_location, Path(os.environ["FEDML_OPS_HOME"], "mlflow.db")


def assert_whole(released):
    for path in databases():
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    with closing(sqlite3.connect(databases()[0])) as db:
        assert db.execute("SELECT count(*) FROM ledger_charges").fetchone()[0] >= len(released)


@contextmanager
def at_write(number, fault):
    """Calls `fault` just before that write to either database. Yields whether it came to it."""
    writes, happened = count(), []

    def before(connection, cursor, statement, *_):
        if statement.startswith(("INSERT", "UPDATE")) and next(writes) == number:
            happened.append(True)
            fault()

    sa.event.listen(sa.Engine, "before_cursor_execute", before)
    try:
        yield happened
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", before)


@pytest.mark.exhaustive
def test_ctrl_c_at_any_point(quick, client, released):
    def interrupt():
        raise KeyboardInterrupt

    fedml_ops.dry_run(quick)
    for number in count(0, 5):
        with at_write(number, interrupt) as happened:
            try:
                result = fedml_ops.run(quick)
                break
            except KeyboardInterrupt:
                pass
        assert_whole(released)
    assert number > 30
    assert not happened
    assert client.get_run(result.run_id).info.status == "FINISHED"


@pytest.mark.exhaustive
def test_a_disk_that_fills_at_any_point(quick, client, released):
    """Past the limit on file size, the system refuses writes as it does on a full disk."""
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    fedml_ops.run(quick)
    for number in range(0, 40, 6):
        try:
            with (
                at_write(number, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1, usual[1]))),
                pytest.raises(fedml_ops.FedmlOpsError, match="free space"),
            ):
                fedml_ops.run(quick)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert_whole(released)
    assert client.get_run(fedml_ops.run(quick).run_id).info.status == "FINISHED"


@pytest.mark.parametrize("which", [0, 1], ids=["ledger", "mlflow"])
def test_a_read_only_database_stops_the_run_before_it_spends(
    quick, client, released, which, caplog
):
    fedml_ops.run(quick)
    released.clear()
    before = [hashlib.sha256(path.read_bytes()).digest() for path in databases()]

    def read_only(connection, *_):  # File modes would not stop root.
        db = connection.connection.dbapi_connection
        db.execute(f"PRAGMA query_only = {connection.engine.url.database == locked}")

    locked = str(databases()[which])
    sa.event.listen(sa.Engine, "begin", read_only)
    try:
        with pytest.raises(fedml_ops.FedmlOpsError, match="readonly database"):
            fedml_ops.run(quick)
    finally:
        sa.event.remove(sa.Engine, "begin", read_only)
    assert not released
    assert "Traceback" not in caplog.text
    assert [hashlib.sha256(path.read_bytes()).digest() for path in databases()] == before


@pytest.mark.exhaustive
@forking
def test_four_commands_start_together_on_a_new_store_and_ledger(quick):
    context = forks()
    arguments = quick, dict(os.environ), context.Barrier(4)
    workers = [context.Process(target=run_together, args=arguments) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(600)
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert_whole(range(4 * 2 * 5))
    store = Store(Settings.load())
    runs = store.client.search_runs([store.experiment_id("notes")])
    assert [run.info.status for run in runs] == ["FINISHED"] * 4
    (account,) = fedml_ops.budget()
    assert {run.run_id for run in account.runs} == {run.info.run_id for run in runs}
