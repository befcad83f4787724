"""Which accounts a set of records belongs to."""

import secrets
from dataclasses import dataclass, field

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from fedml_ops.privacy.ledger.store import accounts

LARGE_OVERLAP = 0.25
"""Two sets of records are one data set if they share this much of the smaller."""


@dataclass(frozen=True)
class Claim:
    """What identifies a data set: a name, keyed hashes of its records, or both."""

    name: str | None = None
    fingerprints: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    """Sorted and unique."""


def overlap_largely(left: NDArray[np.uint64], right: NDArray[np.uint64]) -> bool:
    small, large = sorted((left, right), key=len)
    return len(small) > 0 and _contained(small, large).mean() >= LARGE_OVERLAP


def find(db: sa.Connection, claim: Claim) -> list[sa.Row[tuple[object, ...]]]:
    """The account of that name first, then each other account that largely overlaps the claim.

    A new name for known records therefore never resets what they have spent.
    """
    rows = [
        row
        for row in db.execute(accounts.select().order_by(accounts.c.id))
        if row.name == claim.name or overlap_largely(claim.fingerprints, _unpack(row.fingerprints))
    ]
    return sorted(rows, key=lambda row: row.name != claim.name)


def join(db: sa.Connection, claim: Claim) -> list[int]:
    """The ids of the accounts that pay for the claim. The first learns its unknown records."""
    rows = find(db, claim)
    ids = [row.id for row in rows]
    unknown = claim.fingerprints
    for row in rows:
        unknown = unknown[~_contained(unknown, _unpack(row.fingerprints))]

    is_new_name = claim.name is not None and all(row.name != claim.name for row in rows)
    if not rows or (is_new_name and rows[0].named_by_user):
        # Sites tell others this name, so it must not be derived from the records.
        name = claim.name or f"data-{secrets.token_hex(5)}"
        created = accounts.insert().values(
            name=name, named_by_user=claim.name is not None, fingerprints=_pack(claim.fingerprints)
        )
        return [db.execute(created.returning(accounts.c.id)).scalar_one(), *ids]

    first = accounts.update().where(accounts.c.id == ids[0])
    if is_new_name:
        db.execute(first.values(name=claim.name, named_by_user=True))
    if len(unknown):
        known = np.union1d(_unpack(rows[0].fingerprints), unknown)
        db.execute(first.values(fingerprints=_pack(known)))
    return ids


def _contained(values: NDArray[np.uint64], known: NDArray[np.uint64]) -> NDArray[np.bool_]:
    if len(known) == 0:
        return np.zeros(len(values), dtype=bool)
    found: NDArray[np.bool_] = known[np.searchsorted(known, values) % len(known)] == values
    return found


def _pack(fingerprints: NDArray[np.uint64]) -> bytes:
    return fingerprints.astype("<u8").tobytes()


def _unpack(blob: bytes) -> NDArray[np.uint64]:
    return np.frombuffer(blob, dtype="<u8")
