"""What makes two records the same, and keyed hashes of that."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedml_ops.common.text import fold
from fedml_ops.site.data import patient_ids
from fedml_ops.tables.records import Records, Text

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]

LARGE_OVERLAP = 0.25
"""Sharing this much of the smaller of two sets of records is no chance."""
_LONG_TEXT = 40
"""In characters. Two people's notes of this length are seldom equal by chance."""
_NEXT_COPY = np.uint64(0x9E3779B97F4A7C15)
"""Added to a text's hash for each earlier record with that text."""


def no_hashes() -> Hashes:
    return np.empty(0, np.uint64)


def record_identity(text: Text, label: object = None) -> str:
    """The normalised text, and the target if `label` is one. No part holds the tab between them."""
    return "\t".join(map(fold, (*text, label) if isinstance(label, str) else text))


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


class Keys(NamedTuple):
    """Hashes to look up, and the unit that each stands for."""

    hashes: Hashes
    units: NDArray[np.int64]

    @classmethod
    def of(cls, forms: Hashes, units: NDArray[np.int64]) -> "Keys":
        """From a row for each of `units`, with pairs of forms as `stored_forms` describes them."""
        hashes, owners = [], []
        for pair in range(0, forms.shape[1], 2):
            rows = (forms[:, pair : pair + 2] != forms[:, :2]).any(1) | (pair == 0)
            first, second, own = forms[rows, pair], forms[rows, pair + 1], units[rows]
            hashes += [first, ~first, second[second != first]]
            owners += [own, own, own[second != first]]
        return cls(np.concatenate(hashes), np.concatenate(owners))


def stored_forms(forms: Hashes) -> Hashes:
    """What the ledger keeps of each row's first two forms.

    Two rows match if the first form of one is either form of the other. The second is stored with
    its bits flipped, so that two second forms never match.
    """
    first, second = forms[:, 0], forms[:, 1]
    return distinct(first, ~second[second != first])


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """Keyed hashes of one extract's units and records. No file name or label is in them.

    A record has two forms: its text with its target, and its text alone. Records with equal texts
    are numbered, so that one earlier record stands for at most one later record.
    """

    texts: Hashes = field(default_factory=lambda: np.empty((0, 2), np.uint64))
    copies: Hashes = field(default_factory=lambda: np.empty((0, 2), np.uint64))
    """How many records with the same form come before each record."""
    is_single: Mask = field(default_factory=lambda: np.empty((0, 2), bool))
    """No other record of the extract has that form, so it is no stock phrase."""
    lengths: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    owners: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """The unit of each record."""
    patients: Hashes = field(default_factory=lambda: np.empty((0, 4), np.uint64))
    """For each unit: `patient_ids.forms`, then `format_3_forms`. Empty without groups."""

    @classmethod
    def of(cls, records: Records, key: bytes, *, grouped: bool) -> "Fingerprints":
        labels = records.labels.tolist()
        whole = list(map(record_identity, records.texts, labels)) if grouped else records.identities
        texts = np.repeat(keyed_hashes(whole, key=key, purpose="fingerprint")[:, None], 2, axis=1)
        order = np.arange(len(records))
        if records.has_targets:
            prompts = map(record_identity, records.texts)
            texts[:, 1] = keyed_hashes(prompts, key=key, purpose="fingerprint")
            order = np.argsort(texts[:, 0], kind="stable")
        elif len(records):  # By label, so that the order of the file's rows does not matter.
            order = np.lexsort(records.labels.reshape(len(records), -1).T)
        copies, is_single = zip(*(numbered(column, order) for column in texts.T), strict=True)
        return cls(
            texts,
            np.stack(copies, 1),
            np.stack(is_single, 1),
            np.fromiter(map(len, whole), np.int64),
            np.arange(records.units).repeat(np.diff(records.offsets)),
            patient_hashes(records.identities if grouped else (), key),
        )

    @property
    def is_grouped(self) -> bool:
        return len(self.patients) > 0

    @property
    def units(self) -> int:
        return len(self.patients) or len(self.texts)

    @cached_property
    def records(self) -> Hashes:
        """Each record's numbered forms."""
        return self.texts + self.copies * _NEXT_COPY

    @property
    def ids(self) -> Hashes:
        """Each unit's forms: those of a patient's id, or of the record."""
        return self.patients if self.is_grouped else self.records

    @cached_property
    def keys(self) -> Keys:
        return Keys.of(self.ids, np.arange(self.units))

    def single_keys(self, rows: Mask | bool = True) -> Keys:
        """Of those `rows` that are no stock phrase. They can tell who a unit is."""
        kept = self.is_single[:, 0] & rows
        forms = np.where(self.is_single[kept], self.texts[kept], self.texts[kept, :1])
        return Keys.of(forms, self.owners[kept])

    @property
    def is_long(self) -> Mask:
        return self.lengths >= _LONG_TEXT

    @cached_property
    def is_anchor(self) -> Mask:
        """Each patient's longest note, if it is long and theirs alone. It shows up a new id."""
        order = np.lexsort((self.texts[:, 0], self.lengths, self.owners))
        longest = order[np.diff(self.owners[order], append=-1) != 0]
        is_longest = np.isin(np.arange(len(order)), longest)
        return is_longest & self.is_long & self.is_single[:, 0]

    def marking(self, units: NDArray[np.int64]) -> Mask:
        return np.bincount(units, minlength=self.units) > 0

    def among(self, stored: Hashes, keys: Keys | None = None) -> Mask:
        """Which units match one of the `stored` hashes, by their ids or else by `keys`."""
        keys = keys or self.keys
        return self.marking(keys.units[contained(keys.hashes, stored)])

    def having(self, stored: Hashes) -> Mask:
        """Which units match by their ids, or have any copy of a `stored` text."""
        return self.among(stored) | self.marking(self.owners[contained(self.texts, stored).any(1)])

    def select(self, units: Mask | slice) -> "Fingerprints":
        kept = np.zeros(self.units, bool)
        kept[units] = True
        rows = kept[self.owners]
        by_record = {f.name: getattr(self, f.name)[rows] for f in fields(self)[:4]}
        return Fingerprints(
            **by_record,
            owners=(kept.cumsum() - 1)[self.owners[rows]],
            patients=self.patients[kept] if self.is_grouped else self.patients,
        )


def patient_hashes(ids: Sequence[str], key: bytes) -> Hashes:
    """See `Fingerprints.patients`. Most ids have one form, which is hashed once."""
    forms = [(*patient_ids.forms(id), *patient_ids.format_3_forms(id)) for id in ids]
    first = keyed_hashes((own[0] for own in forms), key=key, purpose="patient")
    hashes = np.repeat(first[:, None], 4, axis=1)
    for column in range(1, 4):
        rows = [row for row, own in enumerate(forms) if own[column] != own[0]]
        others = (forms[row][column] for row in rows)
        hashes[rows, column] = keyed_hashes(others, key=key, purpose="patient")
    return hashes


def numbered(hashes: Hashes, order: NDArray[np.int64]) -> tuple[Hashes, Mask]:
    """For each hash: how many equal ones come before it in `order`, and whether it is alone."""
    order = order[np.argsort(hashes[order], kind="stable")]
    ordered, copies, is_single = hashes[order], np.zeros_like(hashes), np.zeros(len(hashes), bool)
    starts = np.searchsorted(ordered, ordered)
    copies[order] = np.arange(len(order)) - starts
    is_single[order] = np.searchsorted(ordered, ordered, side="right") - starts == 1
    return copies, is_single


def digest(arrays: Mapping[str, Hashes]) -> str:
    parts = (name.encode() + hashlib.sha256(a.tobytes()).digest() for name, a in arrays.items())
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def distinct(*arrays: Hashes) -> Hashes:
    """Sorted, and each once. For a million hashes this is many times faster than `np.unique`."""
    ordered = np.sort(np.concatenate(arrays))
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]


def contained(values: Hashes, known: Hashes) -> NDArray[np.bool_]:
    """Which of `values` are among the sorted `known`."""
    if len(known) == 0:
        return np.zeros(values.shape, dtype=bool)
    found: NDArray[np.bool_] = known[np.searchsorted(known, values) % len(known)] == values
    return found


def overlap_largely(left: Hashes, right: Hashes) -> bool:
    small, large = sorted((left, right), key=len)
    return len(small) > 0 and contained(small, large).mean() >= LARGE_OVERLAP
