"""The normal form of a patient's id. Units, the ledger and `withdraw` all go by it.

Extracts differ in case, punctuation, invisible characters and leading zeros: `MRN-0042`, `mrn42`
and `="MRN 42"` are one patient. Ledgers keep hashes of these forms, so they must never change.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from fedml_ops.common.text import canonical, column_key

_GAP = "\0"
_GAP_IN_A_NUMBER = re.compile(r"(?<=[0-9])\0+(?=[0-9])")
_FIRST_ZEROS = re.compile(r"^([^0-9]*)0+(?=[0-9])")
_GROUP_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9]+(?:\0|$))")

_FORMAT_3_MARKS = r"[\s_./:#,'\-\u2010-\u2015]+"

_PERSON = r"patient|pat|pt|person|subject|participant|member|client|beneficiary|resident|user"
_PERSON_COLUMN = re.compile(
    rf"((hashed|anon|pseudo|unique) ?)?(({_PERSON}) ?(id|no|nr|num|number|key|code|hash|identifier)"
    r"|patient|person|participant|patient name|mrn|pid|ssn|empi|usubjid|pseudonym"
    r"|(medical record|nhs|chi|hospital) ?(no|number))"
)


def forms(id: str) -> tuple[str, str]:
    """A `canonical` id's letters and digits: with its groups of digits apart, and run together.

    Two ids match if the first form of one is either form of the other. So `943 476` matches
    `943476`, but `1-11` does not match `11-1`.
    """
    apart = id if id.isalnum() else _without_marks(id)
    first, second = (
        _GROUP_ZEROS.sub("", _FIRST_ZEROS.sub(r"\1", form))
        for form in (apart, apart.replace(_GAP, ""))
    )
    return first, second


def format_3_forms(id: str) -> tuple[str, str]:
    """The forms under which ledgers up to format 3 stored an id. They are only looked up."""
    apart = id
    if not id.isalnum():
        gaps = re.sub(rf"(?<=[0-9]){_FORMAT_3_MARKS}(?=[0-9])", _GAP, id)
        apart = re.sub(rf"(?!^-[0-9]){_FORMAT_3_MARKS}", "", gaps) or id
    return _GROUP_ZEROS.sub("", apart), _GROUP_ZEROS.sub("", apart.replace(_GAP, ""))


def matching_pairs(ids: Iterable[str]) -> Iterator[tuple[int, int]]:
    """The positions of ids that match. Each id that has a match is in at least one pair."""
    first: dict[str, int] = {}
    grouped = []
    for position, (apart, together) in enumerate(map(forms, ids)):
        if first.setdefault(apart, position) != position:
            yield first[apart], position
        if together != apart:
            grouped.append((together, position))
    yield from ((first[form], position) for form, position in grouped if form in first)


def names_a_person(column: str) -> bool:
    """Whether a column's name says that it holds whose a row is."""
    return _PERSON_COLUMN.fullmatch(re.sub(r"[-.#]", " ", column_key(column)).strip()) is not None


def _without_marks(id: str) -> str:
    """Only a gap between two digits is kept, and the sign of a negative number."""
    visible = "".join(c for c in id if unicodedata.category(c) != "Cf")
    marked = "".join(_GAP if unicodedata.category(c)[0] in "PSZC" else c for c in visible)
    start, end = len(marked) - len(marked.lstrip(_GAP)), len(marked.rstrip(_GAP))
    if start >= end:
        return id
    number = canonical(visible[start:end])
    body = number if number.isdecimal() else marked[start:end]
    sign = "-" if visible[:start].endswith("-") and body[0].isdecimal() else ""
    return sign + _GAP.join(group.replace(_GAP, "") for group in _GAP_IN_A_NUMBER.split(body))
