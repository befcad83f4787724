import csv
import io
import json
import shutil

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from transformers import AutoModelForSequenceClassification

import fedml_ops
from fedml_ops.model.corpus import Corpus, unlabelled
from fedml_ops.registry import files, forms
from fedml_ops.tasks.learner import Learner
from tests.support import ROOT, SIGNS, build_tiny_model, note_rows, write_notes

LABELS = list(SIGNS)
PROBABILITIES = [f"probability_{label}" for label in LABELS]
AWKWARD = [
    "病人很平静",
    "المريض هادئ",
    "🙂",
    "calm " * 50_000,
    "x" * 300_000,
    "[MASK] pale",
    "a\0b",
]

VARIANTS = {
    "lora": {},
    "low layers": {"model.rank": 0, "model.pool_layers": [0, 1]},
    "pairs": {"data.text": ["patient", "note"], "model.pool_first_token": True},
    "prompt": {"model.prompt": "it was {mask} .", "model.max_length": 12},
    "stock": {"model.head": "stock", "model.pool_layers": None, "training.learning_rate": 0.03},
}


@pytest.mark.parametrize("overrides", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.exhaustive(routine=["pairs"])
def test_every_form_predicts_as_training_did_whatever_the_batch(
    bench, tmp_path, monkeypatch, overrides
):
    calls, predict = [], Learner.predict
    monkeypatch.setattr(Learner, "predict", lambda *a: calls.append(a) or predict(*a))
    test_file = write_notes(tmp_path / "test.csv", 60, seed=1)
    common = {"data.public_test": str(test_file), "data.validation": 0}
    common |= {"training.lora_learning_rate": 0.05}
    result = fedml_ops.run(bench.pipeline, overrides=common | overrides)
    learner, weights = calls[-1]
    trained_labels = predict(learner, weights)
    pairs = "data.text" in overrides
    texts = [(patient, note)[not pairs :] for patient, note, _ in note_rows(60, seed=1)]
    texts += [("seen again", text)[not pairs :] for text in AWKWARD]
    trained = probabilities_in_training(learner.engine, weights, texts)
    frame = pd.DataFrame(texts, columns=["text", "text_pair"][: 1 + pairs])
    bench.register()

    for form in ("adapter", "merged", "int8"):
        certificate = fedml_ops.export("triage", tmp_path / form, form=form)
        model = mlflow.pyfunc.load_model(str(tmp_path / form))
        together = model.predict(frame)
        served = together[PROBABILITIES].to_numpy()
        rows = [0, 1, 2, len(texts) - 1]
        alone = np.vstack([model.predict(frame.iloc[[row]])[PROBABILITIES] for row in rows])
        reversed_ = model.predict(frame[::-1])[PROBABILITIES].to_numpy()[::-1]
        if form == "int8":
            assert np.array_equal(alone, served[rows])
            assert np.array_equal(reversed_, served)
            assert np.abs(served - trained).mean() < 0.06
        else:
            assert np.allclose(alone, served[rows], atol=1e-5)
            assert np.allclose(served, trained, atol=1e-4)
            assert list(together["prediction"][:60]) == [LABELS[i] for i in trained_labels]
            assert certificate.forms[form].accuracy == pytest.approx(result.test_accuracy)
        assert fedml_ops.verify(tmp_path / form).certificate.form == form
        logged = bench.client.get_run(result.run_id).data.metrics
        assert all(
            logged[f"form/{form}/{key}"] > 0 for key in ("size_mb", "latency_ms", "accuracy")
        )


def probabilities_in_training(engine, weights, texts):
    corpus = Corpus.of(unlabelled(texts), engine.backbone.tokenizer, engine.spec)
    engine.network.eval().load(weights)
    with torch.no_grad():
        batch = corpus.padded(np.arange(len(texts)), engine.backbone.device)
        return engine.network(**batch).softmax(1).numpy()


def test_the_pyfunc_takes_the_usual_inputs_and_answers_empty_texts_with_nothing(bench, registered):
    model = mlflow.pyfunc.load_model(str(bench.model(1)))
    texts = ["calm rested", "collapsed bleeding"]
    expected = model.predict(pd.DataFrame({"text": texts, "other": [1, 2]}))

    assert list(expected) == ["prediction", *PROBABILITIES]
    assert list(expected) == model.metadata.get_output_schema().input_names()
    assert len(model.predict(model.input_example)) == 2
    for given in ({"text": texts}, [{"text": text} for text in texts]):
        pd.testing.assert_frame_equal(model.predict(given), expected)
    gaps = model.predict(pd.DataFrame({"text": ["", None, " \n", texts[0]]}))
    assert list(gaps["prediction"]) == [None, None, None, expected["prediction"][0]]
    assert model.predict(pd.DataFrame({"text": []}, dtype=object)).empty
    with pytest.raises(mlflow.MlflowException, match="missing inputs"):
        model.predict(texts)
    assert fedml_ops.verify("triage").certificate.version == 1


@pytest.mark.exhaustive
def test_only_the_adapter_form_needs_its_base_model_and_it_must_be_the_same(
    bench, tiny_model, tmp_path, quick
):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    bench.run({"model.name": str(base), "model.rank": 2})
    bench.register()
    whole = ("bundle", "merged", "int8")
    for form in whole:
        fedml_ops.export("triage", tmp_path / form, form=form)
    notes = write_notes(tmp_path / "new.csv", 5, seed=3)
    expected = np.array([row[-3:] for row in fedml_ops.predict("triage", notes).rows])
    assert files.size_in_bytes(bench.model(1)) < files.size_in_bytes(base)

    shutil.rmtree(base)
    with pytest.raises(fedml_ops.InputError, match="cannot be loaded here"):
        fedml_ops.predict("triage", notes)
    for form in whole:
        found = [row[-3:] for row in fedml_ops.predict(tmp_path / form, notes).rows]
        assert np.allclose(found, expected, atol=0.1 if form == "int8" else 1e-4)
    with pytest.raises(fedml_ops.InputError, match="cannot be loaded here"):
        fedml_ops.export("triage", tmp_path / "late", form="merged")
    with pytest.raises(fedml_ops.InputError, match="already exists"):
        fedml_ops.export("triage", tmp_path / "bundle", form="bundle")
    assert not [*tmp_path.glob("late"), *tmp_path.glob(".export*")]

    build_tiny_model(base, seed=1)
    with pytest.raises(fedml_ops.InputError, match="has other weights"):
        fedml_ops.predict("triage", notes)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["distilbert", "roberta", "electra"])
def test_other_encoders_export(bench, tmp_path, model_type, quick):
    base = build_tiny_model(tmp_path / "base", model_type)
    bench.run({"model.name": str(base), "model.pool_layers": [1, 2], "model.rank": 2})
    bench.register(limits={"form": "int8"})
    fedml_ops.export("triage", tmp_path / "merged", form="merged")
    texts = [(note,) for _, note, _ in note_rows(20, seed=1)]
    int8, merged = (
        forms.load_predictor(folder / files.PAYLOAD).probabilities(texts)
        for folder in (bench.model(1), tmp_path / "merged")
    )
    assert np.abs(int8 - merged).mean() < 0.06


@pytest.mark.exhaustive
def test_a_checkpoint_with_a_head_for_other_classes_takes_the_stock_head(bench, tmp_path):
    base = build_tiny_model(tmp_path / "base")
    AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(base)
    test_file = write_notes(tmp_path / "test.csv", 30, seed=1)
    overrides = {"model.name": str(base), "data.public_test": str(test_file), "data.validation": 0}
    result = fedml_ops.run(bench.pipeline, overrides=VARIANTS["stock"] | overrides)

    served = bench.register().certificate.forms["adapter"]

    assert served.accuracy == pytest.approx(result.test_accuracy)


@pytest.mark.exhaustive
def test_what_int8_loses_counts_against_min_accuracy(bench, tmp_path, monkeypatch, quick):
    test_file = write_notes(tmp_path / "test.csv", 60, seed=1)
    bench.run(
        {"data.public_test": str(test_file), "privacy.epsilon": 50, "training.local_steps": 40}
    )
    limits = {"epsilon": 50, "form": "int8", "min_accuracy": 0.5}
    assert bench.register(limits=limits, dry_run=True).certificate.form == "int8"
    monkeypatch.setattr(
        "fedml_ops.serving.networks.OnnxNetwork.__call__",
        lambda self, batch: np.zeros((len(batch["input_ids"]), 3)),
    )
    assert "that it loses as int8" in bench.refusal(limits=limits)


def test_an_export_on_a_slower_machine_still_verifies_as_registered(
    bench, tmp_path, monkeypatch, trained
):
    limits = {"epsilon": 8, "delta": 1e-5, "max_latency_ms": 1e6}
    bench.register(limits=limits)
    monkeypatch.setattr(forms, "_latency_ms", lambda predictor, text: 2e6)

    fedml_ops.export("triage", tmp_path / "first", form="bundle")
    fedml_ops.export(tmp_path / "first", tmp_path / "second", form="merged")

    certificate = fedml_ops.verify(tmp_path / "second").certificate
    assert list(certificate.forms) == ["adapter", "merged"]
    assert certificate.registered_forms == fedml_ops.verify("triage").certificate.forms
    with pytest.raises(fedml_ops.RefusedError, match="its latency as merged"):
        fedml_ops.verify(tmp_path / "second", policy=limits)


def test_predict_keeps_every_row_and_column(bench, tmp_path, registered):
    rows = [
        ["id", "Note", "prediction", "change"],
        ["007", 'calm, "rested"\ntoday', "x", "-1.5"],
        ["=SUM(A1)", "", "NA", "-2+3"],
        ["3", "病人很平静", "", "@x"],
    ]
    with (tmp_path / "new.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)

    result = fedml_ops.predict("triage", tmp_path / "new.csv")

    assert result.columns == (*rows[0], "new_prediction", *PROBABILITIES)
    assert [row[:4] for row in result.rows] == rows[1:]
    assert [row[4] in LABELS for row in result.rows] == [True, False, True]
    assert "got no prediction" in result.notes[0]
    result.write_csv(written := io.StringIO())
    cells = list(csv.reader(io.StringIO(written.getvalue())))
    assert [row[:4] for row in cells[1:3]] == [rows[1], ["'=SUM(A1)", "", "NA", "'-2+3"]]

    (tmp_path / "lines.txt").write_text("calm, rested\npale\n")
    (tmp_path / "rows.jsonl").write_text('{"text": "pale", "bed": 4}\n{"text": null, "bed": 5}\n')
    (tmp_path / "body.csv").write_text("id,body\n1,pale\n")
    pale = fedml_ops.predict("triage", tmp_path / "lines.txt").rows[1][1]
    labelled = fedml_ops.predict("triage", tmp_path / "rows.jsonl").rows
    assert [row[1:3] for row in labelled] == [["4", pale], ["5", None]]
    assert fedml_ops.predict("triage", tmp_path / "body.csv", text="body").rows[0][2] == pale
    with pytest.raises(fedml_ops.InputError, match=r"no column 'note'.*--text"):
        fedml_ops.predict("triage", tmp_path / "body.csv")
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(fedml_ops.InputError, match="holds no records"):
        fedml_ops.predict("triage", tmp_path / "empty.jsonl")
    with pytest.raises(fedml_ops.InputError, match="give --text once"):
        fedml_ops.predict("triage", tmp_path / "body.csv", text=["id", "body"])

    head = bench.model(1) / files.PAYLOAD / "adapter/head.safetensors"
    safetensors.numpy.save_file({k: -w for k, w in safetensors.numpy.load_file(head).items()}, head)
    with pytest.raises(fedml_ops.RefusedError, match=r"head\.safetensors was changed"):
        fedml_ops.predict("triage", tmp_path / "lines.txt")


def test_a_file_to_label_may_state_its_encoding(bench, write, registered):
    file = write("note\ngorączka spadła\n".encode("cp1250"), "new.csv")
    with pytest.raises(fedml_ops.InputError, match="set --encoding"):
        fedml_ops.predict("triage", file)
    assert fedml_ops.predict("triage", file, encoding="cp1250").rows[0][0] == "gorączka spadła"
    with pytest.raises(fedml_ops.InputError, match="'polish' is no encoding"):
        fedml_ops.predict("triage", file, encoding="polish")


def test_the_text_na_is_answered_in_json_and_is_null_in_csv_as_the_manual_says(bench, registered):
    from mlflow.pyfunc import load_model, scoring_server

    model = load_model(str(bench.model(1)))

    def answer(body, kind):
        reply = scoring_server.invocations(body, kind, model, model.metadata.get_input_schema())
        return json.loads(reply.response)["predictions"][0]["prediction"]

    assert answer('{"inputs": {"text": ["NA"]}}', "application/json") is not None
    assert answer("text\nNA\ncalm\n", "text/csv") is None
    assert "`text/csv`" in (ROOT / "docs/serving.md").read_text()
