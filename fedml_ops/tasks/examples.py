"""Reads one file into checked rows."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import canonical, fold, quoted
from fedml_ops.config.data import DataConfig
from fedml_ops.tables.grid import NoSuchColumnError
from fedml_ops.tables.reading import read_cells
from fedml_ops.tables.records import Text
from fedml_ops.tables.source import MAX_TEXT_CHARACTERS, Source
from fedml_ops.tasks import Task
from fedml_ops.tasks.base import Label, LabelError, Labels, RecordFormat
from fedml_ops.tasks.labels import LabelTask

_LOST_ID = re.compile(r"na|n/a|nan|null|none|-?inf|#n/a|#[a-z/0]+[!?]|-?[0-9][.,][0-9]+e\+[0-9]+")
"""What programs write for an absent value or an error, and how spreadsheets round a long id."""
_WHOLE_FLOAT = re.compile(r"[+-]?[0-9]+(\.0+|,00?|[.,][0-9]+e[0-9]+|e\+[0-9]+)")
"""Other ways to write a whole number that was a float. From 2**53 on, floats skip numbers."""


@dataclass
class Examples:
    """Records in file order. `labels` and `groups` are empty where no such column was read."""

    texts: list[Text] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    form: str = ""
    task: Task | None = None
    classes: int = 0

    @property
    def label_array(self) -> Labels:
        return self.task.array(self.labels, self.classes) if self.task else np.zeros(0)

    @classmethod
    def together(cls, parts: Sequence["Examples"]) -> "Examples":
        keys = ("texts", "labels", "groups")
        joined: dict[str, Any] = {k: [x for part in parts for x in getattr(part, k)] for k in keys}
        return replace(parts[0], **joined)

    def where(self, kept: Sequence[bool]) -> "Examples":
        texts, labels = list(compress(self.texts, kept)), list(compress(self.labels, kept))
        return replace(self, texts=texts, labels=labels, groups=list(compress(self.groups, kept)))


def source_of(config: DataConfig, path: Path, **columns: Any) -> Source:
    """One of the files that `config` names, of which its texts and `columns` are wanted."""
    return Source(path, config.text, encoding=config.encoding, table=config.table(path), **columns)


def read_labelled(
    source: Source, task: Task, label: str | tuple[str, ...], separator: str | None
) -> tuple[Source, Examples]:
    """From the first of the task's label columns that the file has. Returns the source as read."""
    faults = []
    for first, *more in task.label_columns(label, source.labels):
        attempt = replace(source, label=first, more_labels=tuple(more), label_key=task.column_key)
        try:
            return attempt, read_rows(attempt, task, separator)
        except NoSuchColumnError as error:
            faults.append(error)
    others = " Nor is there a 0/1 column for every one of data.labels." if len(faults) > 1 else ""
    if (format := task.record_format) and label == task.column_key:
        others = f" For {format.noun}s, name their key {format.column!r}."
        with suppress(NoSuchColumnError):
            attempt = whole_records(source, format)
            return attempt, _read_whole_records(attempt, task, format)
    raise InputError(f"{faults[0]}{others}")


def whole_records(source: Source, format: RecordFormat) -> Source:
    return replace(source, text=(), label=format.column, holds_json=True)


def parse_record(
    source: Source, format: RecordFormat, number: int, cell: str
) -> tuple[Text, str | None]:
    try:
        text, label = format.parse(cell)
        if sum(map(len, (*text, label or ""))) > MAX_TEXT_CHARACTERS:
            limit = f"{MAX_TEXT_CHARACTERS:,} characters"
            raise ValueError(f"the {format.noun} has over {limit}. Shorten it.")
    except ValueError as error:
        raise source.error(str(error), number, format.column) from None
    return text, label


def _read_whole_records(source: Source, task: Task, format: RecordFormat) -> Examples:
    rows = Examples(task=task)
    for number, cells in read_cells(source):
        text, label = parse_record(source, format, number, cells[0])
        if label is None:
            problem = f"the {format.noun} {format.unlabelled}. Add it, or remove the row."
            raise source.error(problem, number, format.column)
        rows.texts.append(text)
        rows.labels.append(label)
        if source.group:
            rows.groups.append(_group(source, number, cells[-1]))
    if not rows.texts:
        raise source.error(f"the file holds no {format.noun}s.")
    rows.form = " ".join(source.form)
    return rows


def read_rows(source: Source, task: Task | None = None, separator: str | None = None) -> Examples:
    """Every row of `source` that has its text. The others are counted in `source.notes()`.

    Raises:
        InputError: if the file cannot be read or has no record, a label is not one of
            `source.labels`, a group value is missing, or a text is too long.
    """
    rows, width, number = Examples(task=task, classes=len(source.labels)), len(source.text), 0
    columns = (source.label, *source.more_labels) if task and source.label else ()
    first_labels: dict[Text, Label] = {}
    if task and columns:
        read = task.label_reader(
            source.labels, separator, columns, lambda event: source.note(event, number)
        )

    def label(cells: Sequence[str]) -> Label:
        try:
            return read(cells[width : width + len(columns)])
        except LabelError as error:
            raise source.error(str(error), number, columns[error.column]) from None

    for number, cells in read_cells(source):
        text = tuple(map(str.strip, cells[:width]))
        if not all(text):
            # Half of a row that was broken in two has no text either, but must not pass.
            if columns and cells[width].strip():
                label(cells)
            source.note("left out for an empty text", number)
            continue
        own = (*text, *cells[width : width + len(columns)])
        if max(map(len, own)) > MAX_TEXT_CHARACTERS:
            raise source.error(
                f"the text has more than {MAX_TEXT_CHARACTERS:,} characters, which is the limit. "
                "Shorten it, or look for a double quote that is closed too late.",
                number,
                source.columns[own.index(max(own, key=len))],
            )
        rows.texts.append(text)
        if columns:
            rows.labels.append(label(cells))
        if source.group:
            rows.groups.append(_group(source, number, cells[-1]))
        if task and columns and task.on_repeats:
            record = (*text, *rows.groups[-1:])
            if first_labels.setdefault(record, rows.labels[-1]) != rows.labels[-1]:
                source.note(task.on_repeats, number)
    if not rows.texts:
        raise source.error("the file holds no records with a text.")
    rows.form = " ".join(source.form)
    return rows


def label_names(config: DataConfig, paths: Sequence[Path], task: LabelTask) -> Iterator[str]:
    """Those in the label column of `paths`, unchecked; or the names of the label columns."""
    if not isinstance(config.label, str):
        yield from config.label
        return
    for path in paths:
        for _, cells in read_cells(source_of(config, path, label=config.label)):
            yield from task.names_in(cells[-1], config.label_separator)


def is_lost_id(cell: str) -> bool:
    written = fold(cell)
    is_rounded = _WHOLE_FLOAT.fullmatch(written) and abs(float(written.replace(",", "."))) >= 2**53
    return bool(is_rounded or _LOST_ID.fullmatch(canonical(cell)))


def _group(source: Source, number: int, cell: str) -> str:
    if (group := canonical(cell)) and not is_lost_id(cell):
        return group
    problem = f"{quoted(cell)} stands for a lost or rounded id" if group else "the group is missing"
    raise source.error(
        f"{problem}, so the row belongs to no unit. Export the ids in full, as text, or remove "
        "the row.",
        number,
        source.group,
    )
