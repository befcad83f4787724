"""Labels a file with a registered or exported model."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

from fedml_ops.config.data import RecordKeys
from fedml_ops.config.loading import validate
from fedml_ops.errors import InputError
from fedml_ops.registry import files, forms
from fedml_ops.registry.certificate import Certificate
from fedml_ops.registry.locations import opened
from fedml_ops.serving.runtime import COLUMNS
from fedml_ops.tables.reading import read_cells
from fedml_ops.tables.source import Row, Source
from fedml_ops.tracking.spreadsheet import as_text

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Predictions:
    """A file's rows in their order, each followed by its label and its probabilities."""

    columns: tuple[str, ...]
    rows: list[list[Any]]
    """The answers are None where a text is empty."""
    notes: tuple[str, ...]

    def write_csv(self, file: TextIO) -> None:
        """A cell that a spreadsheet would run as a formula gets an apostrophe before it."""
        rows = (map(as_text, row) for row in (self.columns, *self.rows))
        csv.writer(file, lineterminator="\n").writerows(rows)


def predict(
    model: Path | str,
    file: Path | str,
    *,
    text: str | Sequence[str] | None = None,
    encoding: str | None = None,
) -> Predictions:
    """Labels each row of a file in any format that training reads, or each line of a `.txt`.

    The model's files must match its certificate, and none of the code in it is run.

    Args:
        model: `models:/NAME@ALIAS`, `models:/NAME/VERSION`, or a folder that `export` wrote.
        file: The rows to label.
        text: Its text column, or two for pairs, by name or by number from 1. By default the ones
            that the model was trained on, or else `text` and `text_pair`.
        encoding: Of a text file, such as `cp1250`. By default it is told from the bytes.

    Raises:
        InputError: The model, its base model, the file or its column cannot be found.
        RefusedError: One of the model's files was changed.
    """
    encoding = validate(RecordKeys, {"encoding": encoding}, "predict").encoding
    given = (text,) if isinstance(text, str) else tuple(text or ())
    with opened(model) as (folder, _):
        certificate = files.read_certificate(folder)
        sources = _sources(Path(file).expanduser(), given, certificate, folder / files.PAYLOAD)
        source, rows = _first_readable([replace(s, encoding=encoding) for s in sources])
        predictor = forms.load_predictor(folder / files.PAYLOAD)
        answered = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            answers = predictor.answers([cells[: len(source.text)] for _, cells in part])
            for (number, cells), answer in zip(part, answers, strict=True):
                if answer[0] is None:
                    source.note("got no prediction, for an empty text", number)
                answered.append([*cells[len(source.columns) :], *answer])
    columns = list(source.header)
    for name in predictor.outputs:
        while name in columns:
            name = f"new_{name}"
        columns.append(name)
    return Predictions(tuple(columns), answered, tuple(map(_for_predict, source.notes())))


def _sources(
    path: Path, given: tuple[str, ...], certificate: Certificate, payload: Path
) -> Iterator[Source]:
    """The ways in which to try reading the file."""
    trained = forms.trained_columns(payload)
    if given and len(given) != len(trained.text):
        wanted = "pairs: give --text twice" if certificate.pairs else "one text: give --text once"
        raise InputError(f"The model reads {wanted}.")
    if not given and path.suffix.lower() != ".txt" and all(map(str.isdecimal, trained.text)):
        # Among numbered columns, only the label tells a header from a record.
        yield Source(path, trained.text, trained.label, labels=certificate.labels, whole_rows=True)
    for columns in [given] if given else [trained.text, COLUMNS[: len(trained.text)]]:
        yield Source(path, columns, whole_rows=True)


def _first_readable(sources: Sequence[Source]) -> tuple[Source, list[Row]]:
    errors = []
    for source in sources:
        try:
            rows = list(read_cells(source))
            if not source.header:
                raise source.error("the file holds no records.")
            return source, rows
        except InputError as error:
            errors.append(str(error))
    raise InputError(_for_predict(errors[0]))


def _for_predict(message: str) -> str:
    return message.replace("data.text", "--text").replace("data.encoding", "--encoding")
