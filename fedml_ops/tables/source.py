"""What every format's reader is given, the limits that it keeps to, and what it yields."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import Counted, NameList, label_key

MAX_FILE_BYTES = 2**31
"""One file, on disk or unpacked."""

MAX_ROWS = 10_000_000
"""One file, or the synthetic cohort. In a text file, every line counts."""

MAX_LINE_CHARACTERS = 10_000_000
"""One line of a CSV or TSV file."""
_LISTS = (list, tuple, set, frozenset, np.ndarray)
Row = tuple[int, Sequence[str]]
"""A row's number, as an editor or a spreadsheet shows it, and its cells."""


def too_large(limit: str = f"{MAX_FILE_BYTES // 2**30} GiB") -> str:
    """The message for a file that is past `limit`."""
    return f"the file holds more than {limit}, which is the limit. Split it or use a part of it."


@dataclass
class Source:
    """A file, the columns wanted from it, and what was noticed while reading it.

    Columns are names, or numbers from 1. `labels` helps to tell records from other rows.
    With `whole_rows`, every cell of a row follows the wanted ones, and reading fills `header`.
    """

    path: Path
    text: tuple[str, ...]
    label: str | None = None
    group: str | None = None
    labels: tuple[str, ...] = ()
    whole_rows: bool = False
    encoding: str | None = None
    table: Any = field(default=None, repr=False)
    """A DataFrame, a Dataset or a `Query` to read, for which `path` is only a name."""
    more_labels: tuple[str, ...] = ()
    """With a column for each label: those after `label`."""
    label_key: str = "label"
    """The key of `data` that gave `label`."""
    holds_json: bool = False
    """The labels' cells may be lists or objects, which a format that has types gives as JSON."""
    verbatim: bool = False
    """Offsets point into the texts, so each keeps every character. Annotation files are read."""
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    offsets: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """These two are as in `RecordKeys`."""
    at_end: list[Callable[[], None]] = field(default_factory=list, init=False)
    """Checks of the whole file, which follow its last row."""
    splits_notes: bool = field(default=False, init=False)
    """Whether it does not say where a note ends, so that each sentence is a row."""
    row_names: dict[int, str] = field(default_factory=dict, init=False)
    """Of a folder: the file that each row came from."""
    header: list[str] = field(default_factory=list, init=False)
    names: Sequence[str] = field(default=(), init=False)
    """Those of all the file's columns."""
    form: list[str] = field(default_factory=list, init=False)
    """What the file turned out to be: its encoding if it is text, then its format."""
    _counts: Counter[str] = field(default_factory=Counter, init=False)
    _first_rows: dict[str, int | None] = field(default_factory=dict, init=False)

    @property
    def columns(self) -> tuple[str, ...]:
        """The wanted columns in the order that readers yield them: texts, label, group."""
        return (*self.text, *filter(None, (self.label, *self.more_labels, self.group)))

    @property
    def label_columns(self) -> tuple[str, ...]:
        return (self.label, *self.more_labels) if self.label else ()

    @cached_property
    def _spellings(self) -> frozenset[str]:
        return frozenset(map(label_key, self.labels))

    def is_label(self, cell: str) -> bool:
        return label_key(cell) in self._spellings

    def error(
        self,
        problem: str,
        row: int | None = None,
        column: str | None = None,
        kind: type[InputError] = InputError,
    ) -> InputError:
        place = str(self.path)
        if row is not None:
            place += f", {self._row(row)}"
        if column is not None:
            place += f", column {column if column.isdecimal() else repr(column)}"
        return kind(f"{place}: {problem}")

    def note(self, event: str, row: int | None = None) -> None:
        """Record what happened to one row, or else to the whole file."""
        self._counts[event] += 1
        self._first_rows.setdefault(event, row)

    def notes(self) -> list[str]:
        """One line for each kind of event."""
        return [f"{self.path}: {self._rows_of(event)}{event}." for event in self._counts]

    def _rows_of(self, event: str) -> str:
        count, first = self._counts[event], self._first_rows[event]
        if first is None:
            return ""
        row, noun = self._row(first), event.noun if isinstance(event, Counted) else "row"
        return f"1 {noun} ({row}) " if count == 1 else f"{count:,} {noun}s (first: {row}) "

    def _row(self, number: int) -> str:
        return self.row_names.get(number, f"row {number}")

    def _cell(self, value: object) -> str:
        return value if self.verbatim and isinstance(value, str) else cell_text(value)

    def typed_row(self, number: int, values: Sequence[object], whole: Sequence[object] = ()) -> Row:
        """The wanted values of a format that has types, as a text file would hold them."""
        cells = []
        for column, value in zip(self.columns, values, strict=True):
            if self.holds_json and column != self.group and isinstance(value, (*_LISTS, dict)):
                cells.append(json.dumps(value, default=_listed))
                continue
            is_list = column == self.label and isinstance(value, _LISTS)
            items = list(cast(Iterable[object], value)) if is_list else [value]
            if any(isinstance(item, (*_LISTS, dict, bytes)) for item in items):
                raise self.error(
                    "this is a list, an object or raw bytes. Store one text or number there. For "
                    "a file of chats, leave out data.text and data.target.",
                    number,
                    column,
                )
            cells.append(NameList.of([*map(cell_text, items)]) if is_list else self._cell(value))
        return number, [*cells, *map(self._cell, whole)]


def _listed(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else None


def cell_text(value: object) -> str:
    """A scalar as text. Null and NaN are empty; the words `NA` and `None` are not."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, float | np.floating):
        return _float_text(value)
    if isinstance(value, Decimal) and value.is_finite() and value == int(value):
        return str(int(value))
    return "" if value is None else str(value)


def _float_text(value: float | np.floating) -> str:
    if math.isnan(value):
        return ""
    if not value.is_integer():
        return str(float(value))
    is_exact = abs(value) < 2 ** (np.finfo(type(value)).nmant + 1)
    return str(int(value)) if is_exact else rounded_text(value)


def rounded_text(number: float | np.floating) -> str:
    """A whole number that may have lost its last digits, as `1.2e+16`, which is no valid id."""
    return np.format_float_scientific(number, trim="0")
