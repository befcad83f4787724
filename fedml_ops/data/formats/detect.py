"""Chooses a file's reader by its content, since names such as `train.txt` say little."""

import re
from collections.abc import Iterator
from itertools import islice

from fedml_ops.data.formats.decoding import read_lines
from fedml_ops.data.formats.delimited import read_delimited
from fedml_ops.data.formats.jsonl import array_items, read_jsonl
from fedml_ops.data.formats.source import Row, Source
from fedml_ops.data.limits import MAX_FILE_BYTES, MAX_ROWS, too_large
from fedml_ops.data.spelling import suggestion

_JSON_OBJECT = re.compile(r'\s*\[?\s*\{\s*("|$)')


def read_cells(source: Source) -> Iterator[Row]:
    """The cells of `source.columns` in each row of the file.

    Where no label is wanted, a `.txt` file holds one text a line.

    Raises:
        InputError: if the file is absent, unreadable, past a limit, or without those columns.
    """
    try:
        _check_file(source)
        for count, row in enumerate(_open(source)):
            if count == MAX_ROWS:
                raise source.error(too_large(f"{MAX_ROWS:,} rows"))
            yield row
    except OSError as error:
        reason = error.strerror or "it is damaged, or in a format that is not supported"
        raise source.error(f"the file cannot be read: {reason}.") from error


def _check_file(source: Source) -> None:
    path = source.path
    if not path.exists():
        others = [other.name for other in path.parent.glob("*")]
        raise source.error(f"there is no such file.{suggestion(path.name, others)}")
    if not path.is_file():
        kind = "a folder" if path.is_dir() else "a pipe or a device"
        raise source.error(f"this is {kind}. Name each file to read.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise source.error(too_large())


def _open(source: Source) -> Iterator[Row]:
    with source.path.open("rb") as file:
        signature = file.read(4)
    if signature == b"PAR1":
        from fedml_ops.data.formats.parquet import read_parquet

        source.form.append("Parquet")
        return read_parquet(source)
    if signature == b"PK\x03\x04":
        from fedml_ops.data.formats.xlsx import read_xlsx

        source.form.append("xlsx")
        return read_xlsx(source)
    if signature == b"\xd0\xcf\x11\xe0":
        raise source.error("this is an old or password-protected workbook. Save it as plain xlsx.")
    return _open_text(source, read_lines(source))


def _open_text(source: Source, lines: list[str]) -> Iterator[Row]:
    suffix = source.path.suffix.lower()
    first = "".join(line[:100] for line in islice(filter(str.strip, lines), 2))
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_OBJECT.match(first):
        if first.lstrip().startswith("["):
            source.form.append("JSON")
            return read_jsonl(source, array_items(source, "".join(lines)))
        source.form.append("JSON Lines")
        return read_jsonl(source, lines)
    if suffix == ".txt" and source.label is None:
        if len(source.text) > 1:
            raise source.error("one text a line cannot hold pairs. Use a table of two columns.")
        source.form.append("text, one a line")
        source.header = ["text"] if source.whole_rows else []
        return (
            (number, [line.removesuffix("\n")] * (1 + source.whole_rows))
            for number, line in enumerate(lines, start=1)
            if line.strip()
        )
    return read_delimited(source, lines)
