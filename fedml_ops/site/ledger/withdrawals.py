"""The exclusion list: keyed hashes of the patients and records that no later run may use."""

from collections.abc import Sequence

import numpy as np
import sqlalchemy as sa

from fedml_ops.errors import RefusedError
from fedml_ops.site.data.identity import (
    Fingerprints,
    Hashes,
    UnitIds,
    contained,
    distinct,
    no_hashes,
    text_identity,
)
from fedml_ops.site.ledger.matching import DataIdentity, pack, unpack
from fedml_ops.site.ledger.tables import members, withdrawals
from fedml_ops.spelling import canonical


def named_units(names: Sequence[str], key: bytes) -> tuple[Fingerprints, UnitIds]:
    """Each name is a patient's id or a record's text, and is hashed as both."""
    texts = [text_identity(tuple(name.split("\t"))) for name in names]
    records = Fingerprints.of_rows(texts, list(map(canonical, names)), key)
    return records, UnitIds.of(records, np.arange(len(names) + 1))


def read(db: sa.Connection, identity: DataIdentity) -> Hashes:
    """Those that hold for this data. With ids of its own, another site's list does not."""
    query = sa.select(withdrawals.c.hashes)
    if identity.local_ids:
        query = query.where(withdrawals.c.site.in_(["", identity.site]))
    return distinct(no_hashes(), *map(unpack, db.scalars(query)))


def change(db: sa.Connection, site: str, hashes: Hashes, *, undo: bool) -> None:
    lists = {row.site: unpack(row.hashes) for row in db.execute(withdrawals.select())}
    if undo:
        changed = {s: own[~contained(own, hashes)] for s, own in lists.items() if site in ("", s)}
    else:
        changed = {site: distinct(lists.get(site, no_hashes()), hashes)}
    for name, own in changed.items():
        db.execute(withdrawals.delete().filter_by(site=name))
        db.execute(withdrawals.insert().values(site=name, hashes=pack(own)))


def require_ids(db: sa.Connection, identity: DataIdentity, accounts: Sequence[int]) -> None:
    """Raises `RefusedError` for data without patients' ids, if a withdrawn one may be in it."""
    if len(identity.records.patients) or not len(withdrawn := read(db, identity)):
        return
    known = sa.select(members.c.hashes).filter_by(kind="patients")
    for patients in db.scalars(known.where(members.c.account_id.in_(accounts))):
        if contained(withdrawn, unpack(patients)).any():
            raise RefusedError(
                "A patient of this data is on the exclusion list, and without their id their "
                "records cannot be found. Set data.group to the column that says whose a row is."
            )
