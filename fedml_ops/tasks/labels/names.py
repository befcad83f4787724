"""The declared list of labels, and how cells are matched with it."""

import json
import re
from collections.abc import Iterable, Sequence

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import NameList, is_name, label_key, quoted, suggestion
from fedml_ops.config.data import MOST_LABELS
from fedml_ops.tasks.base import LabelError

_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,;|][^,;|]*)""")


def index_labels(labels: Sequence[str], fewest: int = 2) -> dict[str, int]:
    """Each label's position, by its canonical spelling.

    Raises:
        InputError: if there are too few or too many labels, or one is blank or repeated.
    """
    if not fewest <= len(labels) <= MOST_LABELS:
        raise InputError(
            f"data.labels must list {fewest} to {MOST_LABELS:,} labels, not {len(labels):,}."
        )
    index: dict[str, int] = {}
    for position, label in enumerate(labels):
        spelling = label_key(label)
        if not spelling:
            raise InputError(f"data.labels: label {position + 1} is blank. Name it or remove it.")
        if index.setdefault(spelling, position) != position:
            raise InputError(
                f"data.labels: {labels[index[spelling]]!r} and {label!r} are the same label, since "
                "case, spaces and a zero fraction are ignored. Remove one."
            )
    return index


class LabelMatcher:
    def __init__(self, labels: Sequence[str], separator: str | None = None) -> None:
        self._labels, self.separator = labels, separator
        self._positions = index_labels(labels)
        """It learns each new spelling."""

    def knows(self, name: str) -> bool:
        return name in self._positions or label_key(name) in self._positions

    def position(self, name: str) -> int:
        if name not in self._positions:
            if not self.knows(name):
                raise LabelError(_unknown_label(name, self._labels))
            self._positions[name] = self._positions[label_key(name)]
        return self._positions[name]


def split_names(cell: str, separator: str | None) -> list[str]:
    """Of a list, of a list as JSON or Python prints it, or of names with separators between."""
    if isinstance(cell, NameList):
        names = cell.names
    elif (cell := cell.strip())[:1] + cell[-1:] in ("[]", "()", "{}"):
        names = ["".join(item) for item in _ITEM.findall(cell[1:-1])]
    else:
        names = cell.split(separator) if separator else re.split("[;|]", cell)
    return [name.strip() for name in names if name.strip()]


def _unknown_label(cell: str, labels: Sequence[str]) -> str:
    """What is wrong with a cell that matches no label, and the fix."""
    if not cell.strip():
        return "the label is missing. Fill it in or remove the row."
    shown = ", ".join(labels[:20]) + (", ..." if len(labels) > 20 else "")
    return (
        f"{quoted(cell)} is not one of data.labels ({shown}).{suggestion(cell, labels)} "
        "Correct the cell, add the label, or check that data.label names the right column."
    )


def undeclared_labels(cells: Iterable[str]) -> str:
    """The message for a missing `data.labels`, with the labels in `cells` ready to paste."""
    problem = "data.labels is missing. The list is public, so it has to be declared"
    found: dict[str, str] = {}
    for cell in cells:
        if spelling := label_key(cell):
            found.setdefault(spelling, cell.strip())
        if len(found) > MOST_LABELS:
            break
    names = [found[spelling] for spelling in sorted(found) if is_name(found[spelling])]
    if not names or len(names) < len(found) or len(found) > MOST_LABELS:
        return (
            f"{problem}. The values in the label column are too many or too long to list: "
            "check that data.label names the right column."
        )
    if any(len(split_names(name, None)) > 1 for name in names):
        problem += (
            ". Some cells look like lists: for several labels a record, set `task: multilabel`"
        )
    listed = json.dumps(names, ensure_ascii=False)
    return f"{problem}. To use those in your files, add this under `data`:\n  labels: {listed}"
