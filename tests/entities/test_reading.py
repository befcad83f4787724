"""Annotations as each tool writes them."""

import json
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import fedml_ops
from fedml_ops import InputError
from fedml_ops.tables.source import Source
from fedml_ops.tasks import TASKS
from fedml_ops.tasks.examples import read_labelled
from tests.entities.conftest import write_jsonl
from tests.support import write_yaml

TEXT, LABELS = "Ann Lee has type 2 diabetes .", ("Name", "Disease")
SPANS = [(0, 7, "Name"), (12, 27, "Disease")]
FOUND = [[("Ann Lee", "Name"), ("type 2 diabetes", "Disease")]]


def read(path, labels=LABELS, **keys):
    """Each record's spans as they stand in its text, and the notes."""
    source = Source(Path(path), ("text",), labels=labels, **keys)
    source, rows = read_labelled(source, TASKS["entities"], "label", None)
    each = zip(rows.texts, rows.labels, strict=True)
    spans = [[(text[a:b], labels[kind]) for a, b, kind in marks.spans] for (text,), marks in each]
    return spans, " ".join(source.notes())


def saved(path, content):
    path.write_bytes(content.encode())
    return path


def doccano(folder, text, spans, quotes):
    return saved(folder / "a.jsonl", json.dumps({"text": text, "label": spans}, ensure_ascii=False))


def with_relations(folder, text, spans, quotes):
    entities = [{"id": 1, "label": k, "start_offset": a, "end_offset": b} for a, b, k in spans]
    return saved(folder / "a.jsonl", json.dumps({"text": text, "entities": entities}))


def pandas_csv(folder, text, spans, quotes):
    pd.DataFrame({"text": [text], "label": [spans]}).to_csv(folder / "a.csv", lineterminator="\r\n")
    return folder / "a.csv"


def parquet(folder, text, spans, quotes):
    listed = [{"start": a, "end": b, "type": kind} for a, b, kind in spans]
    pd.DataFrame({"text": [text], "spans": [listed]}).to_parquet(folder / "a.parquet")
    return folder / "a.parquet"


def brat(folder, text, spans, quotes):
    (folder := folder / "brat").mkdir()
    lines = [f"T{a}\t{k} {a} {b}\t{q}" for (a, b, k), q in zip(spans, quotes, strict=True)]
    saved(folder / "note.txt", text)
    saved(folder / "note.ann", "\r\n".join([*lines, "R1\tHas Arg1:T0 Arg2:T12", "#1\tNote T0\tx"]))
    return folder


def label_studio(folder, text, spans, quotes):
    values = [
        {"start": a, "end": b, "text": q, "labels": [k]}
        for (a, b, k), q in zip(spans, quotes, strict=True)
    ]
    result = [{"type": "labels", "value": value} for value in values] + [{"type": "relation"}]
    annotations = [{"result": [], "was_cancelled": True}, {"result": result}]
    tasks = [{"id": 1, "data": {"text": text}, "annotations": annotations}]
    return saved(folder / "a.json", json.dumps([*tasks, tasks[0] | {"annotations": []}], indent=1))


WRITERS = [doccano, with_relations, pandas_csv, parquet, brat, label_studio]
QUOTES = [quote for quote, _ in FOUND[0]]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("before", "counted", "offsets"),
    [
        ("", 0, ()),
        ("\ufeff\r\n \r\n😀 ", 8, ()),
        ("\ufeff\r\n \r\n😀 ", 7, ("no_bom",)),
        ("x\r\n \r\n😀 ", 6, ("crlf_as_one",)),
        ("x 😀😀 ", 7, ("utf16",)),
        ("Zoe\u0308 ", 4, ("no_accents",)),
    ],
)
def test_every_tool_and_way_of_counting_gives_the_same_spans(
    tmp_path, writer, before, counted, offsets
):
    spans = [(a + counted, b + counted, kind) for a, b, kind in SPANS]
    file = writer(tmp_path, before + TEXT, spans, QUOTES)
    assert read(file, offsets={file.name: offsets})[0] == FOUND
    if offsets and writer not in (brat, label_studio):
        with pytest.raises(InputError, match=rf'add `"{file.name}": \[{offsets[0]}\]`'):
            read(file)
    else:
        assert read(file)[0] == FOUND


@pytest.mark.parametrize(
    "tags",
    [
        "B-Name I-Name O B-Disease I-Disease I-Disease O",
        "I-Name I-Name O I-Disease I-Disease I-Disease O",
        "B-Name E-Name O B-Disease I-Disease L-Disease O",
    ],
)
def test_conll(write, tags):
    sentence = "".join(f"{w} X {t}\r\n" for w, t in zip(TEXT.split(), tags.split(), strict=True))
    found, notes = read(write(f"\ufeff{sentence}\r\n{sentence}", "train.txt"))
    assert found == 2 * FOUND
    assert "each sentence is a record" in notes
    data = {"sites": {"a": write(sentence, "a.txt")}, "labels": LABELS, "validation": 0}
    with pytest.raises(InputError, match="each sentence would be a unit"):
        fedml_ops.check({"task": "entities", "data": data})
    assert fedml_ops.check({"task": "entities", "data": data | {"group": "none"}}).rows == 1
    document = f"-DOCSTART- -X- O\n\n{sentence}\n{sentence}\n"
    assert read(write(2 * document, "train.txt")) == (2 * [2 * FOUND[0]], "")


def test_pubtator_with_other_names_for_the_types(write):
    mentions = "7\t0\t7\tAnn Lee\tName\n7\t12\t27\ttype 2 diabetes\tSpecific\tD1\n7\tCID\tD1\tD2\n"
    file = write(f"\n7|t|Ann Lee has\n7|a|type 2 diabetes .\n{mentions}", "a.txt")
    aliases = {"Disease": ["specific"], "ignored": ["Name"]}
    assert read(file, ("Disease",), aliases=aliases) == ([FOUND[0][1:]], "")
    with pytest.raises(InputError, match=r"row 2.*'Specific' is not one of data.labels.*aliases"):
        read(file)


def test_a_span_that_does_not_match_its_text_is_named(tmp_path):
    wrong = (
        "note.ann.*the 'Name' span from 1 to 8 should be 'Ann Lee', but the text there is 'nn Lee'"
    )
    with pytest.raises(InputError, match=wrong):
        read(folder := brat(tmp_path, TEXT, [(1, 8, "Name")], ["Ann Lee"]))
    (folder / "note.ann").unlink()
    with pytest.raises(InputError, match=r"note.txt has no note.ann"):
        read(folder)


@pytest.mark.parametrize(
    ("spans", "problem"),
    [
        ([[20, 99, "Name"]], "from 20 to 99 is not within its text of 29"),
        ([[7, 0, "Name"]], "is not within"),
        ([[3, 4, "Name"]], "holds no word"),
        *((spans, "not a list of spans") for spans in ("Name", ["123"], [[0, 1.5, "Name"]], [{}])),
    ],
)
def test_what_is_no_span_is_refused(tmp_path, spans, problem):
    with pytest.raises(InputError, match=f"row 1, column 'label': .*{problem}"):
        read(doccano(tmp_path, TEXT, spans, None))


def test_no_note_changes_the_spans_of_another(tmp_path):
    """The first note fits two ways of counting. The second fits one, and must not decide."""
    texts = {"\r\n" * 4 + "Mrs Lee": [8, 11, "Name"], "\r\nAnn Lee": [5, 8, "Name"]}
    rows = [{"text": text, "label": [span]} for text, span in texts.items()]
    alone, both = (write_jsonl(tmp_path / f"{n}.jsonl", rows[:n]) for n in (1, 2))
    for offsets, word in (("unicode", "Mrs"), ("crlf_as_one", "Lee")):
        for file in (alone, both):
            assert read(file, offsets={"all": (offsets,)})[0][0] == [(word, "Name")]
    with pytest.raises(InputError, match=r"crlf_as_one"):
        read(both)
    data = {"sites": {"a": both}, "labels": LABELS, "offsets": {"2.jsonl": "crlf_as_one"}}
    file = write_yaml(tmp_path / "p.yaml", {"task": "entities", "data": data | {"validation": 0}})
    assert fedml_ops.check(file, overrides={"seed": 1}).rows == 2


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([{"text": f"{TEXT}{n}", "label": [span]} for n in range(20) for span in SPANS], "one row"),
        ([{"text": f"{TEXT}{n}", "label": [[0, 6, "Name"]]} for n in range(20)], "20 of 20 notes"),
        ([{"text": TEXT, "label": [], "entities": SPANS}], "no spans in it. If they are in 'ent"),
    ],
)
def test_a_file_that_would_teach_nonsense_is_refused(tmp_path, rows, problem):
    with pytest.raises(InputError, match=problem):
        read(write_jsonl(tmp_path / "a.jsonl", rows))


def test_annotators_who_disagree_need_a_ground_truth(tmp_path):
    file = label_studio(tmp_path, TEXT, SPANS, QUOTES)
    task = json.loads(file.read_text())[0]
    task["annotations"][0]["was_cancelled"] = False
    with pytest.raises(InputError, match="annotators disagree"):
        read(saved(file, json.dumps([task])))
    task["annotations"][1]["ground_truth"] = True
    assert read(saved(file, json.dumps([task])))[0] == FOUND


def test_check_counts_the_spans_that_overlap_or_split_a_word(tmp_path):
    spans = [[0, 8, "Name"], [4, 7, "Name"], [12, 22, "Disease"], [8, 10, "Disease"]]
    data = {"sites": {"a": doccano(tmp_path, TEXT, spans, None)}, "validation": 0}
    with pytest.raises(InputError, match=r'labels: \["Disease", "Name"\]'):
        fedml_ops.check({"task": "entities", "data": data})
    reading = fedml_ops.check({"task": "entities", "data": data | {"labels": LABELS}}, show=1)
    assert reading.files[0].labels == {"Name": 2, "Disease": 2}
    assert reading.files[0].first_rows[0][1].startswith("Name 0-7, Name 4-7")
    assert "1 span (row 1) overlapped another" in " ".join(reading.notes)
    assert "2 spans (first: row 1) split a word" in " ".join(reading.notes)


def test_the_public_corpora_have_their_published_spans(shared, tmp_path):
    def count(*arguments, **keys):
        spans, _ = read(*arguments, **keys)
        return len(spans), sum(map(len, spans))

    ncbi, types = shared / "data" / "ncbi_disease", ("Disease",)
    names = {"Disease": ["SpecificDisease", "DiseaseClass", "Modifier", "CompositeMention"]}
    assert count(ncbi / "dev.conll", types) == (923, 787)
    assert count(ncbi / "dev.pubtator", types, aliases=names) == (100, 787)
    assert count(ncbi / "train.pubtator", types, aliases=names)[0] == 593
    with tarfile.open(shared / "data" / "meddocan" / "brat.tar.gz") as archive:
        archive.extractall(tmp_path, [m for m in archive if "dev/" in m.name], filter="data")
    lines = [
        line for f in tmp_path.rglob("*.ann") for line in f.read_text("utf-8").split("\n") if line
    ]
    types = tuple({line.split()[1] for line in lines})
    assert count(tmp_path / "dev", types) == (250, len(lines))
