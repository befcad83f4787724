"""Finds the wanted columns among a header's names."""

from collections.abc import Sequence

from fedml_ops.errors import InputError
from fedml_ops.spelling import column_key, fold, quoted, suggestion
from fedml_ops.tables.source import Source


class NoSuchColumnError(InputError):
    pass


def _number(column: str) -> int | None:
    """The number that `column` spells, or None if it is a name."""
    digits = column.strip()
    return int(digits) if digits.isdecimal() and len(digits) < 10 else None


def wanted_names(source: Source) -> set[str]:
    """The keys of the columns that are not given by number."""
    return {column_key(column) for column in source.columns if _number(column) is None}


def locate(source: Source, header: Sequence[str]) -> list[int]:
    """The position of each of `source.columns`, whatever the case and spacing of the header.

    Raises:
        InputError: if a column is absent, is in the header twice, or is wanted for two purposes.
    """
    source.names = header
    positions = [_position(source, header, column) for column in source.columns]
    if len(set(positions)) < len(positions):
        raise source.error(
            f"data.text, data.{source.label_key} and data.group must name different columns."
        )
    return positions


def _position(source: Source, header: Sequence[str], column: str) -> int:
    number = _number(column)
    if number is not None:
        if not 1 <= number <= len(header):
            raise source.error(f"there is no column {number}. They run from 1 to {len(header)}.")
        return number - 1
    matches = [at for at, name in enumerate(header) if fold(name) == fold(column)]
    matches = matches or [at for at, n in enumerate(header) if column_key(n) == column_key(column)]
    if not matches:
        raise source.error(_absent(source, header, column), kind=NoSuchColumnError)
    if len(matches) > 1:
        raise source.error(
            f"columns {matches[0] + 1} and {matches[1] + 1} are both named {column!r}. "
            "Rename one, or give the column by its number."
        )
    return matches[0]


def _absent(source: Source, header: Sequence[str], column: str) -> str:
    key = (
        "text" if column in source.text else "group" if column == source.group else source.label_key
    )
    if key == "label" and sum(map(source.is_label, header)) == len(source.labels) > 1:
        return (
            f"there is no column {column!r}, but one for each label. If a record can have several "
            "labels, set `task: multilabel`."
        )
    if any(map(source.is_label, header)):
        return (
            f"there is no column {column!r}, and the first row looks like a record. "
            f"Add a header, or set data.{key} to the column's number, counted from 1."
        )
    names = [name for name in header if name.strip()]
    unused = [name for name in names if column_key(name) not in wanted_names(source)]
    return (
        f"there is no column {column!r}.{suggestion(column, unused)} Set data.{key} to one of "
        f"{', '.join(map(quoted, names[:30]))}, or to a column's number, counted from 1."
    )
