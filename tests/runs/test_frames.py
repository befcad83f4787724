"""Tables in memory, and results in a notebook."""

import ast
import re
import tempfile

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

import fedml_ops
from tests.support import MINILM, ROOT, SIGNS, Follower, interrupt

PLANTED = "zanzibar-7391"


@pytest.fixture
def frame(pipeline):
    return pd.read_csv(pipeline["data"]["files"][0])


def test_a_table_and_its_file_share_an_account_and_give_the_same_adapter(
    pipeline, frame, client, quick
):
    import datasets

    dataset = datasets.Dataset.from_pandas(frame).class_encode_column("acuity")
    pipeline["privacy"]["repeatable_noise"], pipeline["data"]["group"] = True, "patient"
    tables = [pipeline["data"]["files"], frame.set_index("patient"), [dataset]]
    runs = [fedml_ops.run(pipeline, overrides={"data.files": table}) for table in tables]
    assert len({run.rounds[-1].adapter_sha256 for run in runs}) == 1
    (account,) = fedml_ops.budget()
    assert len(account.runs) == 3


def test_a_table_reaches_no_disk_whatever_is_done_with_it(pipeline, frame, client, tmp_path, quick):
    (tmp_path / "notes.csv").unlink()
    pipeline["model"]["rank"], pipeline["training"]["rounds"] = 2, 2
    frame["note"] += f" {PLANTED}"
    pipeline["data"]["files"], follower = frame, Follower()
    with interrupt(Follower, "on_round"):
        fedml_ops.run(pipeline, listener=follower)
    with pytest.raises(fedml_ops.InputError, match=r"<table in data\.files> was in memory"):
        fedml_ops.resume(follower.run_id)
    kept = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(fedml_ops.RefusedError):
        fedml_ops.resume(follower.run_id, overrides={"data.files": frame[1:]})
    result = fedml_ops.resume(follower.run_id, overrides={"data.files": frame})
    space = {"pipeline": pipeline, "trials": 1, "budget": {"epsilon": 9}}
    search = fedml_ops.run_search(space | {"space": {"privacy.epsilon": [1]}})
    registration = fedml_ops.register(
        "m", policy={"epsilon": 8, "delta": 1e-5}, run_id=result.run_id
    )

    given = frame.set_index(frame.index + 100).assign(age=7)
    uncertified, certified = (fedml_ops.predict(model, given) for model in (result, "m"))
    assert (uncertified.certified, certified.certified, certified.notes) == (False, True, ())
    assert "uncertified" in uncertified.notes[0]
    pd.testing.assert_frame_equal(uncertified.to_frame(), certified.to_frame())
    pd.testing.assert_frame_equal(certified.to_frame()[given.columns], given)

    kept += b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert PLANTED.encode() not in kept
    assert not list(tmp_path.rglob("activations.db"))
    assert result.to_frame().groupby("site").size().tolist() == [2, 2, 2]
    others = fedml_ops.check(pipeline), fedml_ops.dry_run(pipeline), fedml_ops.compare()
    for shown in (
        result,
        search,
        registration,
        fedml_ops.verify("m"),
        *fedml_ops.budget(),
        *others,
    ):
        assert len(shown.to_frame())
        assert re.search("<table>|<div><b>", shown._repr_html_())
        assert PLANTED not in repr(shown) + shown._repr_html_()


def test_a_table_is_checked_as_a_file_is(pipeline, frame):
    def check(**data):
        return fedml_ops.check(pipeline, overrides={f"data.{k}": v for k, v in data.items()})

    gaps = frame.astype({"note": "string", "acuity": "category"})
    gaps.loc[[0, 1], "note"] = [pd.NA, "NA"]
    reading = check(files=gaps)
    assert (reading.rows, "1 row (row 1) left out" in reading.notes[0]) == (239, True)
    for data, message in [
        ({"files": frame.rename(columns={"note": "notes"})}, "no column 'note'. Did you mean"),
        ({"files": frame.replace("normal", "fine")}, r"data\.files>, row \d+, column 'acuity'"),
        ({"files": frame[:0]}, "holds no records"),
        ({"files": [frame, frame]}, "listed 2 times"),
        ({"files": frame, "public_test": frame.copy()}, "most of the texts of the private"),
        ({"files": frame.note}, "data.files"),
    ]:
        with pytest.raises(fedml_ops.InputError, match=message) as refusal:
            check(**data)
        assert frame.note[0] not in str(refusal.value)


def test_a_name_stays_text_in_a_notebook(pipeline, frame):
    pipeline["data"] = {"sites": {"<img src=x>": frame}, "text": "note", "label": "acuity"}
    reading = fedml_ops.check(
        pipeline, overrides={"data.labels": list(SIGNS), "data.group": "none"}
    )
    assert "&lt;img src=x&gt;" in reading._repr_html_()


def pages_in_a_kernel(notebook, folder):
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return [output["data"].get("text/html", "") for output in outputs if "data" in output]


def pages_in_this_process(notebook, model):
    """As a kernel does, it shows the value of a cell's last line."""
    names, pages = {}, []
    for cell in notebook.cells:
        if cell.cell_type == "code":
            code = ast.parse(cell.source.replace(MINILM, str(model)))
            last = code.body.pop() if isinstance(code.body[-1], ast.Expr) else None
            exec(ast.unparse(code), names)
            shown = last and eval(ast.unparse(last), names)
            pages.append(getattr(shown, "_repr_html_", str)())
    return pages


@pytest.mark.exhaustive
@pytest.mark.parametrize("where", ["here", "kernel"])
def test_the_example_notebook_runs(where, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    notebook = nbformat.read(ROOT / "notebooks/triage.ipynb", 4)
    if where == "kernel":
        pages = pages_in_a_kernel(notebook, tmp_path)
        assert any("<td>normal</td>" in page and "probability_critical" in page for page in pages)
    else:
        pages = pages_in_this_process(notebook, tiny_model)
        assert any("probability_critical" in page for page in pages)
    assert sum("Open in MLflow" in page for page in pages) == 3
