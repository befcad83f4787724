"""Finds the table in a grid of cells: its titles, its header, its columns and its records."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import fmean

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import canonical, column_key, fold, is_name, nearest, quoted, suggestion
from fedml_ops.tables.source import Row, Source

HEAD_ROWS = 200
"""How many rows are looked at to find a file's layout."""


@dataclass(frozen=True)
class GridLayout:
    """Where the records of a grid are."""

    start: int
    """How many rows, titles and header, come before the first record."""
    header: Sequence[str] | None
    positions: list[int]
    width: int
    """Cells past this many belong to no column."""


def filled(rows: Iterable[Row]) -> Iterator[Row]:
    """The rows that are not blank."""
    return (row for row in rows if "".join(row[1]).strip())


def find_layout(source: Source, head: Sequence[Row]) -> GridLayout:
    """The layout of a grid, from its first filled rows.

    The header is the first row that holds the wanted names. Where all columns are given by
    number, there is a header only if the first row's label cannot be a record's.
    """
    if not head:
        raise source.error("the file holds no records.")
    rows = [cells for _, cells in head]
    if names := wanted_names(source):
        top = max(range(len(rows)), key=lambda at: _likeness(rows[at], names))
        if not names & set(map(column_key, rows[top])):
            top = _first_full_row(rows)
    else:
        top = _first_full_row(rows)
        positions = locate(source, [""] * max(map(len, rows)))
        if not _is_header(source, rows[top:], positions):
            widths = (len(cells) for cells in rows[top:] if len(cells) > max(positions))
            return GridLayout(top, None, positions, min(widths, default=max(positions) + 1))
    return GridLayout(top + 1, rows[top], locate(source, rows[top]), len(rows[top]))


def read_grid(source: Source, rows: Iterable[Row], separator: str | None = None) -> Iterator[Row]:
    """The wanted cells of each record.

    With `separator`, the grid came from a text file, where an unquoted separator cuts a text in
    pieces. They are joined again if the text is the last column, and refused otherwise.
    """
    rows = filled(rows)
    head = list(islice(rows, HEAD_ROWS))
    layout = find_layout(source, head)
    _note_rows_above(source, head, layout)
    body = head[layout.start :]
    width = _spill_width(source, layout, body)
    ends_in_text = width - 1 in layout.positions[: len(source.text)]
    kept = range(width if source.whole_rows else 0)
    source.header = [layout.header[at] if layout.header else str(at + 1) for at in kept]
    for number, cells in chain(body, rows):
        if cells == layout.header:
            source.note("skipped as a repeat of the header", number)
            continue
        if len(cells) < width:
            cells = [*cells, *[""] * (width - len(cells))]
        elif separator and len(cells) > width and (used := _used_width(cells)) > width:
            if not ends_in_text:
                raise source.error(
                    f"there are {used} cells, but {width} columns. Put double quotes around "
                    f"a text that contains {separator!r}, and double any quote inside it.",
                    number,
                )
            source.note("had text spilled past the last column, now joined again", number)
            cells = [*cells[: width - 1], separator.join(cells[width - 1 : used])]
        yield number, [cells[position] for position in (*layout.positions, *kept)]


def read_values(
    source: Source, header: Sequence[str], rows: Iterable[tuple[int, Sequence[object]]]
) -> Iterator[Row]:
    """The same, for a format that has types and one header."""
    wanted = locate(source, header)
    source.header = list(header) if source.whole_rows else []
    for number, values in rows:
        yield source.typed_row(number, [values[at] for at in wanted], values[: len(source.header)])


def _likeness(cells: Sequence[str], names: set[str]) -> int:
    return len(names.intersection(map(column_key, cells)))


def _first_full_row(rows: Sequence[Sequence[str]]) -> int:
    """The first row that is not a title: one cell above rows that nearly all fill several."""
    full = [sum(bool(cell.strip()) for cell in cells) > 1 for cells in rows]
    top = full.index(True) if any(full) else 0
    return top if fmean(full[top:]) > 0.75 else 0


def _is_header(source: Source, rows: Sequence[Sequence[str]], positions: list[int]) -> bool:
    """Whether the first row holds names, and in the label column a word that no record could.

    Such a word is not a label, nor a slip for one, nor in any other row.
    """
    first, *others = rows
    if source.label is None or not all(at < len(first) and is_name(first[at]) for at in positions):
        return False
    position = positions[len(source.text)]
    label = canonical(first[position])
    if not any(map(str.isalpha, label)) or nearest(label, source.labels, cutoff=0.8):
        return False
    return not any(
        cells != first and position < len(cells) and canonical(cells[position]) == label
        for cells in others
    )


def _note_rows_above(source: Source, head: Sequence[Row], layout: GridLayout) -> None:
    above = [number for number, _ in head[: layout.start]]
    if layout.header is not None:
        header = above.pop()
        if not wanted_names(source):
            source.note("taken as the header, since it holds no label", header)
    for number in above:
        source.note("skipped as a title above the table", number)


def _spill_width(source: Source, layout: GridLayout, body: Sequence[Row]) -> int:
    """The layout's width, less any unnamed, mostly empty columns that follow a text column.

    A spreadsheet adds such columns when it saves a file whose texts had spilled.
    """
    named = _used_width(layout.header or ())
    if named - 1 != max(layout.positions) or named - 1 not in layout.positions[: len(source.text)]:
        return layout.width
    spilled = sum(_used_width(cells) > named for _, cells in body)
    return named if 2 * spilled <= len(body) else layout.width


def _used_width(cells: Sequence[str]) -> int:
    """The number of cells up to the last that is not blank."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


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
