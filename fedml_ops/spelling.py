"""When two spellings mean the same, and how a cell may be shown in a message."""

import difflib
import json
import re
import unicodedata
from collections.abc import Iterable

_WHOLE_NUMBER = re.compile(r"\+?(-?[0-9]+)(?:\.0+|,00?)")
_EXPONENT_FORM = re.compile(r"-?[0-9](\.[0-9]+)?e\+0?[0-9]")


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


class NameList(str):
    """A cell that held a list, in a format that has them."""

    names: list[str]

    @classmethod
    def of(cls, names: list[str]) -> "NameList":
        cell = cls(json.dumps(names, ensure_ascii=False))
        cell.names = names
        return cell
