import json
import random
import sqlite3
import stat

import httpx
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import fedml_ops
from fedml_ops.model.head import BIAS_INPUT
from fedml_ops.personal import api
from fedml_ops.personal.linear import LinearProblem
from fedml_ops.tasks import TASKS
from tests.forks import forking
from tests.services import Command
from tests.support import (
    build_tiny_writer,
    coded_notes,
    free_port,
    note_rows,
    write_notes,
    write_rows,
    write_yaml,
)

POLICY = {"epsilon": 8, "delta": 1e-5}
SWAPPED = {"normal": "warning", "warning": "normal", "critical": "critical"}


@pytest.fixture
def hospitals(tmp_path, tiny_model):
    """The ICU is small, and uses two of the labels the other way round."""
    icu = [(patient, note, SWAPPED[label]) for patient, note, label in note_rows(300, 2, 2)]
    sites = {
        "ward": write_notes(tmp_path / "ward.csv", 1000, 1),
        "icu": write_rows(tmp_path / "icu.csv", icu),
    }
    data = {"text": "note", "label": "acuity", "labels": list(SWAPPED), "group": "patient"}
    data["public_test"] = str(write_notes(tmp_path / "test.csv", 90, 9))
    return {
        "data": data | {"sites": {name: str(path) for name, path in sites.items()}},
        "model": {"name": str(tiny_model), "pool_layers": [0]},
        "training": {"rounds": 1, "local_steps": 20},
        "privacy": POLICY,
    }


@pytest.fixture
def tuned_on(monkeypatch):
    """The patients of each tuning."""
    seen, tune = [], api.tuner_for

    def watched(pipeline, engine, records):
        seen.append(set(records.identities))
        return tune(pipeline, engine, records)

    monkeypatch.setattr(api, "tuner_for", watched)
    return seen


def stores(folder):
    """Every row of MLflow's database and of the ledger, and every other file of the shared home."""
    files = (path for path in (folder / "mlruns").rglob("*") if path.is_file())
    found = {path: path.read_bytes() for path in files if ".db" not in path.name}
    for path in (folder / "mlruns/mlflow.db", *folder.rglob("ledger.db")):
        with sqlite3.connect(path) as database:
            found[path] = list(database.iterdump())
    return found


def test_a_site_tunes_its_own_model_for_free_and_sees_the_evidence(hospitals, call, tmp_path):
    run, file = fedml_ops.run(hospitals), write_yaml(tmp_path / "hospitals.yaml", hospitals)
    (tmp_path / "ward.csv").unlink()
    before, folder = stores(tmp_path), tmp_path / "own"
    assert any(path.name == "ledger.db" for path in before)

    status, out, err = call(
        "personalize", run.run_id, file, "--site", "icu", "--output", folder, "--json"
    )
    assert status == 0, err
    assert stores(tmp_path) == before
    found = json.loads(out)
    assert found["federated"]["accuracy"] < 0.6 < 0.85 < found["personal"]["accuracy"]
    assert found["personal"]["accuracy"] >= found["alone"]["accuracy"] - 0.05
    assert found["personal"]["test_accuracy"] < 0.6 < found["federated"]["test_accuracy"]
    assert found["federated"]["test_accuracy"] == pytest.approx(run.test_accuracy)
    assert found["training_units"] + found["held_out_units"] == 150
    assert "no privacy guarantee" in err
    assert "no privacy guarantee" in (folder / "MODEL_CARD.md").read_text()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    answers = fedml_ops.predict(folder, tmp_path / "test.csv")
    assert (answers.certified, "no privacy guarantee" in answers.notes[0]) == (False, True)
    share = np.mean([row[2] == row[3] for row in answers.rows])
    assert share == pytest.approx(found["personal"]["test_accuracy"])


@forking
def test_only_predict_and_serve_take_a_personal_model(hospitals, tmp_path):
    run, folder = fedml_ops.run(hospitals), tmp_path / "own"
    fedml_ops.personalize(run, hospitals, site="icu", output=folder)
    uses = [
        lambda: fedml_ops.register("triage", policy=POLICY, run_id=str(folder)),
        lambda: fedml_ops.dry_run(hospitals | {"model": {"start_from": str(folder)}}),
        lambda: fedml_ops.dry_run(hospitals | {"model": {"name": str(folder)}}),
        lambda: fedml_ops.dry_run(
            hospitals | {"model": {"name": f"{folder}/data/classifier/adapter"}}
        ),
        lambda: fedml_ops.evaluate(hospitals, folder),
        lambda: fedml_ops.verify(folder),
        lambda: fedml_ops.export(folder, tmp_path / "export", form="adapter"),
        lambda: fedml_ops.personalize(folder, hospitals, site="ward", output=tmp_path / "other"),
    ]
    for use in uses:
        with pytest.raises(fedml_ops.RefusedError, match="is a personal model"):
            use()

    server = Command(["serve", folder, "--port", port := free_port()], tmp_path / "log", {})
    try:
        server.wait_for("Serving")
        texts = {"inputs": {"text": ["calm rested walking calm"]}}
        reply = httpx.post(f"http://127.0.0.1:{port}/invocations", json=texts, timeout=60)
        assert reply.json()["predictions"][0]["prediction"] == "warning"
        assert "no privacy guarantee" in " ".join(server.output.split())
    finally:
        server.kill()

    (folder / "data/classifier/adapter/head.safetensors").write_bytes(b"other")
    with pytest.raises(fedml_ops.RefusedError, match=r"head\.safetensors was changed"):
        fedml_ops.predict(folder, tmp_path / "test.csv")


def test_a_site_file_leaves_out_the_withdrawn_and_scores_no_unit_that_was_trained_on(
    hospitals, tiny_model, tmp_path, tuned_on
):
    run = fedml_ops.run(hospitals)
    first = fedml_ops.personalize(run, hospitals, site="icu", output=tmp_path / "first")
    gone = sorted(tuned_on[0])[:5]
    fedml_ops.withdraw(gone)
    data = {"file": "icu.csv", "text": "note", "label": "acuity", "group": "patient"}
    data |= {"labels": list(SWAPPED)[::-1], "validation": 0.6}
    site = {"name": "icu", "coordinator": "127.0.0.1:9092", "budget": {"epsilon": 8}}
    file = write_yaml(tmp_path / "site.yaml", site | {"data": data, "models": str(tiny_model)})

    second = fedml_ops.personalize(run, file, output=tmp_path / "second")
    assert tuned_on[1] == tuned_on[0] - {*gone}
    assert "Left out 5 withdrawn units." in second.notes
    assert second.held_out_units == first.held_out_units
    assert second.federated.accuracy == first.federated.accuracy
    assert list(second.to_frame()["model"]) == ["alone", "federated", "personal"]


def test_mistakes_are_named_and_leave_no_folder(hospitals, tmp_path):
    run, folder = fedml_ops.run(hospitals), tmp_path / "models/own"
    few = str(write_notes(tmp_path / "few.csv", 6, 5))
    for words, options in {
        "name the site.*ward, icu": {"site": None},
        "no site 'ICU'.*icu": {"site": "ICU"},
        "already exists": {"output": tmp_path},
        "which is shared": {"output": tmp_path / "mlruns/own"},
        "needs 10": {"overrides": {"data.sites.icu": few}},
        "does not know the label 'dead'": {"overrides": {"data.labels": [*SWAPPED, "dead"]}},
    }.items():
        with pytest.raises(fedml_ops.InputError, match=words):
            fedml_ops.personalize(run, hospitals, **{"site": "icu", "output": folder} | options)
    assert list(folder.parent.iterdir()) == []


@pytest.mark.exhaustive(routine=["LoRA", "generate"])
@pytest.mark.parametrize("kind", ["several labels", "LoRA", "stock head", "generate"])
def test_every_kind_of_model_is_tuned_and_then_predicts(kind, pipeline, tmp_path):
    pipeline["privacy"]["epsilon"], pipeline["training"] = 0.3, {"rounds": 2}
    data, metric = pipeline["data"], "accuracy"
    if kind == "several labels":
        data |= {"files": [coded_notes(400, random.Random(0))], "label": "codes"}
        pipeline["task"], metric = "multilabel", "micro_f1"
    elif kind == "stock head":
        pipeline["model"] = {"name": pipeline["model"]["name"], "head": "stock"}
        data["files"] = [str(write_notes(tmp_path / "more.csv", 800))]
    elif kind == "generate":
        data["target"], metric = data.pop("label"), "loss"
        del data["labels"]
        data["public_test"] = str(write_notes(tmp_path / "test.csv", 8, 9))
        model = {"name": str(build_tiny_writer(tmp_path / "writer")), "max_length": 64}
        pipeline |= {"task": "generate", "model": model}
    data["validation"] = 0.3
    pipeline["privacy"]["repeatable_noise"] = data["public"] = True
    found = fedml_ops.personalize(
        fedml_ops.run(pipeline), pipeline, site="site-2", output=tmp_path / "own"
    )
    before, after = (getattr(model, metric) for model in (found.federated, found.personal))
    assert after < 0.7 * before if metric == "loss" else after > before + 0.1
    assert (found.personal.test_bleu is None) == (kind != "generate")
    assert (
        fedml_ops.predict(found, pd.DataFrame({"note": ["pale and dizzy"]})).rows[0][1] is not None
    )


def test_from_zero_weights_the_head_is_a_logistic_regression():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(300) % 3
    features = (torch.randn(300, 8, generator=generator) + torch.eye(8)[labels]) / 3
    inputs = torch.nn.functional.pad(features, (0, 1), value=BIAS_INPUT)
    problem = LinearProblem(
        inputs, labels, torch.ones(300), torch.zeros(3, 9), TASKS["classify"].loss
    )
    rows = np.arange(300)
    best = problem.cross_validated([(rows[:200], rows[200:])])
    ours = inputs @ problem.weight(problem.fit(rows, best.penalty, best.fit)).T
    theirs = LogisticRegression(C=1 / best.penalty).fit(features, labels).predict_proba(features)
    assert ours.softmax(1).numpy() == pytest.approx(theirs, abs=0.03)
