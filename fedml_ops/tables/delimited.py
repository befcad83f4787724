"""CSV, TSV and their kin."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import column_key
from fedml_ops.tables.grid import HEAD_ROWS, filled, find_layout, read_grid, wanted_names
from fedml_ops.tables.source import MAX_FILE_BYTES, MAX_LINE_CHARACTERS, Row, Source

SEPARATORS = "\t;|,"
"""Rarest in prose first, which settles a tie."""


def read_delimited(source: Source, lines: Sequence[str]) -> Iterator[Row]:
    earlier = csv.field_size_limit(MAX_FILE_BYTES - 1)  # The limit is one for the whole process.
    try:
        yield from _rows(source, lines)
    finally:
        csv.field_size_limit(earlier)


def _rows(source: Source, lines: Sequence[str]) -> Iterator[Row]:
    if len(longest := max(lines, key=len, default="")) > MAX_LINE_CHARACTERS:
        raise source.error(
            f"the line has more than {MAX_LINE_CHARACTERS:,} characters, which is the limit. "
            "Check that this is a table, with one record a row.",
            lines.index(longest) + 1,
        )
    head = list(islice(filter(str.strip, lines), HEAD_ROWS))
    separator = max(SEPARATORS, key=lambda candidate: _fit(source, head, candidate))
    source.form.append(f"text, separated by {separator!r}")
    if separator == "\t" and not _is_well_quoted(lines, separator):
        source.note("its double quotes do not pair up, so they were all read as text")
        rows: Iterator[Row] = enumerate((_split(line, separator) for line in lines), start=1)
    else:
        rows = _parse(source, lines, separator)
    return read_grid(source, rows, separator)


def _fit(source: Source, head: Sequence[str], separator: str) -> tuple[int, int, int]:
    """How well `separator` suits the file: names found, labels found, rows of equal width."""
    rows = list(filled(enumerate(csv.reader(head, delimiter=separator, skipinitialspace=True))))
    loose = [_split(line.replace('"', ""), separator) for line in head]
    names = wanted_names(source)
    named = max((len(names.intersection(map(column_key, cells))) for cells in loose), default=0)
    labelled = 0
    if source.label is not None:
        with suppress(InputError):
            at = find_layout(source, rows).positions[len(source.text)]
            labelled = sum(at < len(cells) and source.is_label(cells[at]) for _, cells in rows)
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return named, labelled, max(widths.values(), default=0)


def _is_padded(lines: Sequence[str], separator: str) -> bool:
    """Whether a space stands between the separators and their quotes, as in `a, "b"`."""
    spaced = all(f"{separator} " in line for line in lines[:HEAD_ROWS] if separator in line)
    return spaced and any(f'{separator} "' in line for line in lines)


def _is_well_quoted(lines: Sequence[str], separator: str) -> bool:
    try:
        for _ in csv.reader(lines, delimiter=separator, strict=True):
            pass
    except csv.Error:
        return False
    return True


def _parse(source: Source, lines: Sequence[str], separator: str) -> Iterator[Row]:
    """Rows by RFC 4180. A line that breaks its rules is split at every separator."""
    padded = _is_padded(lines, separator)
    done = wasted = 0
    while done < len(lines):
        start = done
        rest = map(lines.__getitem__, range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=padded, strict=True)
        try:
            for cells in reader:
                first, done = done, start + reader.line_num
                if done - first > 1:
                    _refuse_swallowed_rows(source, lines[first:done], first + 1, separator)
                yield first + 1, cells
        except csv.Error:
            wasted += start + reader.line_num - done
            done += 1
            if wasted > 10 * len(lines):
                raise source.error(
                    "too many double quotes are never closed. Save the file again as CSV.", done
                ) from None
            source.note("had a stray double quote, which was read as text", done)
            yield done, [_unquoted(cell) for cell in _split(lines[done - 1], separator)]


def _refuse_swallowed_rows(source: Source, lines: Sequence[str], row: int, separator: str) -> None:
    """Two stray quotes can pass for one text of many lines, each of which is really a record."""
    split = (_split(line, separator) for line in lines if line.strip())
    if all(len(cells) > 1 and any(map(source.is_label, cells)) for cells in split):
        raise source.error(
            f"a double quote opens here and closes in row {row + len(lines) - 1}, but each line "
            "between has its own label. Remove the quotes, or quote each text and double them.",
            row,
        )


def _unquoted(cell: str) -> str:
    inner = cell.strip()
    return inner[1:-1] if len(inner) > 1 and inner[0] == inner[-1] == '"' else cell


def _split(line: str, separator: str) -> list[str]:
    return line.rstrip("\r\n").split(separator)
