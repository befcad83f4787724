"""Opens accounts, and has them learn their texts and patients.

Every unit that was ever charged is known to an account that holds all of its charges. A run is
charged to each account that knows one of its units, and so that stays true.
"""

import re
import secrets
from collections.abc import Collection, Sequence

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from fedml_ops.privacy.history import LIFETIME
from fedml_ops.site.data.identity import Hashes, contained, distinct
from fedml_ops.site.ledger.matching import (
    AccountRow,
    DataIdentity,
    Index,
    Kind,
    pack,
    stored_patients,
    unpack,
)
from fedml_ops.site.ledger.tables import accounts, budgets, members, postings, reservations


def needs_new_account(identity: DataIdentity, found: Sequence[AccountRow]) -> bool:
    """If not, a new name goes to the first account found, whose own name was made up."""
    return not found or (identity.name not in (None, found[0].name) and found[0].named_by_user)


def join(
    db: sa.Connection, index: Index, identity: DataIdentity, new_name: str | None = None
) -> list[int]:
    """The ids of the accounts that pay for the data. The first learns its records.

    It learns those that no other knows; or all, if the data names it, so that its budget
    follows them.
    """
    found = index.find(identity)
    ids = [account.id for account in found]
    if needs_new_account(identity, found):
        ids.insert(0, create(db, identity.name or new_name, identity))
    elif identity.name not in (None, found[0].name):
        renamed = {"name": identity.name, "named_by_user": True}
        db.execute(accounts.update().filter_by(id=ids[0]).values(renamed))
    records, knowing = identity.records, ids[:1] if identity.name else ids
    is_new = ~_known(index.text_hits(records.texts), knowing, len(records.texts))
    if is_new.any():
        known = db.scalar(sa.select(accounts.c.fingerprints).filter_by(id=ids[0]))
        texts = pack(distinct(unpack(known), records.texts[is_new]))
        db.execute(accounts.update().filter_by(id=ids[0]).values(fingerprints=texts))
        touch(db, ids[0])
    if len(records.patients):
        hits = index.patient_hits(identity, here=True)
        patients = stored_patients(records, ~_known(hits, knowing, len(is_new)))
        _add(db, ids[0], "patients", patients, identity.site)
        _add(db, ids[0], "owned texts", records.texts[is_new])
    return ids


def create(db: sa.Connection, name: str | None, identity: DataIdentity) -> int:
    created = accounts.insert().values(
        # Sites tell others this name, so it must not be derived from the records.
        name=name or f"data-{secrets.token_hex(5)}",
        named_by_user=identity.name is not None,
        fingerprints=b"",
        is_cohort=identity.is_cohort,
        revision=secrets.token_hex(8),
    )
    id: int = db.execute(created.returning(accounts.c.id)).scalar_one()
    return id


def is_made_up(name: str) -> bool:
    """Whether it looks like a name that `create` chose."""
    return re.fullmatch(r"data-[0-9a-f]{10}", name) is not None


def learn_patients(db: sa.Connection, index: Index, identity: DataIdentity) -> bool:
    """Tells accounts the patients of their texts, and says whether that was news to any.

    An account knows only texts if format 1 made it, or if its runs had no `group`. Where another
    account turns out to have charged the same patient, both get the charges of both.
    """
    records, has_learned = identity.records, False
    if not len(records.patients):
        return False
    rows, holders = index.text_hits(records.texts)
    teachers = [account.id for account in index.find(identity)]
    patient_rows, patient_holders = index.patient_hits(identity)
    learned: dict[int, NDArray[np.bool_]] = {}
    for id in teachers:
        is_news = _known((rows, holders), [id], len(records.texts))
        is_news[is_news] = ~contained(records.texts[is_news], _members(db, id, "owned texts"))
        if not is_news.any():
            continue
        has_learned = True
        _add(db, id, "patients", stored_patients(records, is_news), identity.site)
        _add(db, id, "owned texts", records.texts[is_news])
        # A stock phrase may have been someone else's when the account was charged for it.
        patients = distinct(records.patients[is_news & records.is_single])
        learned[id] = contained(records.patients, patients)
        others = {*patient_holders[learned[id][patient_rows]].tolist()}
        others |= {other for other, theirs in learned.items() if (theirs & learned[id]).any()}
        _share_charges(db, {id, *others})
    return has_learned


def unit_of(
    db: sa.Connection, index: Index, identity: DataIdentity, ids: Sequence[int], unit: str
) -> str:
    """The unit as the accounts first knew it. A renamed column is no new unit, a regrouping is."""
    if not len(identity.records.patients):
        return unit
    posted = sa.select(postings.c.reservation_id).where(postings.c.account_id.in_(ids))
    latest = sa.select(reservations.c.unit, reservations.c.plan).where(
        reservations.c.id.in_(posted)
    )
    row = db.execute(latest.order_by(reservations.c.id.desc()).limit(1)).first()
    if row is None or row.unit in (None, "record", unit):
        return unit
    records = identity.records
    is_known = _known(index.text_hits(records.texts), ids, len(records.texts)) & records.is_single
    pairs = distinct(*(_members(db, id, "ownerships") for id in ids))
    return str(row.unit) if contained(_ownerships(identity)[is_known], pairs).all() else unit


def note_ownerships(db: sa.Connection, account: int, identity: DataIdentity) -> None:
    """Remembers whose each text was in a run, for `unit_of`."""
    if len(identity.records.patients):
        _add(db, account, "ownerships", _ownerships(identity))


def touch(db: sa.Connection, account: int) -> None:
    """Has every process read the account's hashes again."""
    db.execute(accounts.update().filter_by(id=account).values(revision=secrets.token_hex(8)))


def _ownerships(identity: DataIdentity) -> Hashes:
    return identity.records.texts ^ identity.records.patients


def _known(
    hits: tuple[NDArray[np.int64], NDArray[np.int64]], ids: Sequence[int], records: int
) -> NDArray[np.bool_]:
    known = np.zeros(records, bool)
    known[hits[0][np.isin(hits[1], ids)]] = True
    return known


def _members(db: sa.Connection, account: int, kind: Kind, site: str = "") -> Hashes:
    mine = sa.select(members.c.hashes).filter_by(account_id=account, kind=kind, site=site)
    return unpack(db.scalar(mine))


def _add(db: sa.Connection, account: int, kind: Kind, hashes: Hashes, site: str = "") -> None:
    known = _members(db, account, kind, site)
    if len(together := distinct(known, hashes)) > len(known):
        key = {"account_id": account, "kind": kind, "site": site}
        db.execute(members.delete().filter_by(**key))
        db.execute(members.insert().values(**key, hashes=pack(together)))
        if kind == "patients":
            touch(db, account)


def _share_charges(db: sa.Connection, ids: Collection[int]) -> None:
    """Unless one of the accounts holds the reservations of all, each gets those of the others."""
    held = {
        id: set(db.scalars(sa.select(postings.c.reservation_id).filter_by(account_id=id)))
        for id in ids
    }
    every = set().union(*held.values())
    if every in held.values():
        return
    for id, own in held.items():
        missing = every - own
        db.execute(postings.insert(), [{"account_id": id, "reservation_id": r} for r in missing])
        theirs = sa.select(reservations.c.scope).where(reservations.c.id.in_(missing))
        passed = budgets.update().where(budgets.c.scope.in_({LIFETIME, *db.scalars(theirs)}))
        db.execute(passed.filter_by(account_id=id).values(set_beforehand=False))
        touch(db, id)
    # Sites of one run that paid into different accounts both held the patient, so their costs add.
    everywhere = set.intersection(*held.values())
    apart = reservations.c.id.in_(every - everywhere)
    for run_id in set(db.scalars(sa.select(reservations.c.run_id).where(apart))):
        of_run = set(db.scalars(sa.select(reservations.c.id).where(apart).filter_by(run_id=run_id)))
        if not any(of_run <= own for own in held.values()):
            joined = {"part": "sites that share patients", "revision": reservations.c.revision + 1}
            db.execute(reservations.update().where(reservations.c.id.in_(of_run)).values(joined))
