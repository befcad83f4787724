import json
import subprocess
import sys

import pytest

import fedml_ops
from tests.support import write_notes, write_yaml

MESSY = {
    "spam.csv": ("v2", "v1", ["ham", "spam"], 5572),
    "sms.tsv": (2, 1, ["ham", "spam"], 5574),
    "test1326itemPOLARITY.csv": (3, 2, ["neutral", "positive", "negative"], 1326),
    "dataset_tweet_sentimen_tayangan_tv.csv": (
        "Text Tweet",
        "Sentiment",
        ["positive", "negative"],
        400,
    ),
    "oracle.xlsx": (1, 2, [0, -1], 1600),
    "citation_intent_train.jsonl": (
        "text",
        "label",
        ["Background", "Uses", "CompareOrContrast", "Motivation", "Extends", "Future"],
        1688,
    ),
}


@pytest.mark.parametrize("name", MESSY)
def test_real_files_have_their_true_rows(call, shared, pipeline, tmp_path, name):
    text, label, labels, rows = MESSY[name]
    pipeline["data"] = {"files": name, "text": text, "label": label, "labels": labels}
    if name == "spam.csv":
        pipeline["data"]["encoding"] = "cp1252"
    file = write_yaml(tmp_path / "messy.yaml", pipeline)
    status, out, _ = call("check", file, "--data", shared / "data/messy", "--json")
    assert (status, json.loads(out)["rows"]) == (0, rows)


def test_it_shows_what_was_read_and_what_was_not(call, pipeline, tmp_path):
    rows = [f"calm \x1b[31m{n};Normal " for n in range(30)] + [
        ";warning",
        "dizzy " * 20 + ";warning",
    ]
    (tmp_path / "notes.csv").write_text("\n".join(["Ward 3", "Note;Acuity", *rows]), "utf-16")
    pipeline["model"]["max_length"] = 16
    file = write_yaml(tmp_path / "notes.yaml", pipeline)
    status, out, _ = call("check", file)
    assert status == 0
    for line in (
        "31 rows of UTF-16 text, separated by ';'",
        "normal 30, warning 1, critical 0",
        "1 row (row 1) skipped as a title",
        "1 row (row 33) left out for an empty text",
        "No row has the label 'critical'",
        "1 of 31 texts have over 16 tokens",
    ):
        assert line in out
    assert "calm" not in out
    assert r"'calm \x1b[31m0' | 'normal'" in call("check", file, "--show", 1)[1]


def test_it_spends_and_logs_nothing_and_needs_no_torch(pipeline, tmp_path):
    pipeline["model"]["max_length"] = 8
    code = "import sys, fedml_ops; fedml_ops.check(sys.argv[1]); print(*sys.modules)"
    file = write_yaml(tmp_path / "notes.yaml", pipeline)
    loaded = subprocess.check_output([sys.executable, "-c", code, file], text=True).split()
    assert not {"torch", "mlflow"} & set(loaded)
    assert fedml_ops.budget() == []
    assert not (tmp_path / "mlruns").exists()


@pytest.mark.parametrize("long_text", ["start", "ends", "chunks"])
def test_it_agrees_with_run(pipeline, long_text):
    pipeline["model"] |= {"max_length": 9, "long_text": long_text, "max_chunks": 2}
    pipeline["model"]["prompt"] = "it {mask}"
    reading, plan = fedml_ops.check(pipeline), fedml_ops.dry_run(pipeline)
    assert reading.notes == plan.warnings != ()
    for name, site in reading.sites.items():
        assert site.train_units + site.validation_units == plan.sites[name].plan.size.total


def test_a_site_checks_its_own_file_alone(pipeline, tmp_path):
    sites = {"ward": write_notes(tmp_path / "ward.csv", 30), "icu": tmp_path / "elsewhere.csv"}
    pipeline["data"] |= {"sites": sites, "files": None, "partition": None}
    assert fedml_ops.check(pipeline, site="ward").rows == 30
    with pytest.raises(fedml_ops.InputError, match="Choose one of ward, icu"):
        fedml_ops.check(pipeline, site="Ward 3")
