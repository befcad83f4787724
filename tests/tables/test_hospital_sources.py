"""Notes from a SQL query, and from a FHIR export."""

import base64
import json
import sqlite3

import pandas as pd
import pytest
import sqlalchemy as sa

import fedml_ops
from fedml_ops import InputError
from tests.support import SIGNS, note_rows, write_yaml

SELECT = (
    "SELECT person_id, note_text AS text, note_title AS label FROM note WHERE note_text LIKE '%'"
)
DATA = {"labels": list(SIGNS), "group": "person_id"}


def filled(url):
    notes = pd.DataFrame(note_rows(40), columns=["person_id", "note_text", "note_title"])
    notes.to_sql("note", sa.create_engine(url, poolclass=sa.NullPool), index=False)
    return url


def check(url, query=SELECT):
    return fedml_ops.check({"data": DATA | {"files": {"url": url, "query": query}}})


def test_a_query_is_a_file_beside_its_pipeline(tmp_path):
    filled(f"sqlite:///{tmp_path / 'omop 1.db'}")
    data = DATA | {"sites": {"north": {"url": "sqlite:///omop 1.db", "query": SELECT + " " * 5000}}}
    reading = fedml_ops.check(write_yaml(tmp_path / "p.yaml", {"data": data}), show=1)
    assert (reading.rows, reading.files[0].form) == (40, "SQL")
    assert reading.files[0].first_rows[0] == next(note_rows(40))[1:]


def test_sqlite_is_neither_changed_nor_created(tmp_path):
    url = filled(f"sqlite:///{tmp_path / 'omop.db'}")
    for query in ("DELETE FROM note RETURNING *", "DROP TABLE note"):
        with pytest.raises(InputError, match="readonly database"):
            check(url, query)
    assert sqlite3.connect(tmp_path / "omop.db").execute(
        "SELECT count(*) FROM note"
    ).fetchone() == (40,)
    with pytest.raises(InputError, match="unable to open"):
        check(url + "x")
    assert not (tmp_path / "omop.dbx").exists()


def test_postgresql_is_read_only_and_its_password_and_query_are_never_stored(
    postgres_url, quick, tmp_path, monkeypatch
):
    secret = sa.make_url(filled(postgres_url)).password
    url = postgres_url.replace(secret, "${NOTES_PASSWORD}").replace("+psycopg", "")
    with pytest.raises(InputError, match=r"environment variable NOTES_PASSWORD. Set it"):
        check(url)
    monkeypatch.setenv("NOTES_PASSWORD", secret)
    with sa.create_engine(postgres_url, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql("CREATE SEQUENCE counter")
    with pytest.raises(InputError, match="read-only transaction"):
        check(url, SELECT + " AND nextval('counter') > 0")
    files = [{"url": url, "query": f"{SELECT} AND note_text <> 'MRN20871'"}]
    quick["data"] = DATA | {"files": files, "partition": {"sites": 1}}
    fedml_ops.run(quick)
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"${NOTES_PASSWORD}" in stored
    assert secret.encode() not in stored
    assert b"MRN20871" not in stored
    with pytest.raises(InputError, match=r"query of data\.files>: a logged pipeline lacks"):
        fedml_ops.check(next(tmp_path.rglob("pipeline.yaml")))


def test_predict_never_writes_over_its_input(call, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    url, note = filled(f"sqlite:///{tmp_path / 'omop.db'}"), tmp_path / "1.txt"
    note.write_text("calm")
    for *given, output in (
        (url, "--query", SELECT, tmp_path / "omop.db"),
        ("~/1.txt", note),
        (tmp_path, note),
    ):
        assert "would overwrite" in call("predict", "any", *given, "--output", output)[2]


@pytest.mark.parametrize(
    "url",
    ["postgresql://me:hunter2@db/omop", "mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Dhunter2"],
)
def test_a_password_in_a_url_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="holds a password") as refusal:
        check(url)
    assert "hunter2" not in str(refusal.value)


def reference(number, text, charset="utf-8", kind="text/plain", **more):
    data = base64.b64encode(text.encode(charset)).decode()
    resource = {
        "resourceType": "DocumentReference",
        "status": "superseded",
        "subject": {"reference": f"Patient/{number}"},
        "type": {"coding": [{"display": "normal"}]},
        "content": [{"attachment": {"contentType": f"{kind}; charset={charset}", "data": data}}],
    }
    return json.dumps(resource | more) + "\n"


def test_fhir_notes_are_decoded_and_those_left_out_are_counted(write):
    lines = [reference(1, "Zoë\r\nis calm"), reference(2, "Zoë is well", "iso-8859-1")]
    lines += [
        reference(3, "x", status="entered-in-error"),
        reference(4, "x", kind="application/pdf"),
    ]
    data = {"sites": {"a": write("".join(lines), "a.ndjson")}, "label": "type", "validation": 0}
    data["labels"] = list(SIGNS)
    with pytest.raises(InputError, match="Add `group: patient`"):
        fedml_ops.check({"data": data})
    reading = fedml_ops.check({"data": data | {"group": "patient"}}, show=4)
    assert reading.files[0].first_rows == (("Zoë\nis calm", "normal"), ("Zoë is well", "normal"))
    assert "(row 3) left out as entered in error" in reading.notes[0]
    assert "(row 4) left out, for having no text/plain" in reading.notes[1]
    write(reference(1, "x", content=[{}]), "a.ndjson")
    with pytest.raises(InputError, match="row 1: this is damaged"):
        fedml_ops.check({"data": data})
    write('{"resourceType": "Observation", "text": "calm", "type": "normal"}', "a.ndjson")
    assert fedml_ops.check({"data": data}).rows == 1
