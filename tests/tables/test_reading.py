import csv
import gzip
import io
import json
from collections import Counter

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedml_ops.common.errors import InputError
from fedml_ops.tables.source import Source
from fedml_ops.tasks import TASKS
from fedml_ops.tasks.examples import read_rows

LABELS = ("normal", "critical")
CLEAN = 'text,label\n"Calm, at the café",normal\nFever of 39 °C,critical\n'
RECORDS = [("Calm, at the café", 0), ("Fever of 39 °C", 1)]


def source_of(path, text=("text",), label="label", group=None, labels=LABELS, encoding=None):
    return Source(path, text, label, group, labels, encoding=encoding)


def read(path, **columns):
    """The records as (text, label), and the notes as one string."""
    source = source_of(path, **columns)
    rows = read_rows(source, TASKS["classify"])
    records = [(*text, label) for text, label in zip(rows.texts, rows.labels, strict=True)]
    return records, "\n".join(source.notes())


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def delimited(rows, separator):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows(rows)
    return file.getvalue().encode()


def save(form, rows):
    header = ("text", "label")
    if form == "xlsx":
        return workbook(notes=[header, *rows])
    if form == "parquet":
        return parquet(**dict(zip(header, zip(*rows, strict=True), strict=True)))
    if form == "jsonl":
        return "\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in rows).encode()
    return delimited([header, *rows], form)


TEXTS = st.sampled_from(["NA", "None", "nan", "1.0"]) | st.text(
    "ab é患,;|\t\n\"'\\{", min_size=1
).map(str.strip).filter(bool)


@pytest.mark.parametrize("form", [",", ";", "\t", "|", "jsonl", "parquet", "xlsx"])
@given(records=st.lists(st.tuples(TEXTS, st.integers(0, 1)), min_size=1, max_size=8))
def test_every_format_gives_back_what_was_saved(tmp_path_factory, form, records):
    path = tmp_path_factory.getbasetemp() / "saved"
    path.write_bytes(save(form, [(text, LABELS[label]) for text, label in records]))
    assert read(path) == (records, "")


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n , \n"),
        CLEAN.replace("text,label", " Text ,LABEL"),
        CLEAN.replace("critical", " Critical "),
        CLEAN.replace("Fever", "Fe\0ver") + "\x1a",
        CLEAN + "text,label\n",
        json.dumps([{"text": text, "label": LABELS[at]} for text, at in RECORDS], indent=2),
        json.dumps([{"text": text, "label": LABELS[at]} for text, at in RECORDS]),
        "Ward notes\nExported 1 May, 2026\n\n" + CLEAN,
        "sep=;\ntext;label\nCalm, at the café;normal\nFever of 39 °C;critical",
        'label, text\nnormal, "Calm, at the café"\ncritical, Fever of 39 °C\n',
        "label,text\nnormal,Calm, at the café\ncritical,Fever of 39 °C\n",
        "label,text,,\nnormal,Calm, at the café,\ncritical,Fever of 39 °C,,\n",
        'label,text,\nnormal,"Calm, at the café",x\ncritical,Fever of 39 °C,y\n',
        '{"Text": "Calm, at the café", "label": "normal", "more": {}}\n\n'
        '{"label": "critical", "text": "Fever of 39 °C"}',
    ],
)
def test_files_as_people_save_them(write, content):
    assert read(write(content))[0] == RECORDS


NOTES = {
    "cp1250": "Pacjentka zgłosiła się z powodu bólu głowy i wysokiej gorączki. Od środy źle śpi "
    "oraz nie może jeść. Zalecono odpoczynek i podawanie płynów. Proszę sprawdzić ciśnienie.",
    "cp1251": "Пациент чувствует себя хорошо и спал всю ночь без боли.",
    "cp1252": "El niño llegó con fiebre y dolor de estómago después de la operación. Se pidió una "
    "radiografía de tórax y un análisis de sangre. La médica dará más información mañana.",
    "cp1254": "Üç gündür baş ağrısı ve ateş şikayeti var. Bol sıvı alması önerildi. "  # noqa: RUF001
    "Ayak bileğinde şişlik görüldüğü için değerlendirme istendi. Yarın yeniden çağrıldı.",  # noqa: RUF001
    "cp1257": "Pacientė skundžiasi galvos skausmu ir aukšta temperatūra. Reikėtų gerti daugiau "
    "skysčių ir išmatuoti kraujo spaudimą. Gydytojas įrašė tyrimų rezultatus į kortelę.",
    "cp932": "患者は今朝よく眠れたと話しています",
}


@pytest.mark.parametrize("encoding", NOTES)
def test_code_pages_are_read_and_noted(write, encoding):
    content = "text,label\n" + f"{NOTES[encoding]},normal\n"
    records, notes = read(write(content.encode(encoding)))
    assert records == [(NOTES[encoding], 0)]
    assert "not UTF-8" in notes


@pytest.mark.parametrize("text", [*NOTES.values(), "The fever was 39 °C in the night."])
@pytest.mark.parametrize("rows", [1, 500])
def test_one_damaged_byte_in_utf_8_is_refused_with_its_row(write, text, rows):
    content = ("text,label\n" + f"{text},normal\n" * rows).encode() + b"a\xe9b,normal\n"
    with pytest.raises(InputError, match=rf"row {rows + 2}: this is not utf-8.*data\.encoding"):
        read(write(content))


def test_a_stated_encoding_is_used_and_held_to(write):
    path = write("text,label\ngorączka spadła,normal\n".encode("cp1250"))
    assert read(path, encoding="cp1250") == ([("gorączka spadła", 0)], "")
    with pytest.raises(InputError, match="row 2: this is not utf-8"):
        read(path, encoding="utf-8")


@pytest.mark.parametrize("saved", ["cp1252", "utf-8", "utf-8-sig"])
def test_a_code_page_stated_for_other_files_does_not_garble_utf_8(write, saved):
    assert read(write(CLEAN.encode(saved)), encoding="cp1252") == (RECORDS, "")


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("Søren", "cp1252"), ("Wałęsa", "cp1250"), ("Иванов", "cp1251"), ("café", "mac-roman")],
)
@pytest.mark.parametrize("rows", [0, 20_000])
def test_a_few_accents_in_english_do_not_tell_a_code_page(write, word, encoding, rows):
    text = f"the nurse wrote {word} in the chart"
    content = "text,label\n" + "the patient is calm today,normal\n" * rows + f"{text},critical\n"
    assert read(write(content))[0][-1] == (text, 1)
    path = write(content.encode(encoding))
    with pytest.raises(InputError, match=rf"row {rows + 2}: .* set data\.encoding"):
        read(path)
    assert read(path, encoding=encoding)[0][-1] == (text, 1)


@pytest.mark.parametrize("text", ["x +AGEAYgBj- y", "a ~{<:Ky2;S{#~} b", "<meta charset=cp1251> é"])
def test_a_text_cannot_change_the_encoding_of_its_file(write, text):
    assert read(write(f"text,label\n{text},normal\n")) == ([(text, 0)], "")


FRAME = pd.DataFrame([(text, LABELS[at]) for text, at in RECORDS], columns=["text", "label"])


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        *(json.loads(FRAME.to_json(orient=o)) for o in ("columns", "index", "split", "table")),
        FRAME.to_dict("list"),
        {"data": FRAME.to_dict("records")},
        {"count": 2, "tags": ["a"], "result": {"items": FRAME.to_dict("records")}},
        {"version": 1, "notes": FRAME.to_dict("index")},
        [list(FRAME), *FRAME.to_numpy().tolist()],
    ],
)
def test_json_as_people_and_libraries_write_it(write, document, indent):
    assert read(write(json.dumps(document, indent=indent), "notes.json")) == (RECORDS, "")


def test_the_key_of_a_json_record_is_its_id(write):
    record = '{"text": "a", "label": "normal"}'
    path = write(f'{{"p1": {record}, "p2": {record}, "p1": {record}}}')
    assert read_rows(source_of(path, group="id")).groups == ["p1", "p2", "p1"]


@pytest.mark.parametrize(
    ("top", "note"),
    [("", ""), ("Ward notes\n", "skipped as a title"), ("note,acuity\n", "taken as the header")],
)
def test_columns_by_number(write, top, note):
    records, notes = read(write(top + CLEAN.split("\n", 1)[1]), text=("1",), label="2")
    assert records == RECORDS
    assert note in notes
    assert bool(notes) == bool(note)


@pytest.mark.parametrize("first", ["a,critcal", "a,7", "a,other\nb,other", "a b c d e f,other"])
def test_a_first_record_with_a_wrong_label_is_not_taken_for_a_header(write, first):
    with pytest.raises(InputError, match="row 1, column 2"):
        read(write(f"{first}\nc,normal\n"), text=("1",), label="2")


def test_a_header_in_words_and_labels_as_numpy_saves_them(write):
    path = write("Triage Note,label\na,0.000000000000000000e+00\nb,1E+01\n")
    assert read(path, text=("triage_note",), labels=("0", "10"))[0] == [("a", 0), ("b", 1)]
    path = write("triage note,triage_note,label\na,b,normal\n")
    assert read(path, text=("triage_note",))[0] == [("b", 0)]


def test_the_labels_decide_between_separators(write):
    path = write("normal,calm; slept\ncritical,fever; rash\n")
    assert read(path, text=("2",), label="1")[0] == [("calm; slept", 0), ("fever; rash", 1)]


def test_pairs_and_rows_without_text(write):
    records, notes = read(write("a,b,label\nx,y,normal\nx, ,normal\n,y,\n"), text=("b", "a"))
    assert records == [("y", "x", 0)]
    assert "2 rows (first: row 3) left out for an empty text" in notes


def test_labels_that_look_like_numbers_or_like_nothing(write):
    path = write("text,label\na,1.0\nb,1\nc,None\nd,NA\ne,-1\n")
    records, _ = read(path, labels=("-1", "1", "none", "NA"))
    assert [label for _, label in records] == [1, 1, 2, 3, 0]


def test_a_stray_quote_affects_only_its_own_row(write):
    path = write('text,label\n"Ouch,critical\n"two\nlines",normal\n"Said "no"","normal"\n')
    records, notes = read(path)
    assert records == [('"Ouch', 1), ("two\nlines", 0), ('Said "no"', 0)]
    assert "2 rows (first: row 2) had a stray double quote" in notes


def test_group_values_are_respelled_but_not_parsed(write):
    ids = ["17", "17.0", " 17", "1e5", "100000", "12345678901234567890", "12345678901234567891"]
    path = write("id,text,label\n" + "".join(f"{value},a,normal\n" for value in ids))
    assert read_rows(source_of(path, group="id")).groups == ["17"] * 3 + ids[3:]


@pytest.mark.parametrize(
    "value", ["", " ", "NaN", "NULL", "#N/A", "#DIV/0!", "1.23457E+15", "1.2345678901234568E16"]
)
def test_a_lost_group_value_is_refused(write, value):
    with pytest.raises(InputError, match=r"row 2, column 'id': .* belongs to no unit"):
        read(write(f"id,text,label\n{value},a,normal\n"), group="id")


def ids_from(write, form, ids):
    """The groups read from a column of `ids`, which is an Arrow array."""
    table = pa.table({"id": ids, "text": ["a"] * len(ids), "label": ["normal"] * len(ids)})
    frames = {
        "numpy": table.to_pandas,
        "arrow": lambda: table.to_pandas(types_mapper=pd.ArrowDtype),
        "category": lambda: table.to_pandas().astype({"id": "category"}),
        "index": lambda: table.to_pandas().set_index("id"),
    }
    files = {
        "parquet": lambda: parquet(**dict(zip(table.column_names, table.columns, strict=True))),
        "csv": lambda: table.to_pandas().to_csv(index=False),
        "json": lambda: json.dumps(table.to_pylist()),
        "xlsx": lambda: workbook(notes=[table.column_names, *table.to_pandas().values.tolist()]),
    }
    source = source_of(write(files[form]() if form in files else ""), group="id")
    source.table = frames[form]() if form in frames else None
    return read_rows(source).groups


TYPED = ["numpy", "arrow", "category", "index", "parquet"]


@pytest.mark.parametrize(
    ("form", "kind", "first_rounded"),
    [
        *((form, "float64", 2**53) for form in (*TYPED, "csv", "json")),
        *((form, "float32", 2**24) for form in TYPED),
        ("xlsx", "float64", 10**15),
        ("xlsx", "int64", 10**15),
    ],
)
def test_ids_are_refused_from_where_their_type_rounds_them(write, form, kind, first_rounded):
    exact = [7, first_rounded - 1]
    assert ids_from(write, form, pa.array(exact).cast(kind)) == list(map(str, exact))
    for id in (first_rounded, -first_rounded, 10**16, 12345678901234567):
        with pytest.raises(InputError, match=r"column 'id': .* rounded id"):
            ids_from(write, form, pa.array([7, id]).cast(kind, safe=False))


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        *((form, pa.int64()) for form in (*TYPED, "csv", "json")),
        *((form, pa.string()) for form in (*TYPED, "csv", "json", "xlsx")),
        *((form, pa.decimal128(38, 10)) for form in TYPED),
    ],
)
def test_long_ids_that_are_exact_stay_apart(write, form, kind):
    ids = [12345678901234567, 12345678901234568]
    assert ids_from(write, form, pa.array(ids).cast(kind)) == list(map(str, ids))


def test_typed_cells(write):
    columns = {"text": [b"a", None, b"b"], "label": pa.array([1.0, 0.0, 0.0]).dictionary_encode()}
    assert read(write(parquet(**columns)), labels=("0", "1"))[0] == [("a", 1), ("b", 0)]
    path = write('{"text": "cut \\ud83d", "label": true}')
    assert read(path, labels=("false", "true"))[0] == [("cut ?", 1)]


def test_the_sheet_with_the_columns_is_read(write):
    table = [("text", "label"), ("a", "normal")]
    records, notes = read(write(workbook(about=[("Read me",)], ward=table)))
    assert records == [("a", 0)]
    assert "only sheet 'ward'" in notes
    with pytest.raises(InputError, match="sheets 'ward' and 'icu' both"):
        read(write(workbook(ward=table, icu=table)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no records"),
        ("text,label\n", "holds no records"),
        ("texts,label\na,normal\n", "no column 'text'. Did you mean 'texts'"),
        ("a,normal\n", "first row looks like a record"),
        ("text,Text,label\na,b,normal\n", "columns 1 and 2 are both named"),
        ("text,label\na,normal\nb,critcal\n", "row 3, column 'label'.*Did you mean 'critical'"),
        ("text,label\na,\n", "row 2, column 'label': the label is missing"),
        ("label,text\nnormal,broken\nin two\n", "row 3, column 'label'"),
        ("text,label\na, b,normal\n", "row 2: there are 3 cells, but 2 columns"),
        ('text,label\n"a,normal\nb",critical\n', "row 2: a double quote opens here"),
        ("label,text\n" + 'normal,a","b\n' * 5000, "too many double quotes"),
        ('{"text": "a", "label": "normal"}\n{"text"', "row 2: this is not one JSON object"),
        (
            '[{"text": "a", "label": "normal"}, {"text"',
            "row 1: this is not valid JSON.*character 43",
        ),
        ('[{"text": "a", "label": "normal"}] []', "row 1: .*Extra data"),
        ('[{"text": "a", "label": "normal"}, "b"]', "row 2: this is not one JSON object"),
        ('{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "'train' and 'test' both hold"),
        ('{"text": ["a", "b"], "label": ["normal"]}', "columns differ in length"),
        ('{"columns": ["text", "label"], "data": [["a"]]}', "row 1: this has 1 values for 2"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"text": ["a"], "label": "normal"}', "row 1, column 'text': this is a list"),
        ('{"text": "a", "text": "b", "label": "normal"}', "appears twice"),
        (f"text,label\n{'a' * 1_000_001},normal\n", "more than 1,000,000 characters"),
        (gzip.compress(CLEAN.encode(), mtime=0), "not a table of text"),
        (bytes(range(256)) * 8, "not a table of text"),
        (b"PAR1 and no more", "Parquet file is damaged"),
        (b"PK\x03\x04 and no more", "damaged workbook"),
        (b"\xd0\xcf\x11\xe0", "old or password-protected"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_read_is_named(write, content, message):
    with pytest.raises(InputError, match=rf"notes\.csv.*{message}"):
        read(write(content))


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"label": "3"}, "no column 3"), ({"label": "1"}, "must name different columns")],
)
def test_wrong_column_numbers(write, columns, message):
    with pytest.raises(InputError, match=message):
        read(write(CLEAN), **columns)


@pytest.mark.parametrize("top", ["", "label,text\n"])
def test_errors_do_not_quote_a_text(write, top):
    with pytest.raises(InputError) as error:
        read(write(f"{top}Ada Byron has a rare disease,other\n"))
    assert "Byron" not in str(error.value)


def test_missing_file_and_folder(write, tmp_path):
    write(CLEAN)
    with pytest.raises(InputError, match="no such file") as error:
        read(tmp_path / "public_notes.csv")
    assert "notes.csv" not in str(error.value).replace("public_notes.csv", "")
    with pytest.raises(InputError, match="is a folder"):
        read(tmp_path)


@pytest.mark.parametrize(("limit", "value"), [("MAX_FILE_BYTES", 10), ("MAX_ROWS", 1)])
def test_limits(write, monkeypatch, limit, value):
    monkeypatch.setattr(f"fedml_ops.tables.reading.{limit}", value)
    with pytest.raises(InputError, match="which is the limit"):
        read(write(CLEAN))


CITATIONS = {"Background": 867, "Uses": 317, "CompareOrContrast": 305}
CITATIONS |= {"Motivation": 76, "Extends": 63, "Future": 60}


@pytest.mark.parametrize(
    ("name", "text", "label", "counts"),
    [
        ("spam.csv", "v2", "v1", {"ham": 4825, "spam": 747}),
        ("sms.tsv", "2", "1", {"ham": 4827, "spam": 747}),
        ("test1326itemPOLARITY.csv", "3", "2", {"neutral": 508, "positive": 458, "negative": 360}),
        (
            "dataset_tweet_sentimen_tayangan_tv.csv",
            "Text Tweet",
            "Sentiment",
            {"positive": 200, "negative": 200},
        ),
        ("oracle.xlsx", "1", "2", {"0": 1202, "-1": 398}),
        ("citation_intent_train.jsonl", "text", "label", CITATIONS),
    ],
)
def test_real_files(shared, name, text, label, counts):
    labels = tuple(counts)
    path, encoding = shared / "data/messy" / name, "cp1252" if name == "spam.csv" else None
    records, _ = read(path, text=(text,), label=label, labels=labels, encoding=encoding)
    assert Counter(labels[position] for _, position in records) == counts


def test_spilled_texts_of_a_real_file_are_whole(shared):
    path = shared / "data/messy/spam.csv"
    records, notes = read(path, text=("v2",), label="v1", labels=("ham", "spam"), encoding="cp1252")
    with path.open(encoding="cp1252") as file:
        whole = [",".join(row[1:]).strip(", ") for row in csv.reader(file)][1:]
    assert [text.strip(", ") for text, _ in records] == whole
    assert "50 rows" in notes
