"""Chooses a file's reader by its content, since names such as `train.txt` say little."""

import io
import re
from collections.abc import Iterator
from itertools import islice

from fedml_ops.common.queries import Query
from fedml_ops.common.text import decode
from fedml_ops.tables import annotations
from fedml_ops.tables.delimited import read_delimited
from fedml_ops.tables.json_records import read_json
from fedml_ops.tables.source import MAX_FILE_BYTES, MAX_ROWS, Row, Source, too_large

_JSON_OBJECT = re.compile(r'\s*\[?\s*\{\s*("|$)')


def read_cells(source: Source) -> Iterator[Row]:
    """The cells of `source.columns` in each row of the file.

    Where no label is wanted, a `.txt` file holds one text a line.

    Raises:
        InputError: if the file is absent, unreadable, past a limit, or without those columns.
    """
    try:
        for count, row in enumerate(_open(source)):
            if count == MAX_ROWS:
                raise source.error(too_large(f"{MAX_ROWS:,} rows"))
            yield row
        for check in source.at_end:
            check()
    except OSError as error:
        reason = error.strerror or "it is damaged, or in a format that is not supported"
        raise source.error(f"the file cannot be read: {reason}.") from error


def _check_file(source: Source) -> None:
    path = source.path
    if not path.exists():
        # A similar name is not suggested: for a public file, it could be that of a private one.
        raise source.error("there is no such file. Correct the path.")
    if not path.is_file():
        kind = "a folder" if path.is_dir() else "a pipe or a device"
        raise source.error(f"this is {kind}. Name each file to read.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise source.error(too_large())


def _open(source: Source) -> Iterator[Row]:
    if isinstance(source.table, Query):
        from fedml_ops.tables.sql import read_query

        return read_query(source, source.table)
    if source.table is not None:
        from fedml_ops.tables.frames import read_frame

        return read_frame(source)
    if source.verbatim and source.path.is_dir():
        return annotations.read_brat(source)
    _check_file(source)
    with source.path.open("rb") as file:
        signature = file.read(4)
    if signature == b"PAR1":
        from fedml_ops.tables.parquet import read_parquet

        source.form.append("Parquet")
        return read_parquet(source)
    if signature == b"PK\x03\x04":
        from fedml_ops.tables.xlsx import read_xlsx

        source.form.append("xlsx")
        return read_xlsx(source)
    if signature == b"\xd0\xcf\x11\xe0":
        raise source.error("this is an old or password-protected workbook. Save it as plain xlsx.")
    if signature.startswith(b"\x1f\x8b"):
        raise source.error("this is not a table of text, but compressed. Unpack it.")
    return _open_text(source, _lines(source))


def _lines(source: Source) -> list[str]:
    """Each ends in a plain line feed, whatever ended it in the file, unless it is `verbatim`."""
    _refuse_many_lines(source)
    try:
        content, encoding = decode(source.path.read_bytes(), source.encoding)
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        problem = f"this is not {source.encoding or error.encoding}"
        fix = (
            "If only this row is damaged, correct it. Otherwise save the file as UTF-8, or set "
            "data.encoding to the file's own, such as cp1252 (Windows in Western Europe and the "
            "Americas), cp1250 (Central Europe), cp1254 (Turkish) or cp1257 (Baltic)."
        )
        if not source.encoding:
            problem += ", and the file's encoding cannot be told for certain"
        raise source.error(f"{problem}. {fix}", row) from None
    except ValueError:
        raise source.error(
            "this is not a table of text. Save it as UTF-8 CSV, TSV, JSON Lines, Parquet or xlsx."
        ) from None
    is_code_page = not (encoding.startswith("utf-") or content.isascii())
    unicode = encoding[:6].upper() if encoding.startswith(("utf-16", "utf-32")) else "UTF-8"
    source.form.append(encoding if is_code_page else unicode)
    if is_code_page and not source.encoding:
        fix = "if that is wrong, set data.encoding or save it as UTF-8"
        source.note(f"not UTF-8, so read as {encoding}; {fix}")
    # Joined files keep their byte-order marks, databases pad with NUL, and DOS appends Ctrl-Z.
    if source.verbatim:
        content = re.sub("(?m)^\ufeff", "", content).rstrip("\0\x1a")
        return io.StringIO(content, newline="").readlines()
    content = content.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
    return io.StringIO(content, newline=None).readlines()


def _refuse_many_lines(source: Source) -> None:
    """Before the file is loaded, since short lines take many times their size in memory."""
    feeds = returns = 0
    with source.path.open("rb") as file:
        while block := file.read(2**20):
            feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
            if max(feeds, returns) > MAX_ROWS + 1:
                raise source.error(too_large(f"{MAX_ROWS:,} lines"))


def _open_text(source: Source, lines: list[str]) -> Iterator[Row]:
    suffix = source.path.suffix.lower()
    first = "".join(line[:100] for line in islice(filter(str.strip, lines), 2))
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_OBJECT.match(first):
        return read_json(source, lines)
    if source.verbatim and (reader := annotations.reader_of(lines)):
        return reader(source, lines)
    if suffix == ".txt" and source.label is None:
        if len(source.text) > 1:
            raise source.error("one text a line cannot hold pairs. Use a table of two columns.")
        source.form.append("text, one a line")
        source.header = ["text"] if source.whole_rows else []
        return (
            (number, [line.rstrip("\r\n")] * (1 + source.whole_rows))
            for number, line in enumerate(lines, start=1)
            if line.strip()
        )
    return read_delimited(source, lines)
