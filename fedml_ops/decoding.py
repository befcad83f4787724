"""Bytes become text, here and nowhere else."""

import re

import chardet

_LEAST_CONFIDENCE = 0.2
_NEARLY_AS_LIKELY = 0.9
"""A guess with at least this share of the best guess's confidence may be the right one."""
_SPELT_IN_ASCII = ("utf-7", "hz")
"""Ordinary ASCII text can pass for these."""
_CONTROLS = re.compile("[\x80-\x9f]")
"""What an ISO code page makes of Windows's quotes and dashes. No text holds them."""


def decode(data: bytes, stated: str | None = None) -> tuple[str, str]:
    """The text and its encoding: the stated one, or the one that chardet is sure of, or UTF-8.

    One encoding is stated for several files, so a file that is surely UTF-8 is read as UTF-8.

    Raises:
        UnicodeDecodeError: The bytes are not in that encoding.
        ValueError: They are not text at all.
    """
    guesses = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data) + 1,
        exclude_encodings=_SPELT_IN_ASCII,
        compat_names=False,
    )
    if not (stated or guesses[0]["encoding"]):
        raise ValueError("it is not text")
    found = _certain_encoding(data, guesses)
    encoding = found if found in ("utf-8", "utf-8-sig") else stated or found or "utf-8"
    return data.decode(encoding), encoding


def _certain_encoding(data: bytes, guesses: list[chardet.DetectionDict]) -> str | None:
    """The best guess, unless it is weak or a close one gives another text."""
    best, confidence = guesses[0]["encoding"], guesses[0]["confidence"]
    if best is None or confidence < _LEAST_CONFIDENCE:
        return None
    close = (x["encoding"] for x in guesses if x["confidence"] >= _NEARLY_AS_LIKELY * confidence)
    readings = (data.decode(encoding, "replace") for encoding in close if encoding)
    text = next(readings)
    return best if all(other == text or _CONTROLS.search(other) for other in readings) else None
