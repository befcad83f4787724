"""The accounts, and the units that each one knows.

Which accounts pay for a run is declared: by `data.id`, or else it is the site's default one. It
never follows from the records, so an account's total says nothing about them.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from fedml_ops.site.data.identity import (
    Fingerprints,
    Hashes,
    Keys,
    Mask,
    contained,
    distinct,
    no_hashes,
)
from fedml_ops.site.ledger.tables import accounts, members, pack, postings, reservations, unpack

Kind = Literal["texts", "owned texts", "patients", "anchors"]
"""What an account knows: its records, those of them whose patient it knows, those patients, and
the note by which each is recognised under another id."""

POOLED = "pooled"
"""The default account of pooled files."""


@dataclass(frozen=True, eq=False)
class DataIdentity:
    """An extract, and the accounts that are declared to pay for it. The first gets new units."""

    accounts: tuple[str, ...] = ()
    records: Fingerprints = field(default_factory=Fingerprints)
    site: str = ""
    """The one that holds the records. Empty for pooled files."""
    local_ids: bool = False
    """Its ids match only those that were seen at the same site, or in pooled files."""
    new_ids: bool = False
    sites_per_person: int = 1
    siblings: frozenset[str] = frozenset()
    """The accounts of the pipeline's other sites."""
    left_out: Mask | bool = False
    """The units that add zero whatever the ledger holds, and that it does not learn."""
    notes: tuple[str, ...] = ()
    """Why, for the data's owner."""
    is_default: bool = False
    is_cohort: bool = False

    @property
    def owner(self) -> str:
        """Its subject in a sentence."""
        return f"Site {self.site!r}" if self.site else "The data"

    def id_line(self, names: Iterable[str]) -> str:
        """The key of a pipeline that declares these accounts for it."""
        first, *more = names
        value = f"[{', '.join((first, *more))}]" if more else first
        return f"data.id: {{{self.site}: {value}}}" if self.site else f"data.id: {value}"


class Hits(NamedTuple):
    """One entry for each time that an account knows a unit."""

    units: NDArray[np.int64]
    accounts: NDArray[np.int64]

    def where(self, kept: Mask) -> "Hits":
        return Hits(self.units[kept], self.accounts[kept])


class _Lookup:
    """Many sorted sets of hashes as one, so that a search takes no longer for being in many."""

    def __init__(self, sets: Mapping[tuple[int, str], Hashes]) -> None:
        """Each set is that of an account at a site."""
        self._accounts = np.array([account for account, _ in sets], int)
        self._sites = np.array([site for _, site in sets], object)
        hashes = np.concatenate([no_hashes(), *sets.values()])
        order = np.argsort(hashes, kind="stable")
        owners = np.arange(len(sets)).repeat([len(own) for own in sets.values()])
        self._hashes, self._sets = hashes[order], owners[order]

    def hits(self, keys: Keys, site: str = "") -> Hits:
        """With a `site`, only among what was seen there or in pooled files."""
        order = np.argsort(keys.hashes)
        starts = np.searchsorted(self._hashes, keys.hashes[order])
        counts = np.searchsorted(self._hashes, keys.hashes[order], side="right") - starts
        found = np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        sets = self._sets[found]
        hits = Hits(keys.units[order.repeat(counts)], self._accounts[sets])
        return hits.where(np.isin(self._sites, ["", site])[sets]) if site else hits


class Index:
    """All accounts and their hashes, as they were when it was made."""

    def __init__(self, db: sa.Connection) -> None:
        rows = db.execute(accounts.select().order_by(accounts.c.id)).all()
        self.ids: dict[str, int] = {row.name: row.id for row in rows}
        self.names = {id: name for name, id in self.ids.items()}
        self.sites_per_person: dict[int, int | None] = {r.id: r.sites_per_person for r in rows}
        self.sets: dict[str, dict[tuple[int, str], Hashes]] = defaultdict(dict)
        self.sets["texts"] = {(row.id, ""): unpack(row.fingerprints) for row in rows}
        for row in db.execute(members.select()):
            self.sets[row.kind][row.account_id, row.site] = unpack(row.hashes)
        restored = sa.select(postings.c.account_id).join(reservations).filter_by(is_restored=True)
        self._restored = sorted(set(db.scalars(restored)))
        self._lookups: dict[Kind, _Lookup] = {}

    def paying(self, identity: DataIdentity) -> list[str]:
        """The declared accounts, and any with a run restored from a report.

        A report does not say who was in its run, so any private data may have been.
        """
        restored = map(self.names.__getitem__, self._restored if identity.records.units else ())
        return list(dict.fromkeys([*identity.accounts, *restored]))

    def lookup(self, kind: Kind) -> _Lookup:
        if kind not in self._lookups:
            self._lookups[kind] = _Lookup(self.sets[kind])
        return self._lookups[kind]

    @cached_property
    def unowned_texts(self) -> _Lookup:
        """Records that were their own units, or whose patients format 1 did not keep."""
        owned, texts = self.sets["owned texts"], self.sets["texts"].items()
        return _Lookup({at: own[~contained(own, owned.get(at, no_hashes()))] for at, own in texts})

    def patient_hits(self, identity: DataIdentity) -> Hits:
        site = identity.site if identity.local_ids else ""
        return self.lookup("patients").hits(identity.records.keys, site)


class Indexer:
    """Keeps the `Index` until an account changes."""

    def __init__(self) -> None:
        self._revisions: object = None

    def __call__(self, db: sa.Connection) -> Index:
        revisions = db.execute(sa.select(*accounts.c["id", "name", "revision"])).all()
        if revisions != self._revisions:
            self._index, self._revisions = Index(db), revisions
        return self._index


def default_account(db: sa.Connection, site: str) -> str:
    """It has the site's name, unless format 3 had inferred exactly one account for that site."""
    name = site or POOLED
    paid = sa.select(postings.c.account_id).join(reservations).filter_by(site=site or "site-1")
    seen = sa.select(members.c.account_id).filter_by(kind="patients", site=site)
    inferred = sa.select(accounts.c.name).filter_by(named_by_user=False, is_cohort=False)
    found = db.scalars(inferred.where(accounts.c.id.in_(sa.union(paid, seen)))).all()
    return str(found[0]) if len(found) == 1 and find(db, name) is None else name


def without_patients(db: sa.Connection) -> set[str]:
    """The accounts of format 1 that have not been taught whose their records are."""
    old = sa.select(postings.c.account_id).join(reservations).where(reservations.c.unit.is_(None))
    taught = sa.select(members.c.account_id).filter_by(kind="patients")
    names = sa.select(accounts.c.name).filter_by(is_cohort=False)
    return set(db.scalars(names.where(accounts.c.id.in_(old), accounts.c.id.not_in(taught))))


def find(db: sa.Connection, name: str) -> int | None:
    return db.scalar(sa.select(accounts.c.id).filter_by(name=name))


def opened(db: sa.Connection, name: str, *, is_cohort: bool = False) -> int:
    """The id of the account, which is created if need be."""
    if (id := find(db, name)) is None:
        created = accounts.insert().values(
            name=name,
            named_by_user=not is_inferred(name),
            fingerprints=b"",
            is_cohort=is_cohort,
            revision=secrets.token_hex(8),
        )
        id = db.execute(created.returning(accounts.c.id)).scalar_one()
    return id


def is_inferred(name: str) -> bool:
    """Whether it looks like a name that format 3 made up."""
    return re.fullmatch(r"data-[0-9a-f]{10}", name) is not None


def learn(db: sa.Connection, account: int, site: str, hashes: Mapping[str, Hashes]) -> None:
    """Adds hashes to an account, by their `Kind`."""
    for kind, new in hashes.items():
        if kind == "texts":
            known = db.scalar(sa.select(accounts.c.fingerprints).filter_by(id=account))
            update(db, account, fingerprints=pack(distinct(unpack(known), new)))
        elif len(new):
            key = {"account_id": account, "kind": kind, "site": site if kind == "patients" else ""}
            known = db.scalar(sa.select(members.c.hashes).filter_by(**key))
            db.execute(members.delete().filter_by(**key))
            db.execute(members.insert().values(**key, hashes=pack(distinct(unpack(known), new))))
    update(db, account)


def note_sites_per_person(db: sa.Connection, account: int, sites: int) -> None:
    fewest = db.scalar(sa.select(accounts.c.sites_per_person).filter_by(id=account))
    if fewest is None or sites < fewest:
        update(db, account, sites_per_person=sites)


def update(db: sa.Connection, account: int, **values: Any) -> None:
    """Also has every process read the account again."""
    mine = accounts.update().filter_by(id=account)
    db.execute(mine.values(**values, revision=secrets.token_hex(8)))
