"""Reads the journal entries of formats 2 and 3, which inferred accounts from the records."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import sqlalchemy as sa

from fedml_ops.protocol.charges import LIFETIME
from fedml_ops.site.data.identity import Hashes, contained, distinct, overlap_largely, stored_forms
from fedml_ops.site.ledger import accounts, tables
from fedml_ops.site.ledger.accounts import Index
from fedml_ops.site.ledger.journal import Arrays, LedgerJournal


def upgraded(
    db: sa.Connection, entry: dict[str, Any], journal: LedgerJournal
) -> dict[str, Any] | None:
    """Makes the changes to accounts that an entry implied, and returns what is left of it."""
    identity = entry.pop("identity", None)
    if "unit_set" in entry:
        entry["hashes"] = entry.pop("unit_set")
    if identity is None:
        return entry
    records, index = journal.arrays(identity["records"]), Index(db)
    alike = list(_alike(index, records))
    if entry["kind"] == "learned":
        for account in alike:
            known = contained(records["texts"], index.sets["texts"][account, ""])
            accounts.learn(db, account, identity["site"], _hashes(records, known))
        _share_runs(db, alike)
        return None
    names = list(entry.get("accounts") or entry["set_beforehand"])
    unlisted = [id for id in alike if index.names[id] not in names]
    inferred = [id for id in unlisted if accounts.is_inferred(index.names[id])]
    if names[0] not in index.ids and inferred:  # `data.id` gave it a name.
        accounts.update(db, inferred[0], name=names[0], named_by_user=True)
    first = accounts.opened(db, names[0], is_cohort=identity["is_cohort"])
    is_new = np.ones(len(records["texts"]), bool)
    for name in () if identity["name"] else names[1:]:
        is_new &= ~contained(records["texts"], index.sets["texts"][index.ids[name], ""])
    accounts.learn(db, first, identity["site"], _hashes(records, is_new))
    return entry


def _hashes(records: Arrays, rows: Any) -> dict[str, Hashes]:
    texts = distinct(records["texts"][rows])
    if not len(records["patients"]):
        return {"texts": texts}
    patients = stored_forms(np.c_[records["patients"], records["joined_patients"]][rows])
    return {"texts": texts, "owned texts": texts, "anchors": texts, "patients": patients}


def _alike(index: Index, records: Arrays) -> Iterator[int]:
    """The accounts that share a patient with the records, or many of their texts."""
    texts = distinct(records["texts"])
    by_patient = {
        account
        for (account, _), known in index.sets["patients"].items()
        if contained(records["patients"], known).any()
    }
    for (account, _), known in index.sets["texts"].items():
        if account in by_patient or overlap_largely(texts, known):
            yield account


def _share_runs(db: sa.Connection, ids: list[int]) -> None:
    """Accounts that turned out to have charged the same patient each got the runs of all."""
    postings, budgets = tables.postings, tables.budgets
    runs = sa.select(postings.c.reservation_id)
    held = {id: set(db.scalars(runs.filter_by(account_id=id))) for id in ids}
    if (every := set().union(*held.values())) in held.values():
        return
    for id, own in held.items():
        db.execute(
            postings.insert(), [{"account_id": id, "reservation_id": r} for r in every - own]
        )
        lifetime = budgets.update().filter_by(account_id=id, scope=LIFETIME)
        db.execute(lifetime.values(set_beforehand=False))
