"""Bytes become text, here and nowhere else."""

from collections.abc import Sequence

import chardet

_WIDE = tuple(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be"))
UNICODE = ("ascii", "utf-8", "utf-8-sig", *_WIDE)
WESTERN = (*UNICODE, "cp1252")
USUAL = (
    *WESTERN,
    "cp1251",
    "cp1253",
    "cp1255",
    "cp1256",
    "cp874",
    "cp932",
    "cp949",
    "big5",
    "gb18030",
    "mac-roman",
)
"""One code page a script. A few accents fit all Latin ones, so a second would misread cp1252."""


def decode(data: bytes, stated: str | None = None, among: Sequence[str] = USUAL) -> tuple[str, str]:
    """The text, and the encoding that was stated or found. Raises `ValueError` if none fits."""
    encoding = (
        stated
        or chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=among, compat_names=False
        )["encoding"]
    )
    if encoding is None:
        raise ValueError("it is not text")
    return data.decode(encoding), encoding
