"""A ledger that may have lost a charge admits nothing, until it is repaired."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

import fedml_ops
from fedml_ops import InputError, RefusedError
from fedml_ops.cli import app
from fedml_ops.coordinator.coordinator import Coordinator
from tests.support import Follower, interrupt, write_notes, write_yaml

LOST = r"may have lost charges.*fedml-ops ledger repair"


@pytest.fixture
def pipeline(pipeline):
    pipeline["model"]["rank"] = 0
    pipeline["data"]["group"] = "patient"
    return pipeline | {"training": {"rounds": 1, "local_steps": 2}, "privacy": {"epsilon": 2}}


@pytest.fixture
def home(bench, tmp_path):
    """The site's home, with a budget set."""
    fedml_ops.set_budget(write_yaml(tmp_path / "notes.yaml", bench.pipeline), epsilon=5)
    return tmp_path / "site-home"


def spent():
    (account,) = fedml_ops.budget()
    return account.spent


def assert_admits_nothing(bench):
    for command in (fedml_ops.budget, bench.run, lambda: bench.register(dry_run=True)):
        with pytest.raises(RefusedError, match=LOST):
            command()


def restore(source, home):
    shutil.rmtree(home)
    shutil.copytree(source, home)


def kill(bench, round, during=lambda round: None):
    """The id of a run that died once it had trained `round`, with no chance to report."""

    def is_time(coordinator, trained, classifier):
        during(trained)
        return trained == round

    def die(_):
        raise KeyboardInterrupt

    follower = Follower()
    with pytest.MonkeyPatch.context() as patch, interrupt(Coordinator, "_aggregate", is_time):
        patch.setattr("fedml_ops.coordinator.session.FederatedSession.close", die)
        bench.run({"training.rounds": 4}, listener=follower)
    return follower.run_id


def test_a_damaged_ledger_is_refused_and_then_made_whole(bench, home):
    bench.run()
    before, file = spent(), home / "ledger.db"

    def forget_a_charge():
        with closing(sqlite3.connect(file)) as db, db:
            db.execute("DELETE FROM ledger_charges WHERE position = 3")

    damages = [
        lambda cut=cut: os.truncate(file, file.stat().st_size - cut) for cut in (500, 3000, 4096)
    ]
    for damage in (*damages, lambda: os.truncate(file, 0), file.unlink, forget_a_charge):
        damage()
        assert_admits_nothing(bench)
        assert not next(c for c in fedml_ops.doctor() if c.service == "ledger").ok
        assert fedml_ops.repair_ledger().from_journal > 0
        assert spent() == before
    assert bench.register(dry_run=True).certificate.total == before
    again = fedml_ops.repair_ledger()
    assert (again.from_journal, again.from_reports, again.set_aside) == (0, 0, None)


def test_a_run_resumes_on_a_restored_ledger_only_once_that_is_repaired(bench, home, tmp_path):
    def copy(round):
        if round == 1:
            shutil.copy(home / "ledger.db", tmp_path)

    run_id = kill(bench, 3, copy)
    shutil.copy(tmp_path / "ledger.db", home)
    with pytest.raises(RefusedError, match=LOST):
        fedml_ops.resume(run_id)
    fedml_ops.repair_ledger()
    result = fedml_ops.resume(run_id)
    total = bench.register(dry_run=True).certificate.total
    assert (total.epsilon, total.certified) == (result.epsilon, True)


def test_a_whole_home_that_was_restored_is_repaired_from_the_signed_reports(bench, home, tmp_path):
    bench.run()
    shutil.copytree(home, tmp_path / "old home")
    other_patients = {"data.files": [str(write_notes(tmp_path / "new.csv", 240, seed=1))]}
    both = {"data.files": [*bench.pipeline["data"]["files"], *other_patients["data.files"]]}
    bench.client.delete_run(bench.run(both))
    before = spent()

    restore(tmp_path / "old home", home)
    assert_admits_nothing(bench)
    assert fedml_ops.repair_ledger().from_reports > 0
    assert spent() == before
    assert (
        fedml_ops.dry_run(bench.pipeline, overrides=other_patients).total.epsilon > before.epsilon
    )


def test_a_run_that_died_unreported_is_charged_from_its_receipt(bench, home, tmp_path):
    fedml_ops.site_keys("site-1", "site-2")
    shutil.copytree(home, tmp_path / "old home")
    kill(bench, 2)
    restore(tmp_path / "old home", home)
    assert_admits_nothing(bench)
    fedml_ops.repair_ledger()
    assert spent().epsilon == pytest.approx(2, abs=0.01)


def test_a_repair_that_cannot_account_for_a_signed_total_changes_nothing(bench, home, tmp_path):
    fedml_ops.site_keys("site-1", "site-2")
    shutil.copytree(home, tmp_path / "old home")
    elsewhere = shutil.move(bench.record(bench.run()), tmp_path)
    bench.run()
    before = spent()
    restore(tmp_path / "old home", home)
    with pytest.raises(RefusedError, match=r"still missing.*--reports"):
        fedml_ops.repair_ledger()
    assert_admits_nothing(bench)
    fedml_ops.repair_ledger(reports=[elsewhere])
    assert spent() == before


def test_a_backup_restores_a_home_that_has_lost_its_journal_too(bench, home, tmp_path):
    bench.run()
    backup, runner = tmp_path / "backups/monday.db", CliRunner()
    assert runner.invoke(app, ["ledger", "backup", str(backup)]).exit_code == 0
    assert backup.stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="already exists"):
        fedml_ops.back_up_ledger(backup)
    bench.run()
    before = spent()
    shutil.rmtree(home)

    printed = runner.invoke(app, ["ledger", "repair", "--from", str(backup)]).output
    assert "Started from the backup" in printed
    assert "of a budget of 5 (guaranteed)" in printed
    assert spent() == before


def test_a_backup_of_another_ledger_or_a_stray_file_is_refused(home, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("FEDML_OPS_SITE_HOME", str(tmp_path / "other"))
        other = fedml_ops.back_up_ledger(tmp_path / "other.db")
    for file, message in [
        (other, "not a backup of this site's ledger"),
        (tmp_path / "notes.csv", "is no whole ledger"),
        (tmp_path / "absent.db", "is missing"),
    ]:
        with pytest.raises(InputError, match=message):
            fedml_ops.repair_ledger(file)
    with pytest.raises(InputError, match="holds no signed reports"):
        fedml_ops.repair_ledger(reports=[tmp_path / "notes.csv"])
    assert spent().limit == 5


@pytest.mark.exhaustive
def test_a_postgresql_ledger_is_backed_up_and_repaired(bench, postgres_url, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDML_OPS_LEDGER_URL", postgres_url)
    fedml_ops.set_budget(write_yaml(tmp_path / "notes.yaml", bench.pipeline), epsilon=5)
    bench.run()
    backup = fedml_ops.back_up_ledger(tmp_path / "monday.db")
    bench.run()
    before = spent()
    url = sa.make_url(postgres_url).set(drivername="postgresql+psycopg")
    server = sa.create_engine(url, poolclass=sa.NullPool)
    for loss in ("DROP TABLE ledger_charges", "DROP SCHEMA public CASCADE; CREATE SCHEMA public"):
        with server.begin() as db:
            db.exec_driver_sql(loss)
        assert_admits_nothing(bench)
        assert "monday.db" in fedml_ops.repair_ledger(backup).start
        assert spent() == before
    assert fedml_ops.run(bench.pipeline).total.epsilon > before.epsilon


@pytest.mark.parametrize(
    "url",
    ["sqlite:///", "sqlite://", "sqlite:///:memory:", "sqlite:///file:a?mode=memory&uri=true"],
)
def test_a_ledger_that_would_be_forgotten_is_refused(pipeline, monkeypatch, url):
    monkeypatch.setenv("FEDML_OPS_LEDGER_URL", url)
    with pytest.raises(InputError, match="forgotten at exit"):
        fedml_ops.dry_run(pipeline)
