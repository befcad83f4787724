"""Reads one file into checked rows."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import canonical, column_key, fold, quoted
from fedml_ops.config.data import DataConfig, RecordKeys
from fedml_ops.serving.chats import MOST_CHARACTERS, EmptyChatError
from fedml_ops.tables.grid import NoSuchColumnError
from fedml_ops.tables.reading import read_cells
from fedml_ops.tables.records import Text
from fedml_ops.tables.source import Source
from fedml_ops.tasks import Task
from fedml_ops.tasks.base import Label, LabelError, Labels, RecordFormat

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
    markup: dict[str, Any] = {"aliases": config.aliases, "offsets": config.offsets}
    table = config.table(path)
    return Source(path, config.text, encoding=config.encoding, table=table, **markup, **columns)


def for_task(source: Source, task: Task) -> Source:
    """Spans are lists, and point into the text as it is stored."""
    return replace(source, verbatim=True, holds_json=True) if task.tags_words else source


def read_labelled(
    source: Source, task: Task, label: str | tuple[str, ...], separator: str | None
) -> tuple[Source, Examples]:
    """From the first of the task's label columns that the file has. Returns the source as read."""
    source, faults = for_task(source, task), []
    for first, *more in task.label_columns(label, source.labels):
        attempt = replace(source, label=first, more_labels=tuple(more), label_key=task.column_key)
        try:
            rows = read_rows(attempt, task, separator)
            _note_unread_columns(attempt, task)
            return attempt, rows
        except NoSuchColumnError as error:
            faults.append(error)
    others = " Nor is there a 0/1 column for every one of data.labels."
    others = others if len(faults) > 1 and not task.tags_words else ""
    for format in task.record_formats if label == task.column_key else ():
        known = (" with ".join(filter(None, (f.prompt, f.label))) for f in task.record_formats)
        others = f" Nor is it a chat file, which has one of: {', '.join(known)}."
        if not format.label or source.text in (RecordKeys().text, (format.prompt,)):
            with suppress(NoSuchColumnError):
                attempt = whole_records(
                    source, format.prompt, format.label, optional=format.optional
                )
                return attempt, _read_whole_records(attempt, task, format)
    raise InputError(f"{faults[0]}{others}")


def _note_unread_columns(source: Source, task: Task) -> None:
    """Those that belong to the columns that were named, in a known kind of file."""
    read, present = ({*map(column_key, names)} for names in (source.columns, source.names))
    for format in (f for f in task.record_formats if f.prompt in read and f.label in present):
        for column in (c for c in format.optional if column_key(c) in present - read):
            fix = "to read the whole record, leave out data.text and data.target"
            source.note(f"the model does not see its column {column!r}; {fix}")


def whole_records(source: Source, *columns: str | None, optional: Sequence[str]) -> Source:
    """For `columns`, and those of `optional` that the file has. Raises `NoSuchColumnError`."""
    first, *more = filter(None, columns)
    trial = replace(source, text=(), label=first, more_labels=tuple(more), holds_json=True)
    next(read_cells(trial), None)
    present = {*map(column_key, trial.names)} - {column_key(source.group or "")}
    return replace(trial, more_labels=(*more, *(c for c in optional if column_key(c) in present)))


def parse_record(source: Source, format: RecordFormat, number: int, cells: Sequence[str]) -> Text:
    """Nothing, for a row with an empty text."""
    by_column = dict(zip((source.label or "", *source.more_labels), cells, strict=False))
    try:
        return format.parse(by_column, partial(source.note, row=number))
    except EmptyChatError:
        return ()
    except ValueError as error:
        raise source.error(str(error), number) from None


def _read_whole_records(source: Source, task: Task, format: RecordFormat) -> Examples:
    rows = Examples(task=task)
    for number, cells in read_cells(source):
        if not (record := parse_record(source, format, number, cells)):
            source.note("left out for an empty text", number)
        elif example := task.example(record, partial(source.note, row=number)):
            rows.texts.append(example[0])
            rows.labels.append(example[1])
            rows.groups += [_group(source, number, cells[-1])] if source.group else []
    if not rows.texts:
        raise source.error("the file holds no prompt with a reply to learn.")
    rows.form = " ".join(source.form)
    return rows


def read_rows(source: Source, task: Task | None = None, separator: str | None = None) -> Examples:
    """Every row of `source` that has its text. The others are counted in `source.notes()`.

    Raises:
        InputError: if the file cannot be read or has no record, a label is not one of
            `source.labels`, a group value is missing, or a text is too long.
    """
    rows, width, number = Examples(task=task, classes=len(source.labels)), len(source.text), 0
    columns = source.label_columns if task else ()
    first_labels: dict[Text, Label] = {}
    if task and columns:
        read = task.label_reader(source, separator, lambda event: source.note(event, number))

    def label(cells: Sequence[str], text: Text) -> Label:
        try:
            return read(cells[width : width + len(columns)], text)
        except LabelError as error:
            raise source.error(str(error), number, columns[error.column]) from None

    for number, cells in read_cells(source):
        text = task.text_of(cells[:width]) if task else tuple(map(str.strip, cells[:width]))
        if not all(text):
            # Half of a row that was broken in two has no text either, but must not pass.
            if columns and cells[width].strip():
                label(cells, text)
            source.note("left out for an empty text", number)
            continue
        own = [cell.strip() for cell in cells[: width + len(columns)]]
        if max(map(len, own)) > MOST_CHARACTERS:
            raise source.error(
                f"the text has more than {MOST_CHARACTERS:,} characters, which is the limit. "
                "Shorten it, or look for a double quote that is closed too late.",
                number,
                source.columns[own.index(max(own, key=len))],
            )
        rows.texts.append(text)
        if columns:
            rows.labels.append(label(cells, text))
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


def label_names(config: DataConfig, paths: Sequence[Path], task: Task) -> Iterator[str]:
    """Those in the label column of `paths`, unchecked; or the names of the label columns."""
    if not isinstance(config.label, str):
        yield from config.label
        return
    for path in paths:
        for _, cells in read_cells(for_task(source_of(config, path, label=config.label), task)):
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
