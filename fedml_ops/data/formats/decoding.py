"""Turns a text file's bytes into lines."""

import io
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE

from charset_normalizer import from_bytes

from fedml_ops.data.formats.source import Source
from fedml_ops.data.limits import MAX_ROWS, too_large

_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_CODE_PAGES = [f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949, 950)]
_CODE_PAGES += ["gb18030", "mac_roman", "latin_1"]
_SAMPLE = 4096
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_NOT_TEXT = "this is not a table of text. Save it as UTF-8 CSV, TSV, JSON Lines, Parquet or xlsx."


def read_lines(source: Source) -> list[str]:
    """The file's lines, each with a plain line feed whatever ended it.

    Raises:
        InputError: if the file is binary, or its encoding cannot be told.
    """
    _refuse_many_lines(source)
    content = _decode(source, source.path.read_bytes())
    if _looks_binary(content[:_SAMPLE]):
        raise source.error(_NOT_TEXT)
    # Joined files keep their byte-order marks, databases pad with NUL, and DOS appends Ctrl-Z.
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


def _looks_binary(sample: str) -> bool:
    return len(_CONTROL.findall(sample)) > 1 + len(sample) // 50


def _decode(source: Source, data: bytes) -> str:
    sample = data[:_SAMPLE].decode("latin-1")
    if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) or _looks_binary(sample):
        return _decode_wide(source, data)
    try:
        content = data.decode()
    except UnicodeDecodeError as error:
        _refuse_damaged_utf8(source, data, error.start)
        return _decode_legacy(source, data)
    source.form.append("UTF-8")
    return content


def _decode_wide(source: Source, data: bytes) -> str:
    """UTF-16 or UTF-32, in which the separators and line ends hold NUL bytes."""
    best = from_bytes(data, cp_isolation=_WIDE).best()
    if best is None or not re.search("[\r\n]", str(best)):
        raise source.error(_NOT_TEXT)
    source.form.append(f"UTF-{best.encoding.split('_')[1]}")
    return str(best)


def _decode_legacy(source: Source, data: bytes) -> str:
    """A code page. A few accents fit many, so the commonest is taken wherever it is plausible."""
    western = from_bytes(data, cp_isolation=["cp1252"]).best()
    best = western or from_bytes(data, cp_isolation=_CODE_PAGES).best()
    if best is None:
        raise source.error(_NOT_TEXT)
    source.form.append(best.encoding)
    source.note(f"not UTF-8, so read as {best.encoding}; if that is wrong, save it as UTF-8")
    return str(best)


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
