"""The declared list of labels, and how cells are matched with it."""

import json
from collections.abc import Iterable, Sequence

from fedml_ops.errors import InputError
from fedml_ops.spelling import is_name, label_key, quoted, suggestion
from fedml_ops.tables.limits import MAX_LABELS


def index_labels(labels: Sequence[str]) -> dict[str, int]:
    """Each label's position, by its canonical spelling.

    Raises:
        InputError: if there are too few or too many labels, or one is blank or repeated.
    """
    if not 2 <= len(labels) <= MAX_LABELS:
        raise InputError(f"data.labels must list 2 to {MAX_LABELS:,} labels, not {len(labels):,}.")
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


def unknown_label(cell: str, labels: Sequence[str]) -> str:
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
        if len(found) > MAX_LABELS:
            break
    names = [found[spelling] for spelling in sorted(found) if is_name(found[spelling])]
    if not names or len(names) < len(found) or len(found) > MAX_LABELS:
        return (
            f"{problem}. The values in the label column are too many or too long to list: "
            "check that data.label names the right column."
        )
    listed = json.dumps(names, ensure_ascii=False)
    return f"{problem}. To use those in your files, add this under `data`:\n  labels: {listed}"
