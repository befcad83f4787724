"""Reads one file into checked rows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

from fedml_ops.config.data import DataConfig
from fedml_ops.spelling import canonical, label_key, quoted
from fedml_ops.tables.limits import MAX_TEXT_CHARACTERS
from fedml_ops.tables.reading import read_cells
from fedml_ops.tables.records import Text
from fedml_ops.tables.source import Source
from fedml_ops.tasks.classify.labels import index_labels, unknown_label

_LOST_ID = re.compile(r"na|n/a|nan|null|none|-?inf|#n/a|#[a-z/0]+[!?]|[0-9][.,][0-9]+e\+[0-9]+")
"""What programs write for an absent value or an error, and how spreadsheets round a long id."""


@dataclass
class Examples:
    """Records in file order. `labels` and `groups` are empty where no such column was read."""

    texts: list[Text] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    form: str = ""

    def extend(self, other: "Examples") -> None:
        self.texts += other.texts
        self.labels += other.labels
        self.groups += other.groups

    def where(self, kept: Sequence[bool]) -> "Examples":
        return Examples(
            list(compress(self.texts, kept)),
            list(compress(self.labels, kept)),
            list(compress(self.groups, kept)),
            self.form,
        )


def source_of(config: DataConfig, path: Path, **columns: Any) -> Source:
    """One of the files that `config` names, of which its texts and `columns` are wanted."""
    return Source(path, config.text, encoding=config.encoding, table=config.table(path), **columns)


def read_rows(source: Source) -> Examples:
    """Every row of `source` that has its text. The others are counted in `source.notes()`.

    Raises:
        InputError: if the file cannot be read or has no record, a label is not one of
            `source.labels`, a group value is missing, or a text is too long.
    """
    rows = Examples()
    width = len(source.text)
    positions = index_labels(source.labels) if source.label else {}
    for number, cells in read_cells(source):
        text = tuple(map(str.strip, cells[:width]))
        if not all(text):
            # Half of a row that was broken in two has no text either, but must not pass.
            if source.label and cells[width].strip():
                _label(source, number, cells[width], positions)
            source.note("left out for an empty text", number)
            continue
        if max(map(len, text)) > MAX_TEXT_CHARACTERS:
            raise source.error(
                f"the text has more than {MAX_TEXT_CHARACTERS:,} characters, which is the limit. "
                "Shorten it, or look for a double quote that is closed too late.",
                number,
                source.text[text.index(max(text, key=len))],
            )
        rows.texts.append(text)
        if source.label:
            rows.labels.append(_label(source, number, cells[width], positions))
        if source.group:
            rows.groups.append(_group(source, number, cells[-1]))
    if not rows.texts:
        raise source.error("the file holds no records with a text.")
    rows.form = " ".join(source.form)
    return rows


def label_cells(config: DataConfig, paths: Sequence[Path]) -> Iterator[str]:
    """The label column of `paths`, unchecked."""
    for path in paths:
        for _, cells in read_cells(source_of(config, path, label=config.label)):
            yield cells[-1]


def _label(source: Source, number: int, cell: str, positions: dict[str, int]) -> int:
    """The position of a cell's label. `positions` learns each new spelling of one."""
    if cell not in positions:
        if label_key(cell) not in positions:
            raise source.error(unknown_label(cell, source.labels), number, source.label)
        positions[cell] = positions[label_key(cell)]
    return positions[cell]


def _group(source: Source, number: int, cell: str) -> str:
    group = canonical(cell)
    if group and not _LOST_ID.fullmatch(group):
        return group
    problem = f"{quoted(cell)} stands for a lost or rounded id" if group else "the group is missing"
    raise source.error(
        f"{problem}, so the row belongs to no unit. Write the id in full, or remove the row.",
        number,
        source.group,
    )
