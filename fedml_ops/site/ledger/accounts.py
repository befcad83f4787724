"""The accounts, and which units of an extract may be charged to them. The others add zero.

Which accounts pay for a run is declared: by `data.id`, or else it is the site's default one. It
never follows from the records, so an account's total says nothing about them. A unit takes part
only in runs that all its accounts pay for, so each one's total and budget hold for it.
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

from fedml_ops.reporting import figures
from fedml_ops.site.data.identity import (
    LARGE_OVERLAP,
    Fingerprints,
    Hashes,
    Keys,
    Mask,
    contained,
    distinct,
    no_hashes,
    stored_forms,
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


@dataclass(frozen=True)
class Membership:
    is_member: Mask
    news: dict[str, Hashes]
    """What the first account has yet to learn, by `Kind`. Empty if there is nothing."""
    notes: tuple[str, ...] = ()
    refusal: str | None = None
    """Why the extract cannot be used as it is declared."""
    is_all_new: bool = False
    """No declared account knows any of its units."""


def membership(index: Index, identity: DataIdentity) -> Membership:
    records = identity.records
    own = [index.ids[name] for name in index.paying(identity) if name in index.ids]
    if records.is_grouped:
        hits = index.patient_hits(identity)
        is_known = _known(records, hits, own)
        telling = records.single_keys(records.is_long & ~is_known[records.owners])
        by_note = index.lookup("anchors").hits(telling)
        is_renamed = _known(records, by_note, own) & (not identity.new_ids)
        known_notes = _notes_under_new_ids(index, identity, hits, own)
        by_record = index.unowned_texts.hits(records.single_keys())
        hits = Hits(*map(np.concatenate, zip(hits, by_note, by_record, strict=True)))
        is_telling = np.ones(records.units, bool)
    else:
        hits = index.lookup("texts").hits(records.keys)
        is_known, is_telling = _known(records, hits, own), records.copies[:, 0] == 0
        is_renamed, known_notes = np.zeros(records.units, bool), 0
        # Further copies of a text are a stock phrase, which the sites of one run may all have.
        siblings = [index.ids[name] for name in identity.siblings if name in index.ids]
        is_stock = is_known[hits.units] | np.isin(hits.accounts, siblings)
        hits = hits.where(is_telling[hits.units] | ~is_stock)

    others = _beyond_their_sites(index, identity, hits.where(~np.isin(hits.accounts, own)), own)
    is_foreign, notes, refusal = records.marking(others.units), [], None
    if is_foreign.any():
        ids, counts = np.unique(others.accounts, return_counts=True)
        names = [index.names[id] for id in ids[np.argsort(-counts, kind="stable")]]
        notes.append(_foreign(identity, is_foreign, names, is_known))
        refusal = notes[-1] if _is_most(is_foreign) or _is_most(is_foreign[is_telling]) else None
    if is_renamed.any():
        finding = _renamed(identity, figures.count(int(is_renamed.sum()), "patient"))
        notes.append(f"{finding} Until then they add zero.")
        refusal = finding if _is_most(is_renamed) else refusal
    if not refusal and known_notes >= max(1, LARGE_OVERLAP * len(records.texts)):
        notes.append(refusal := _renamed(identity, f"{known_notes:,} rows"))
    is_member = ~(is_foreign | is_renamed | identity.left_out)
    news = _news(index, identity, records.select(is_member), own)
    is_all_new = not _known(records, hits, own).any()
    return Membership(is_member, news, tuple(notes), refusal, is_all_new)


def lesson(index: Index, identity: DataIdentity) -> dict[str, Hashes]:
    """The patients of the records that the first account knows without them."""
    records, first = identity.records, index.ids.get(identity.accounts[0])
    if first is None or not records.is_grouped:
        return {}
    is_taught = _known(records, index.unowned_texts.hits(records.single_keys()), [first])
    return _news(index, identity, records.select(is_taught), [first])


def _known(records: Fingerprints, hits: Hits, accounts: list[int]) -> Mask:
    return records.marking(hits.units[np.isin(hits.accounts, accounts)])


def _is_most(mask: Mask) -> bool:
    return bool(2 * mask.sum() >= len(mask))


def _beyond_their_sites(index: Index, identity: DataIdentity, others: Hits, own: list[int]) -> Hits:
    """A person may be at as many of the pipeline's sites as all their runs were priced for."""
    priced = index.sites_per_person
    most = min(identity.sites_per_person, *(priced[id] or np.inf for id in own), np.inf)
    if most == 1 or not len(others.units):
        return others
    others = Hits(*np.unique(np.stack(others), axis=1))
    allowed = np.full(identity.records.units, most)
    siblings = {index.ids.get(name) for name in identity.siblings}
    limits = [(priced[id] or most) if id in siblings else 1 for id in others.accounts.tolist()]
    np.minimum.at(allowed, others.units, limits)
    accounts = 1 + np.bincount(others.units, minlength=len(allowed))
    return others.where((accounts > allowed)[others.units])


def _notes_under_new_ids(index: Index, identity: DataIdentity, by_id: Hits, own: list[int]) -> int:
    """A short note identifies nobody, but many known ones under unknown ids are no chance."""
    records = identity.records
    has_new_id = ~records.marking(by_id.units)
    hits = index.lookup("owned texts").hits(records.single_keys(has_new_id[records.owners]))
    return len(hits.where(~np.isin(hits.accounts, own if identity.new_ids else [])).units)


def _news(
    index: Index, identity: DataIdentity, members: Fingerprints, own: list[int]
) -> dict[str, Hashes]:
    hashes = {"texts": stored_forms(members.records)}
    if members.is_grouped:
        hashes["owned texts"] = hashes["texts"]
        hashes["patients"] = stored_forms(members.patients)
        hashes["anchors"] = stored_forms(members.texts[members.is_anchor, :1].repeat(2, axis=1))
    for kind in hashes:
        for (account, site), known in index.sets[kind].items():
            if account in own and site in ("", identity.site):
                hashes[kind] = np.setdiff1d(hashes[kind], known, assume_unique=True)
    return hashes if any(map(len, hashes.values())) else {}


def _foreign(identity: DataIdentity, is_foreign: Mask, names: list[str], is_known: Mask) -> str:
    needed = [*identity.accounts, *names] if is_known.any() else names
    coincide = " If only their ids coincide, set data.local_ids: true."
    return (
        f"{identity.owner} has {is_foreign.sum():,} of {len(is_foreign):,} units that belong to "
        f"account {', '.join(map(repr, names))}. That account does not pay for this run, so "
        f"they add zero. To use them, set `{identity.id_line(needed)}`."
        + (coincide if identity.site and identity.records.is_grouped else "")
    )


def _renamed(identity: DataIdentity, what: str) -> str:
    return (
        f"{identity.owner} has {what} whose notes the ledger knows under other ids. A budget and a "
        "withdrawal follow the id, so export them with the ids that they had. If that cannot be "
        "done, name their account in data.id and set `data.new_ids: true`."
    )
