"""Text as people type and save it: its encoding, and when two spellings mean the same."""

import difflib
import json
import re
import unicodedata
from collections.abc import Iterable

import chardet

_WHOLE_NUMBER = re.compile(r"\+?(-?[0-9]+)(?:\.0+|,00?)")
_EXPONENT_FORM = re.compile(r"-?[0-9](\.[0-9]+)?e\+0?[0-9]")
_LEAST_CONFIDENCE = 0.2
_NEARLY_AS_LIKELY = 0.9
"""A guess with at least this share of the best guess's confidence may be the right one."""
_SPELT_IN_ASCII = ("utf-7", "hz")
"""Ordinary ASCII text can pass for these."""
_CONTROLS = re.compile("[\x80-\x9f]")
"""What an ISO code page makes of Windows's quotes and dashes. No text holds them."""


def fold(text: str) -> str:
    """`text` in NFKC, case-folded, with single spaces between its words and none around them.

    Validation sides and ledger fingerprints are hashes of this, so it must never change.
    """
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def canonical(value: str) -> str:
    """A label or group value, folded and without a zero fraction: `17.0` is `17`.

    Nothing is parsed as a number, so `007`, `1e5` and long runs of digits keep their identity.
    """
    folded = fold(value)
    number = _WHOLE_NUMBER.fullmatch(folded)
    return number[1] if number else folded


def label_key(value: str) -> str:
    """`canonical`, and a whole number in exponent form, as numpy saves it, is that number."""
    key = canonical(value)
    if _EXPONENT_FORM.fullmatch(key) and float(key).is_integer():
        return str(int(float(key)))
    return key


def column_key(name: str) -> str:
    """A column's name, such that `Patient ID` is `patient_id`."""
    return fold(fold(name).replace("_", " ")) or name.strip()


def is_name(cell: str) -> bool:
    """Whether a cell is short enough to be a label or a header rather than a record's text."""
    return len(cell) <= 40 and len(cell.split()) <= 4


def quoted(cell: str) -> str:
    """A cell for use in a message. What may be a record's text is withheld."""
    return repr(cell.strip()) if is_name(cell.strip()) else "(a long text)"


def nearest(word: str, choices: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    """The choice that `word` is most likely a misspelling of, if any."""
    by_folded = {fold(choice[:100]): choice for choice in choices}
    matches = difflib.get_close_matches(fold(word[:100]), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty if none is near."""
    match = nearest(word, choices)
    return f" Did you mean {quoted(match)}?" if match else ""


class Counted(str):
    """What happened to a part of a row, for a note that counts those parts and not the rows."""

    noun: str

    def __new__(cls, noun: str, event: str) -> "Counted":
        counted = super().__new__(cls, event)
        counted.noun = noun
        return counted


class NameList(str):
    """A cell that held a list, in a format that has them."""

    names: list[str]

    @classmethod
    def of(cls, names: list[str]) -> "NameList":
        cell = cls(json.dumps(names, ensure_ascii=False))
        cell.names = names
        return cell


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
