"""Which accounts a set of records belongs to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from fedml_ops.site.data.identity import LARGE_OVERLAP, Fingerprints, Hashes, no_hashes, stored_ids
from fedml_ops.site.ledger.tables import accounts, members, postings, reservations

Kind = Literal["patients", "owned texts", "ownerships"]
"""What an account knows besides its texts: their patients, which texts it knows the patient of,
and the hashes of those pairs."""

_TELLING_TEXTS = 3
"""Sharing this many long texts is no chance, however large the two sets of records are."""


@dataclass(frozen=True, eq=False)
class DataIdentity:
    """What identifies a data set: a name, keyed hashes of its records, or both."""

    name: str | None = None
    records: Fingerprints = field(default_factory=Fingerprints)
    site: str = ""
    """The one that holds the records. Empty for pooled files."""
    local_ids: bool = False
    """Its ids match only those that were seen at the same site, or in pooled files."""
    is_cohort: bool = False


def stored_patients(records: Fingerprints, rows: NDArray[np.bool_]) -> Hashes:
    return stored_ids(records.patients[rows], records.joined_patients[rows])


class _Lookup:
    """Many sorted sets of hashes as one, so that a search takes no longer for being in many."""

    def __init__(self, sets: Iterable[Hashes]) -> None:
        sets = list(sets)
        self.sizes = np.array([len(hashes) for hashes in sets], int)
        hashes = np.concatenate([no_hashes(), *sets])
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._sets = hashes[order], np.arange(len(sets)).repeat(self.sizes)[order]

    def hits(self, values: Hashes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each time that a set holds one of `values`: its position, and that of the set."""
        order = np.argsort(values)
        starts = np.searchsorted(self._hashes, values[order])
        counts = np.searchsorted(self._hashes, values[order], side="right") - starts
        found = np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        return order.repeat(counts), self._sets[found]

    def counts(self, values: Hashes) -> NDArray[np.int64]:
        return np.bincount(self.hits(values)[1], minlength=len(self.sizes))


@dataclass(frozen=True)
class AccountRow:
    id: int
    name: str
    named_by_user: bool


class Index:
    """All accounts, and the texts and patients that they know."""

    def __init__(self, db: sa.Connection) -> None:
        rows = db.execute(accounts.select().order_by(accounts.c.id)).all()
        self.accounts = {row.id: AccountRow(row.id, row.name, row.named_by_user) for row in rows}
        self._ids = np.array(list(self.accounts), int)
        self._text_sets = [unpack(row.fingerprints) for row in rows]
        patients = db.execute(members.select().filter_by(kind="patients")).all()
        self._patient_sets = [unpack(row.hashes) for row in patients]
        self._patient_ids = np.array([row.account_id for row in patients], int)
        self._patient_sites = np.array([row.site for row in patients], object)
        restored = sa.select(postings.c.account_id).join(reservations)
        self._restored = set(db.scalars(restored.where(reservations.c.is_restored)))

    @cached_property
    def _texts(self) -> _Lookup:
        return _Lookup(self._text_sets)

    @cached_property
    def _patients(self) -> _Lookup:
        return _Lookup(self._patient_sets)

    def find(self, identity: DataIdentity) -> list[AccountRow]:
        """The account of that name first, then each other that may have charged one of its units.

        A new name for known records therefore never resets what they have spent.
        """
        ids = {account.id for account in self.accounts.values() if account.name == identity.name}
        if len(identity.records.texts):
            ids |= self._restored  # A report does not say who was in its run: it may be anyone.
            records = identity.records
            telling = self._texts.counts(records.texts[records.is_long & records.is_single])
            ids |= {*self._ids[telling >= _TELLING_TEXTS].tolist(), *self.same_data(identity)}
        found = [self.accounts[id] for id in sorted(ids)]
        return sorted(found, key=lambda account: account.name != identity.name)

    def same_data(self, identity: DataIdentity) -> set[int]:
        """The accounts that share a patient with the data, or largely overlap its texts."""
        texts = identity.records.distinct_texts
        shared, smaller = self._texts.counts(texts), np.minimum(self._texts.sizes, len(texts))
        by_text = self._ids[(shared > 0) & (shared >= LARGE_OVERLAP * smaller)]
        return {*by_text.tolist(), *np.unique(self.patient_hits(identity)[1]).tolist()}

    def text_hits(self, texts: Hashes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each time that an account knows one of `texts`: its position, and the account."""
        positions, sets = self._texts.hits(texts)
        return positions, self._ids[sets]

    def patient_hits(
        self, identity: DataIdentity, *, here: bool = False
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """As `text_hits`, for each record's patient. `here` treats the ids as local."""
        first, second = identity.records.patients, identity.records.joined_patients
        rows, grouped = np.arange(len(first)), np.flatnonzero(first != second)
        positions, sets = self._patients.hits(np.concatenate([first, ~first, second[grouped]]))
        if identity.site and (here or identity.local_ids):
            is_near = np.isin(self._patient_sites, ["", identity.site])[sets]
            positions, sets = positions[is_near], sets[is_near]
        return np.concatenate([rows, rows, grouped])[positions], self._patient_ids[sets]


class Indexer:
    """Keeps the `Index` until an account changes."""

    def __init__(self) -> None:
        self._revisions: object = None

    def __call__(self, db: sa.Connection) -> Index:
        revisions = db.execute(sa.select(*accounts.c["id", "name", "revision"])).all()
        if revisions != self._revisions:
            self._index, self._revisions = Index(db), revisions
        return self._index


def pack(hashes: Hashes) -> bytes:
    return hashes.astype("<u8").tobytes()


def unpack(blob: bytes | None) -> Hashes:
    return np.frombuffer(blob or b"", dtype="<u8")
