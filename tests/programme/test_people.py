"""Whatever the records are, no person pays more than the ε that is printed."""

import json
import shutil
from pathlib import Path

import pytest
from dp_accounting.pld import privacy_loss_distribution as pld

import fedml_ops
from fedml_ops import InputError, RefusedError
from fedml_ops.site.ledger.journal import LedgerJournal
from tests.programme.conftest import POLICY
from tests.site.oracle import GRID, Oracle
from tests.support import SIGNS, Follower, about_the_data, free_port, interrupt, write_rows

ANY = {"epsilon": 100, "delta": 1e-5}


@pytest.fixture
def oracle(monkeypatch):
    return Oracle(monkeypatch)


def rewritten(file, old, new):
    path = Path(file).with_suffix(f".{len(list(Path(file).parent.iterdir()))}.csv")
    path.write_text(Path(file).read_text().replace(old, new))
    return [str(path)]


def short_notes(path, texts):
    rows = [(text, list(SIGNS)[at % 3]) for at, text in enumerate(texts)]
    return [str(write_rows(path, rows, ("text", "label")))]


def test_known_notes_under_new_ids_are_refused_unless_declared(consortium, oracle):
    notes, keys = consortium.extract(range(100)), {"spent_units": "leave_out"}
    fedml_ops.set_budget(first := consortium.pipeline({"ward": [notes]}, **keys), epsilon=4)
    fedml_ops.run(first)
    with pytest.raises(RefusedError, match=r"under other ids.*data\.new_ids: true"):
        fedml_ops.run(consortium.pipeline({"ward": rewritten(notes, "MRN-", "Q2-")}, **keys))
    for quarter in (2, 3, 4):
        renamed = rewritten(notes, "MRN-", f"Q{quarter}-")
        run = fedml_ops.run(consortium.pipeline({"ward": renamed}, new_ids=True, **keys))
    back = fedml_ops.run(first)
    assert oracle.patients(run.run_id) == oracle.patients(back.run_id) == set()
    assert 2.9 < oracle.epsilon(set(range(100)), 1e-5) <= run.total.epsilon <= 4


def test_records_that_extracts_share_pay_one_budget(consortium, oracle, tmp_path):
    for study in range(1, 4):
        people = [*range(24), *range(100 * study, 100 * study + 76)]
        file = short_notes(tmp_path / f"study-{study}.csv", [f"calm {p}" for p in people])
        pipeline = consortium.pipeline({"ward": file}, epsilon=4, group="none", id=f"s{study}")
        fedml_ops.set_budget(pipeline, epsilon=4)
        run = fedml_ops.run(pipeline)
        assert run.total.certified
        assert oracle.patients(run.run_id) == set(people[24 * (study > 1) :])
    assert oracle.epsilon(set(range(500)), 1e-5) <= 4 + 3 * GRID


def test_a_stock_phrase_stands_for_one_record(consortium, oracle, tmp_path):
    keys = {"epsilon": 3, "group": "none", "spent_units": "leave_out"}
    files = [
        short_notes(tmp_path / "q1.csv", ["calm 0", *(f"pale {p}" for p in range(1, 50))]),
        short_notes(tmp_path / "q2.csv", ["calm 0"] * 300 + [f"pale {p}" for p in range(50, 99)]),
    ]
    first, second = (consortium.pipeline({"ward": file}, **keys) for file in files)
    fedml_ops.set_budget(first, epsilon=4)
    fedml_ops.run(first)
    assert "leaves out 1 of 349 units" in " ".join(fedml_ops.dry_run(second).warnings)


def test_a_respelled_id_gets_no_fresh_budget(consortium, tmp_path):
    def pipeline(id, note):
        rows = [(id.format(p), f"{note} {p}", "normal") for p in range(100, 140)]
        file = write_rows(tmp_path / f"{note}.csv", rows, ("id", "text", "label"))
        return consortium.pipeline({"ward": [str(file)]}, epsilon=3, spent_units="leave_out")

    fedml_ops.set_budget(first := pipeline("00{}A", "calm"), epsilon=4)
    fedml_ops.run(first)
    for spelling in ("{}A", '="{}A"', "[00{}A]", "\u200b{}\u200bA", "{} a"):
        assert "leaves out 40 of 40" in fedml_ops.dry_run(pipeline(spelling, "pale")).warnings[0]
        assert fedml_ops.usage(unit=spelling.format(100)).spent.epsilon > 2.99


def test_a_column_of_people_needs_a_choice_and_withdraw_promises_no_more(consortium, call):
    file = rewritten(consortium.extract(range(60)), "id,text", "Patient ID,text")
    pipeline = consortium.pipeline({"ward": file}, group=None)
    with pytest.raises(InputError, match=r"Add `group: Patient ID`.*`group: none`"):
        fedml_ops.run(pipeline)
    fedml_ops.run(pipeline, overrides={"data.group": "none"})
    assert "A patient's rows stay in them" in " ".join(call("withdraw", "MRN-00007")[1].split())


def test_withdraw_takes_numbers_and_undoes_only_what_it_did():
    assert fedml_ops.withdraw(1003).units == ("1003",)
    assert fedml_ops.withdraw([1003.0, 1004], undo=True).unknown == ("1004",)
    with pytest.raises(InputError, match="rounded"):
        fedml_ops.withdraw(12345678901234567.0)


def test_own_noise_holds_for_a_person_at_the_declared_number_of_sites(consortium, oracle):
    sites = {"north": range(60), "south": range(50, 120)}
    with pytest.raises(InputError, match=r"privacy\.sites_per_person: 2"):
        fedml_ops.run(pipeline := consortium.pipeline(sites))
    pipeline["privacy"]["sites_per_person"] = 2
    fedml_ops.set_budget(pipeline, epsilon=4)
    run = fedml_ops.run(pipeline)
    assert 1.95 < oracle.epsilon(set(range(50, 60)), 1e-5) <= run.epsilon + 3 * GRID
    assert oracle.epsilon(set(range(50)), 1e-5) < 1.5
    certificate = consortium.register(run, POLICY | {"sites_per_person": 2}).certificate
    assert certificate.sites_per_person == fedml_ops.verify("triage").certificate.sites_per_person
    with pytest.raises(RefusedError, match="sites_per_person"):
        consortium.register(run, POLICY | {"sites_per_person": 3})


def test_shared_noise_holds_for_a_person_at_every_site(consortium):
    pipeline = consortium.pipeline({name: range(40, 80 + n) for n, name in enumerate("abcd")})
    pipeline["training"] = {"rounds": 2, "batch_size": "full"}
    pipeline["privacy"] |= {"honest_sites": 4, "sites_per_person": 4}
    plan = fedml_ops.dry_run(pipeline)
    steps = [r for r in plan.sites["a"].plan.releases if r.side == "train"]
    # In each sum, four gradients of theirs meet four shares of noise.
    mu = sum(r.steps * (4 / (2 * r.sigma)) ** 2 for r in steps) ** 0.5
    true = pld.from_gaussian_mechanism(1 / mu).get_epsilon_for_delta(1e-5)
    assert true == pytest.approx(plan.epsilon, abs=0.005) == pytest.approx(2, abs=0.01)


def test_a_model_for_patients_needs_ancestors_for_patients(consortium):
    parent = fedml_ops.run(consortium.pipeline({"ward": range(60)}, group="none"))
    child = fedml_ops.run(consortium.pipeline({"ward": range(100, 160)}, parent.run_id))
    with pytest.raises(RefusedError, match="allow_record_ancestors"):
        consortium.register(child)
    consortium.register(child, ANY | {"allow_record_ancestors": True})
    with pytest.raises(InputError, match="delta"):
        fedml_ops.dry_run(consortium.pipeline({"a": range(9)}), overrides={"privacy.delta": 1e-13})


def test_a_report_does_not_show_that_a_patient_is_in_another_study(consortium, client):
    fedml_ops.run(consortium.pipeline({"ward": range(60)}, id="registry"))
    run = fedml_ops.run(consortium.pipeline({"ward": range(59, 120)}, id="trial"))
    record = Path(client.download_artifacts(run.run_id, "privacy.json")).read_text()
    assert "registry" not in record
    assert json.loads(record)["sites"]["ward"]["report"]["accounts"] == ["trial"]
    assert run.total.epsilon == run.epsilon


def test_a_site_that_has_lost_its_home_is_refused_until_repaired_or_new(
    consortium, oracle, tmp_path, call
):
    first = consortium.pipeline({"ward": range(60)}, spent_units="leave_out")
    fedml_ops.set_budget(first, epsilon=4)
    consortium.register(fedml_ops.run(first), POLICY)
    shutil.rmtree(tmp_path / "site-home")
    second = consortium.pipeline({"ward": range(30, 90)}, "triage", spent_units="leave_out")
    for command in (
        lambda p: fedml_ops.set_budget(p, epsilon=4),
        fedml_ops.run,
        lambda _: fedml_ops.budget(),
    ):
        with pytest.raises(RefusedError, match=r"ledger repair --site ward.*ledger new-site"):
            command(second)
    assert "Withdrawals that no backup" in call("ledger", "repair", "--site", "ward")[1]
    run = fedml_ops.run(second)
    assert 2.9 < oracle.epsilon(set(range(90)), 1e-5) <= run.total.epsilon + 3 * GRID
    assert run.total.epsilon >= run.epsilon

    shutil.rmtree(tmp_path / "site-home")
    assert call("ledger", "new-site", "ward")[0] == 0
    assert fedml_ops.run(consortium.pipeline({"ward": range(500, 560)})).total.epsilon <= 2


def test_a_restored_run_counts_only_against_the_budget_that_paid(consortium, oracle, tmp_path):
    ward = consortium.pipeline({"ward": range(60)}, epsilon=3, spent_units="leave_out")
    study = consortium.pipeline({"ward": range(100, 160)}, epsilon=1, id="study")
    for pipeline, limit in ((ward, 4), (study, 2)):
        fedml_ops.set_budget(pipeline, epsilon=limit)
        fedml_ops.run(pipeline)
    shutil.rmtree(tmp_path / "site-home")
    fedml_ops.repair_ledger()
    assert not about_the_data(
        fedml_ops.dry_run(ward, overrides=(small := {"privacy.epsilon": 0.5}))
    )
    assert oracle.patients(fedml_ops.run(ward, overrides=small).run_id) == set(range(60))


def test_the_ledger_is_repaired_and_read_while_mlflow_is_down(consortium, monkeypatch, tmp_path):
    fedml_ops.run(consortium.pipeline({"ward": range(60)}), run_name="Q1")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    (tmp_path / "site-home/ledger.db").unlink()
    assert "repair again once it is back" in fedml_ops.repair_ledger().notes[0]
    used = fedml_ops.usage(unit="MRN-7")
    assert ([run.name for run in used.runs], used.versions) == (["programme: Q1"], None)


def test_a_withdrawal_is_in_the_journal_before_it_is_committed(consortium):
    fedml_ops.run(consortium.pipeline({"ward": range(60)}))
    with interrupt(LedgerJournal, "append"):
        fedml_ops.withdraw("MRN-7")
    with pytest.raises(RefusedError, match="ledger repair"):
        fedml_ops.budget()
    fedml_ops.repair_ledger()
    assert fedml_ops.usage(unit="MRN-7").withdrawn


def test_a_model_of_someone_who_has_withdrawn_needs_a_flag(consortium, oracle, call):
    runs = [fedml_ops.run(consortium.pipeline({"ward": range(n, n + 60)})) for n in (0, 100)]
    for run in runs:
        consortium.register(run, promote=True)
    assert fedml_ops.verify("models:/triage/1").notes == ()
    fedml_ops.withdraw(f"MRN-{min(oracle.trained([runs[0].run_id]))}")
    assert "has since withdrawn" in fedml_ops.verify("models:/triage/1").notes[0]
    assert fedml_ops.verify("models:/triage/2").notes == ()
    with pytest.raises(RefusedError, match="--allow-withdrawn"):
        consortium.register(runs[0], promote=True)
    assert call("register", "--name", "triage", "--rollback")[0] == 3
    assert call("register", "--name", "triage", "--rollback", "--allow-withdrawn")[0] == 0
    assert fedml_ops.verify("triage").certificate.version == 1


def test_an_interrupted_run_resumes_without_a_patient_who_has_withdrawn(consortium, oracle):
    pipeline = consortium.pipeline({"ward": range(60)})
    with interrupt(Follower, "on_round"):
        fedml_ops.run(pipeline, overrides={"training.rounds": 2}, listener=(follower := Follower()))
    fedml_ops.withdraw("MRN-7")
    before = len(oracle.steps)
    assert len(fedml_ops.resume(follower.run_id).rounds) == 2
    assert set().union(*(step[2] for step in oracle.steps[before:])) == set(range(60)) - {7}
