"""When two spellings of a `group` value may be one patient's.

Extracts differ in case, punctuation and leading zeros: `MRN-0042`, `mrn42`. Ledgers keep hashes of
these forms, so they must never change.
"""

import re
from collections.abc import Iterable, Iterator

_MARKS = r"[\s_./:#,'\-\u2010-\u2015]+"
_ANY_MARKS = re.compile(rf"(?!^-[0-9]){_MARKS}")
_MARKS_IN_A_NUMBER = re.compile(rf"(?<=[0-9]){_MARKS}(?=[0-9])")
_LEADING_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9]+(?:\0|$))")


def bare(id: str) -> str:
    """A `canonical` id without its punctuation and spaces."""
    return id if id.isalnum() else _ANY_MARKS.sub("", id) or id


def forms(id: str) -> tuple[str, str]:
    """`bare` and without leading zeros: with its groups of digits apart, and run together.

    Two ids match if the first form of one is either form of the other. So `943 476` matches
    `943476`, but `1-11` does not match `11-1`.
    """
    apart = id if id.isalnum() else bare(_MARKS_IN_A_NUMBER.sub("\0", id))
    together = _LEADING_ZEROS.sub("", apart.replace("\0", ""))
    return _LEADING_ZEROS.sub("", apart) if "\0" in apart else together, together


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
