"""The exclusion list: keyed hashes of the patients and records that no later run may use."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import sqlalchemy as sa

from fedml_ops.errors import PrivateRefusalError
from fedml_ops.site.data.identity import (
    Fingerprints,
    Hashes,
    contained,
    distinct,
    no_hashes,
    patient_hashes,
)
from fedml_ops.site.data.units import record_units
from fedml_ops.site.ledger.accounts import DataIdentity, Index
from fedml_ops.site.ledger.tables import pack, unpack, withdrawals
from fedml_ops.spelling import canonical

_NAME_THE_COLUMN = (
    "Set data.group to the column that says whose a row is. If these are other people, give them "
    "an account of their own with data.id."
)
_WITHDRAW_AGAIN = (
    "Withdraw each such patient under the new id too. Then `--undo` the old id for this run, and "
    "withdraw it again afterwards: it is what marks the earlier models."
)


def named_units(names: Sequence[str], key: bytes) -> Fingerprints:
    """Each name is a patient's id or a record's text, and is hashed as both."""
    records = record_units([tuple(name.split("\t")) for name in names], np.zeros(len(names)))
    patients = patient_hashes(list(map(canonical, names)), key)
    return replace(Fingerprints.of(records, key, grouped=False), patients=patients)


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


def require_ids(db: sa.Connection, index: Index, identity: DataIdentity) -> None:
    """Refuses data in which a withdrawn patient of its accounts could not be found."""
    if identity.records.is_grouped and not identity.new_ids:
        return
    withdrawn, names = read(db, identity), index.paying(identity)
    for (account, _), patients in index.sets["patients"].items():
        if (name := index.names[account]) in names and contained(withdrawn, patients).any():
            fix = _WITHDRAW_AGAIN if identity.new_ids else _NAME_THE_COLUMN
            raise PrivateRefusalError(
                f"A patient of account {name!r} is on the exclusion list, and without their id "
                f"their records cannot be found. {fix}"
            )
