"""What makes two records the same, and keyed hashes of that."""

import hashlib
import hmac
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, NDArray

from fedml_ops.site.data import patient_ids
from fedml_ops.spelling import fold
from fedml_ops.tables.records import Records, Text

Hashes = NDArray[np.uint64]

LARGE_OVERLAP = 0.25
"""Two sets of records are one data set if they share this much of the smaller."""
_LONG_TEXT = 40
"""In characters."""


def no_hashes() -> Hashes:
    return np.empty(0, np.uint64)


def text_identity(text: Text) -> str:
    """The normalised text. A pair is joined by a tab, which folding leaves in neither half."""
    return "\t".join(map(fold, text))


def keyed_hashes(identities: Iterable[str], *, key: bytes, purpose: str) -> Hashes:
    """A 64-bit BLAKE2b hash of each identity. Hashes for different purposes are unrelated.

    Ledgers rely on these values from one release to the next, so they must never change.
    """
    keyed = hashlib.blake2b(key=hmac.digest(key, purpose.encode(), "sha256"), digest_size=8)
    digests = bytearray()
    for identity in identities:
        state = keyed.copy()
        state.update(identity.encode(errors="surrogatepass"))
        digests += state.digest()
    return np.frombuffer(digests, dtype="<u8").astype(np.uint64)


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """Keyed hashes in arrays of one entry a record. No file name or label is in them."""

    texts: Hashes = field(default_factory=no_hashes)
    is_long: NDArray[np.bool_] = field(default_factory=lambda: np.empty(0, bool))
    """The text is too long to occur in unrelated data by chance."""
    patients: Hashes = field(default_factory=no_hashes)
    """Of the first of the `patient_ids.forms` of its group. Empty without groups."""
    joined_patients: Hashes = field(default_factory=no_hashes)
    """Of the second."""

    @classmethod
    def of(cls, records: Records, key: bytes, *, grouped: bool) -> "Fingerprints":
        if not grouped:
            return cls.of_rows(records.identities, (), key)
        identities = list(map(text_identity, records.texts))
        return cls.of_rows(identities, records.identities, key, np.diff(records.offsets))

    @classmethod
    def of_rows(
        cls, identities: Sequence[str], groups: Sequence[str], key: bytes, sizes: ArrayLike = 1
    ) -> "Fingerprints":
        """From each row's `text_identity`. Each of `groups`, if any, owns the next `sizes` rows."""
        texts = keyed_hashes(identities, key=key, purpose="fingerprint")
        is_long = np.fromiter(map(len, identities), int, len(texts)) >= _LONG_TEXT
        forms = list(map(patient_ids.forms, groups))
        apart = keyed_hashes((form for form, _ in forms), key=key, purpose="patient")
        differ = [unit for unit, (first, second) in enumerate(forms) if first != second]
        joined = apart.copy()
        joined[differ] = keyed_hashes((forms[u][1] for u in differ), key=key, purpose="patient")
        return cls(
            texts,
            is_long,
            np.repeat(apart, np.asarray(sizes)),
            np.repeat(joined, np.asarray(sizes)),
        )

    @classmethod
    def together(cls, parts: Iterable["Fingerprints"]) -> "Fingerprints":
        columns = zip(*(part.arrays().values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {column.name: getattr(self, column.name) for column in fields(self)}

    @cached_property
    def digest(self) -> str:
        return digest(self.arrays().values())

    @cached_property
    def distinct_texts(self) -> Hashes:
        return distinct(self.texts)

    @cached_property
    def is_single(self) -> NDArray[np.bool_]:
        """No other of these records has the same text, so it is no stock phrase."""
        ordered = np.sort(self.texts)
        return ~contained(self.texts, ordered[1:][ordered[1:] == ordered[:-1]])


@dataclass(frozen=True, eq=False)
class UnitIds:
    """Keyed hashes of both forms of each unit's id. Without groups, both are that of its text."""

    first: Hashes
    second: Hashes
    texts: Hashes
    owners: NDArray[np.int64]
    """The unit of each of `texts`."""

    @classmethod
    def of(cls, records: Fingerprints, offsets: NDArray[np.int64]) -> "UnitIds":
        owners = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
        if not len(records.patients):
            return cls(records.texts, records.texts, records.texts, owners)
        starts = offsets[:-1]
        return cls(records.patients[starts], records.joined_patients[starts], records.texts, owners)

    def __len__(self) -> int:
        return len(self.first)

    def select(self, kept: NDArray[np.bool_]) -> "UnitIds":
        rows = kept[self.owners]
        owners = (kept.cumsum() - 1)[self.owners[rows]]
        return UnitIds(self.first[kept], self.second[kept], self.texts[rows], owners)

    def stored(self, kept: NDArray[np.bool_] | slice = slice(None)) -> Hashes:
        return stored_ids(self.first[kept], self.second[kept])

    def among(self, stored: Hashes) -> NDArray[np.bool_]:
        """Which units match one of those that are `stored`."""
        forms = (self.first, ~self.first, self.second)
        return np.any([contained(form, stored) for form in forms], axis=0)

    def touching(self, stored: Hashes) -> NDArray[np.bool_]:
        """The same, and also the units that have a record whose text is stored."""
        found = self.among(stored)
        found[self.owners[contained(self.texts, stored)]] = True
        return found


def stored_ids(first: Hashes, second: Hashes) -> Hashes:
    """An id's second form is stored with its bits flipped, so that two of those never match."""
    return distinct(first, ~second[second != first])


def digest(arrays: Iterable[NDArray[Any]]) -> str:
    hashes = (hashlib.sha256(array.tobytes()).digest() for array in arrays)
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:32]


def distinct(*arrays: Hashes) -> Hashes:
    """Sorted, and each once. For a million hashes this is many times faster than `np.unique`."""
    ordered = np.sort(np.concatenate(arrays))
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]


def contained(values: Hashes, known: Hashes) -> NDArray[np.bool_]:
    """Which of `values` are among the sorted `known`."""
    if len(known) == 0:
        return np.zeros(len(values), dtype=bool)
    found: NDArray[np.bool_] = known[np.searchsorted(known, values) % len(known)] == values
    return found


def overlap_largely(left: Hashes, right: Hashes) -> bool:
    small, large = sorted((left, right), key=len)
    return len(small) > 0 and contained(small, large).mean() >= LARGE_OVERLAP


def overlapping(sets: Sequence[Hashes]) -> NDArray[np.bool_]:
    """Which of these sets of distinct hashes `overlap_largely` with another."""
    sizes = np.array([len(hashes) for hashes in sets])
    hashes = np.concatenate(sets)
    columns = np.searchsorted(distinct(hashes), hashes)
    held = scipy.sparse.csr_array((np.ones(len(hashes)), columns, np.append(0, sizes.cumsum())))
    shared = (held @ held.T).toarray() * (1 - np.eye(len(sets)))
    found: NDArray[np.bool_] = (shared >= LARGE_OVERLAP * np.minimum.outer(sizes, sizes)).any(1)
    return found
