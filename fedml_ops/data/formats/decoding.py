"""Turns a text file's bytes into lines."""

import io
import re

from fedml_ops.data.formats.source import Source

_BINARY = re.compile(r"[\x00-\x08]")
_SAMPLE = 4096


def read_lines(source: Source) -> list[str]:
    """The file's lines, each with a plain line feed whatever ended it.

    Raises:
        InputError: if the file is binary, or its encoding cannot be told.
    """
    content = _decode(source, source.path.read_bytes())
    if _BINARY.search(content, 0, _SAMPLE):
        raise source.error(_NOT_TEXT)
    # Files joined end to end keep their byte-order marks, and DOS tools append Ctrl-Z.
    content = content.replace("\ufeff", "").rstrip("\x1a")
    return io.StringIO(content, newline=None).readlines()


_NOT_TEXT = "this is not a table of text. Save it as UTF-8 CSV, TSV, JSON Lines, Parquet or xlsx."


def _decode(source: Source, data: bytes) -> str:
    if b"\0" not in data[:_SAMPLE]:
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            _refuse_damaged_utf8(source, data, error.start)
    from charset_normalizer import from_bytes

    matches = from_bytes(data)
    best = matches.best()
    if best is None:
        raise source.error(_NOT_TEXT)
    if best.encoding.startswith("utf"):
        return str(best)
    # A few accents fit many code pages equally well, and the Western one is by far the commonest.
    western = any("cp1252" in match.could_be_from_charset for match in matches)
    encoding = "cp1252" if western else best.encoding
    source.note(f"not UTF-8, so read as {encoding}; if that is wrong, save it as UTF-8")
    return data.decode(encoding)


def _refuse_damaged_utf8(source: Source, data: bytes, offset: int) -> None:
    """Reading mostly valid UTF-8 in a code page would garble every accent in it."""
    content = data.decode(errors="replace")
    invalid = content.count("\ufffd")
    valid = len(content) - len(content.encode("ascii", errors="ignore")) - invalid
    if valid > 2 * invalid:
        raise source.error(
            "the file is UTF-8, but this row is not. Correct it and save the file as UTF-8.",
            data.count(b"\n", 0, offset) + 1,
        )
