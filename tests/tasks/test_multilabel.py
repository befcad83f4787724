"""Several labels a record, from the file to the served model."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn import metrics

import fedml_ops
from fedml_ops.privacy.releases import HISTOGRAM_CLIP, METRICS_CLIP
from fedml_ops.tasks import TASKS
from fedml_ops.tasks.base import CountLayout
from fedml_ops.tasks.scores import estimate_scores
from tests.support import SIGNS, coded_notes

TASK, LABELS = TASKS["multilabel"], list(SIGNS)
CODES = [["normal"], ["warning", "critical"], [], ["critical"]] * 5


def reading(source, **data):
    data = {"files": source, "labels": LABELS, "partition": {"sites": 1}} | data
    return fedml_ops.check({"task": "multilabel", "data": data}, show=4).files[0]


def table(cells):
    return pd.DataFrame({"text": [f"note {n}" for n in range(len(cells))], "label": cells})


def flags(yes=1, no=0):
    columns = {name: [yes if name in codes else no for codes in CODES] for name in LABELS[::-1]}
    return table(CODES).drop(columns="label").assign(**columns)


def saved(frame, path):
    writers = {
        ".csv": lambda: frame.to_csv(path, index=False),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda: frame.to_parquet(path),
        ".xlsx": lambda: frame.to_excel(path, index=False),
    }
    writers[path.suffix]()
    return path


@pytest.mark.parametrize("suffix", [None, ".csv", ".jsonl", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    ("frame", "keys"),
    [
        (table([";".join(codes) for codes in CODES]), {}),
        (table([" | ".join(codes * 2).upper() or None for codes in CODES]), {}),
        (table([", ".join(codes) for codes in CODES]), {"label_separator": ","}),
        (table(CODES), {}),
        (table([np.array(codes, str) for codes in CODES]), {}),
        (flags(), {}),
        (flags(True, False), {"label": LABELS[::-1]}),
        (flags("x", None), {}),
        (
            flags().rename(columns="has {}".format),
            {"text": "has text", "label": [f"has {n}" for n in LABELS]},
        ),
    ],
)
def test_every_way_to_write_the_labels_reads_alike(frame, keys, suffix, tmp_path):
    read = reading(saved(frame, tmp_path / f"notes{suffix}") if suffix else frame, **keys)
    assert read.labels == {"normal": 5, "warning": 5, "critical": 10}
    assert [row[1] for row in read.first_rows] == ["normal", "warning;critical", "", "critical"]


@pytest.mark.parametrize(
    ("frame", "keys", "message"),
    [
        (table(["normal;warnin"]), {}, "row 1, column 'label': 'warnin' is not.*Did you mean"),
        (table(["normal,warning"]), {}, "data.label_separator"),
        (table([[["normal"]]]), {}, "row 1, column 'label': this is a list"),
        (flags(2), {}, "row 1, column 'normal': '2' is neither 0 nor 1"),
        (flags().drop(columns="warning"), {}, "Nor is there a 0/1 column for every one"),
        (flags(), {"label": LABELS[:2]}, "names 2 columns for the 3"),
        (table(CODES), {"labels": []}, r'labels: \["critical", "normal", "warning"\]'),
    ],
)
def test_a_mistake_is_named(frame, keys, message):
    with pytest.raises(fedml_ops.InputError, match=message):
        reading(frame, **keys)


@pytest.mark.parametrize("cell", ["normal;warning", "normal|warning", ["normal", "warning"]])
@pytest.mark.parametrize("labels", [LABELS, []])
def test_one_label_a_record_names_this_task_for_a_list(cell, labels):
    with pytest.raises(fedml_ops.InputError, match="task: multilabel"):
        fedml_ops.check({"data": {"files": table([cell]), "labels": labels}})


@given(arrays(bool, st.tuples(st.just(2), st.integers(1, 4), st.integers(2, 60))))
def test_a_unit_adds_no_more_than_the_clip_however_many_labels_it_has(both):
    (labels, predicted), (_, records, classes) = both, both.shape
    shares, layout = np.full(records, 1 / records), CountLayout(TASK, classes, True)
    for truth in (labels, np.ones_like(labels)):
        counts = TASK.counts(truth, predicted, shares, layout)
        assert np.linalg.norm(counts) <= METRICS_CLIP + 1e-12
        assert np.linalg.norm(TASK.histogram(truth, shares, classes)[0]) <= HISTOGRAM_CLIP + 1e-12


def test_exact_scores_are_scikit_learns_even_with_many_labels():
    labels, predicted = np.random.default_rng(0).random((2, 200, 30)) < 0.4
    predicted[:50] = labels[:50]
    scores = TASK.exact_scores(labels, predicted, 30)
    assert scores["accuracy"].value == metrics.accuracy_score(labels, predicted)
    for kind in ("micro", "macro"):
        expected = metrics.f1_score(labels, predicted, average=kind)
        assert scores[f"{kind}_f1"].value == pytest.approx(expected)
    assert [precision.value for precision in scores.by_class["precision"]] == pytest.approx(
        metrics.precision_score(labels, predicted, average=None)
    )


def test_intervals_hold_where_a_records_labels_are_right_or_wrong_together():
    rng, layout = np.random.default_rng(0), CountLayout(TASK, 6, True)

    def draw(units):
        labels = rng.random((units, 6)) < 0.5
        return labels, labels ^ (rng.random((units, 1)) < 0.2)

    truth, held = TASK.exact_scores(*draw(400_000), 6), []
    for _ in range(300):
        values = TASK.counts(*draw(500), np.ones(500), layout) + rng.normal(0, 2, 20)
        scores = estimate_scores([layout.counts(500, values, 2)])
        ends = {name: scores[name].interval for name in ("micro_f1", "macro_f1")}
        held.append([low <= truth[name].value <= high for name, (low, high) in ends.items()])
    assert np.mean(held, 0).min() >= 0.9


@pytest.fixture
def coded(pipeline):
    pipeline["data"] |= {"files": coded_notes(1500, random.Random(0)), "label": "codes"}
    pipeline["data"]["public_test"] = coded_notes(200, random.Random(1))
    pipeline["training"] = {"rounds": 5, "head_rounds": 4}
    return pipeline | {"task": "multilabel"}


@pytest.mark.exhaustive
def test_it_is_trained_searched_registered_and_served_in_every_form(coded, client, tmp_path):
    import mlflow.pyfunc
    import transformers

    result, test = fedml_ops.run(coded), coded["data"]["public_test"]
    assert min(result.test_micro_f1, result.test_macro_f1) > 0.7
    assert result.scores["micro_f1"].value == pytest.approx(result.test_micro_f1, abs=0.12)
    policy = {"epsilon": 8, "delta": 1e-5, "min_micro_f1": 0.6}
    assert fedml_ops.register("coder", policy=policy, run_id=result.run_id).metric == "micro_f1"
    with pytest.raises(fedml_ops.RefusedError, match="min_micro_f1"):
        fedml_ops.verify("coder", policy=policy | {"min_micro_f1": 0.999})
    answers = fedml_ops.predict("coder", test).to_frame()
    truth, given = (answers[c].str.get_dummies(";")[LABELS] for c in ("codes", "prediction"))
    assert metrics.f1_score(truth, given, average="micro") == pytest.approx(result.test_micro_f1)
    assert "" in set(answers.prediction)
    probabilities = answers.filter(like="probability")[:20].to_numpy()
    for form in ("bundle", "merged", "int8"):
        if form == "int8":
            pytest.importorskip("onnxruntime")
        fedml_ops.export("coder", tmp_path / form, form=form)
        served = mlflow.pyfunc.load_model(tmp_path / form).predict({"text": list(test.note[:20])})
        assert served.iloc[:, 1:].to_numpy() == pytest.approx(
            probabilities, abs=0.2 if form == "int8" else 1e-4
        )
    classify = transformers.pipeline(model=str(tmp_path / "merged"), trust_remote_code=True)
    scores = {each["label"]: each["score"] for each in classify(test.note[0], top_k=None)}
    assert [scores[label] for label in LABELS] == pytest.approx(probabilities[0], abs=1e-4)

    space = {"pipeline": coded, "trials": 1, "budget": {"epsilon": 4}, "objectives": "micro_f1"}
    search = fedml_ops.run_search(
        space | {"space": {"model.rank": [0]}, "name": "codes"}, overrides={"privacy.epsilon": 2}
    )
    assert search.recommended.estimate("micro_f1").low > 0.4


def test_it_is_planned_and_audited(coded, client):
    data = {"files": "unopened.csv", "labels": LABELS, "partition": {"sites": 1}}
    keys = {"task": "multilabel", "data": data, "records": [500], "epsilon": 2}
    proposal = fedml_ops.plan(keys | {"model": coded["model"]})
    assert (proposal.pipeline["task"], next(iter(proposal.widths.overall))) == (
        "multilabel",
        "micro_f1",
    )
    coded["data"] |= {"public": True, "sample": 100}
    small = {"model.rank": 0, "training": {"rounds": 1, "local_steps": 2}}
    private, naked = (
        fedml_ops.audit(coded, overrides=small | {"privacy": privacy}, canaries=60, runs=1)
        for privacy in ({"epsilon": 0.5}, "off")
    )
    assert (private.refuted, naked.auc > 0.7) == (False, True)


@pytest.mark.parametrize("head", ["centred", "stock"])
@pytest.mark.exhaustive(routine=["centred"])
def test_the_fast_engine_and_opacus_give_the_same_adapter(head, coded, client):
    coded["data"] |= {"sample": 60, "public_test": None}
    coded["model"] = {"name": coded["model"]["name"], "rank": 2, "head": head}
    coded["training"] = {"rounds": 1, "local_steps": 2, "optimizer": "sgd", "learning_rate": 1}
    coded["privacy"]["repeatable_noise"] = True
    logits = []
    for engine in ("fast", "opacus"):
        run_id = fedml_ops.run(coded, overrides={"training.engine": engine}).run_id
        with Path(client.download_artifacts(run_id, "privacy.json")).open() as file:
            logits.append(json.load(file)["sites"]["site-1"]["report"]["logits"]["1"])
    assert np.allclose(*logits, atol=2e-3)


def test_other_layouts_of_several_labels_are_named():
    with pytest.raises(fedml_ops.InputError, match=r'Set data.label_separator: ","'):
        reading(table(["normal, warning"] * 9))
    with pytest.raises(fedml_ops.InputError, match=r"one for each label.*task: multilabel"):
        fedml_ops.check({"data": {"files": flags(), "labels": LABELS}})
    row_for_each_code = table(CODES).explode("label")
    data = {"files": row_for_each_code, "labels": LABELS, "partition": {"sites": 1}}
    notes = fedml_ops.check({"task": "multilabel", "data": data}).notes
    assert "5 rows (first: row 3) had the text of an earlier row" in notes[0]
