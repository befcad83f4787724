"""What is said of a class that is rare, and what `training.metric` does for it."""

import json
from pathlib import Path

import pytest

import fedml_ops
from fedml_ops.site.data import units
from tests.support import note_rows, write_rows


@pytest.fixture
def rare(pipeline, tmp_path, monkeypatch):
    """One record in forty is critical, and only one of its words says so."""

    def rows(count, seed):
        for number, (patient, note, label) in enumerate(note_rows(count, seed)):
            if label != "critical":
                is_rare = number % 40 == 0
                yield (
                    patient,
                    f"{note} collapsed" if is_rare else note,
                    "critical" if is_rare else label,
                )

    # A new ledger's key would draw another validation split each time.
    monkeypatch.setattr(
        "fedml_ops.site.data.dataset.split",
        lambda records, *, share, key: units.split(records, share=share, key=units.PUBLIC_KEY),
    )
    pipeline["data"]["files"] = write_rows(tmp_path / "rare.csv", rows(3000, 0))
    pipeline["data"]["public_test"] = write_rows(tmp_path / "test.csv", rows(2000, 1))
    pipeline["model"]["rank"], pipeline["training"] = 0, {"rounds": 5}
    pipeline["privacy"] = {"epsilon": 4, "repeatable_noise": True}
    return pipeline


@pytest.mark.exhaustive
def test_a_class_that_is_missed_is_warned_of_and_macro_f1_finds_it(rare, client):
    usual, favoured = (
        fedml_ops.run(rare, overrides={"training.metric": m}) for m in (None, "macro_f1")
    )
    facts = {block[0]: str(block[1]) for block in usual.report() if isinstance(block, tuple)}
    assert "hardly ever finds critical." in facts["Warning"]
    assert "for the commonest label" in facts["Test accuracy"]
    assert facts["Lowest recall"].startswith("critical 0.")
    assert (
        favoured.test_scores.by_class["recall"][2].value
        > usual.test_scores.by_class["recall"][2].value + 0.2
    )
    assert favoured.epsilon <= 4

    record = json.loads(
        Path(client.download_artifacts(favoured.run_id, "privacy.json")).read_text()
    )
    report = record["sites"]["site-1"]["report"]
    assert record["rounds"][0]["kind"] == "histogram"
    assert [len(counts["values"]) for counts in report["counts"].values()] == [2, 2, 2, 2, 11]
    logged = client.get_run(usual.run_id).data.metrics
    assert (
        logged["recall_low/critical"]
        <= logged["test_recall/critical"]
        <= logged["recall_high/critical"]
    )
    header, *rows = (
        Path(client.download_artifacts(usual.run_id, "confusion.csv")).read_text().split("\n")
    )
    assert header == "label,predicted normal,predicted warning,predicted critical"
    missed = [int(cell) for cell in rows[2].split(",")[1:]]
    assert missed[2] / sum(missed) == pytest.approx(usual.test_scores.by_class["recall"][2].value)


def test_label_counts_cannot_be_turned_off_where_they_are_needed(rare):
    with pytest.raises(fedml_ops.InputError, match="histogram_share is 0"):
        fedml_ops.dry_run(
            rare, overrides={"training.metric": "macro_f1", "privacy.histogram_share": 0}
        )


def test_compare_says_when_scores_do_not_compare_or_hardly_differ(pipeline, client, tmp_path):
    pipeline["model"]["rank"], pipeline["training"] = 0, {"rounds": 1}
    pipeline["privacy"]["repeatable_noise"] = True
    changes = {"first": {}, "same": {"training.decay": 0.001}, "other": {"data.validation": 0.3}}
    for name, overrides in changes.items():
        fedml_ops.run(pipeline, overrides=overrides, run_name=name)
    apart, level, *_ = fedml_ops.compare(list(changes)).notes
    assert apart.startswith("other: scored on other records than first")
    assert level.startswith("same")
    assert "accuracy differs from that of first by less than their noise" in level


@pytest.mark.exhaustive
def test_a_study_is_registered_by_its_own_objective_and_from_its_front(pipeline, client):
    pipeline["model"]["rank"], pipeline["training"] = 0, {"rounds": 2}
    search = {"pipeline": pipeline, "trials": 2, "budget": {"epsilon": 20}, "stop_early": False}
    search["space"] = {"privacy.epsilon": [0.1, 6]}
    policy = {"epsilon": 8, "delta": 1e-5}

    def chosen(study, **options):
        return fedml_ops.register("m", policy=policy, study=study, dry_run=True, **options)

    fedml_ops.run_search(search | {"name": "cheap", "objectives": ["epsilon"]})
    assert chosen("cheap").certificate.epsilon == pytest.approx(0.1)
    assert chosen("cheap", metric="accuracy").certificate.epsilon == pytest.approx(6)
    fair = fedml_ops.run_search(
        search | {"name": "fair", "objectives": ["worst_recall", "epsilon"]}
    )
    registration = chosen("fair")
    assert registration.metric == "worst_recall"
    assert registration.certificate.run_id in {trial.run_id for trial in fair.front}


@pytest.mark.exhaustive
def test_a_score_that_noise_has_drowned_decides_nothing_unannounced(pipeline, client):
    pipeline["model"]["rank"], pipeline["training"] = 0, {"rounds": 2}
    search = {"name": "blind", "pipeline": pipeline, "trials": 2, "budget": {"epsilon": 20}}
    search |= {"space": {"privacy.epsilon": [0.001, 0.002]}, "objectives": ["worst_recall"]}
    found = fedml_ops.run_search(search)
    assert "no trial is recommended" in found.warning
    assert found.to_frame()["worst_recall"].isna().all()
    assert found.to_frame()["worst_recall_high"].gt(0.6).all()

    policy = {"epsilon": 8, "delta": 1e-5}
    registration = fedml_ops.register("m", policy=policy, study="blind", dry_run=True)
    assert any("worst recall is unknown" in note for note in registration.notes)
    comparison = fedml_ops.compare(study="blind")
    assert "worst_recall" not in comparison.rows[1].deltas
    assert comparison.to_frame()["worst_recall"].isna().all()
