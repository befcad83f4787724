"""Questions to a ledger about single units and runs, and changes to its exclusion list."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import sqlalchemy as sa

from fedml_ops.privacy.totals import History
from fedml_ops.site.data.identity import (
    LARGE_OVERLAP,
    Fingerprints,
    Keys,
    Mask,
    contained,
    distinct,
    stored_forms,
)
from fedml_ops.site.ledger import changes, units
from fedml_ops.site.ledger.accounts import DataIdentity, Hits, Index, Indexer
from fedml_ops.site.ledger.database import LedgerDatabase
from fedml_ops.site.ledger.history import Histories
from fedml_ops.site.ledger.tables import reservations
from fedml_ops.site.ledger.units import Participation, exclusions


@dataclass(frozen=True)
class UnitHistory:
    accounts: list[History]
    """Those that know the unit."""
    parts: list[Participation]
    is_withdrawn: bool


@dataclass(frozen=True)
class UnitRegister:
    store: LedgerDatabase
    index: Indexer
    history: Histories

    def withdraw(self, names: Sequence[str], site: str, *, undo: bool) -> Mask:
        """Changes the exclusion list. Says which units were known, or with `undo`, were listed."""
        named = units.named_units(names, self.store.key)
        identity = DataIdentity(records=named, site=site, local_ids=bool(site))
        forms = (named.patients, named.patients[:, 2:], named.texts)
        hashes = {"hashes": distinct(*map(stored_forms, forms))}
        with self.store.transaction() as db:
            is_met = named.marking(_hits(self.index(db), identity).units)
            if undo:
                is_met = named.having(exclusions(db, identity))
                hashes = {"hashes": distinct(hashes["hashes"], named.keys.hashes)}
            self.store.make(db, changes.Withdrawn(site=site, undo=undo), hashes)
            self.store.journal_ahead()
        return is_met

    def withdrawn(self, identity: DataIdentity) -> Mask:
        """Which of its units are on the exclusion list."""
        with self.store.transaction() as db:
            units.require_ids(db, self.index(db), identity)
            return identity.records.having(exclusions(db, identity))

    def of_unit(self, name: str, site: str) -> UnitHistory:
        """With a `site`, the id is that site's own."""
        unit = units.named_units([name], self.store.key)
        identity = DataIdentity(records=unit, site=site, local_ids=bool(site))
        with self.store.transaction() as db:
            index = self.index(db)
            ids = set(_hits(index, identity).accounts.tolist())
            ids.update(index.ids[name] for name in index.paying(identity))
            accounts = [self.history(db, id) for id in sorted(ids)]
            entries = {(x.run_id, x.plan.site): x for history in accounts for x in history.entries}
            ordered = sorted(entries.values(), key=lambda entry: entry.created_at)
            parts = units.participations(db, ordered, unit)
            is_withdrawn = bool(unit.having(exclusions(db, identity)).any())
        return UnitHistory(accounts, parts, is_withdrawn)

    def recognise(self, records: Fingerprints) -> tuple[str | None, Mask]:
        """An account that has one of these patients or many of the records, and those it knows."""
        with self.store.transaction() as db:
            index = self.index(db)
        rows = np.flatnonzero(records.copies[:, 0] == 0)
        hits = index.lookup("texts").hits(Keys.of(records.texts[rows], rows))
        holders = set(index.lookup("patients").hits(records.keys).accounts.tolist())
        for account, count in zip(*np.unique(hits.accounts, return_counts=True), strict=True):
            if count >= LARGE_OVERLAP * min(len(rows), len(index.sets["texts"][account, ""])):
                holders.add(account)
        owner = min((index.names[account] for account in holders), default=None)
        return owner, np.isin(np.arange(len(records.texts)), hits.units)

    def known_runs(self, run_ids: Collection[str]) -> set[str]:
        """Those of which it has a reservation."""
        query = sa.select(reservations.c.run_id).where(reservations.c.run_id.in_(run_ids))
        with self.store.transaction() as db:
            return set(db.scalars(query))

    def trained_on(self, unit_set: str, records: Fingerprints) -> Mask:
        """Which of these units were on the training side of a run, or have a record that was."""
        with self.store.transaction() as db:
            trained = changes.read_unit_set(db, unit_set)["train"]
        return records.among(trained) | records.among(trained, records.single_keys())

    def trained_on_withdrawn(self, run_ids: Collection[str]) -> set[str]:
        """Those runs that trained on a unit which has since been withdrawn."""
        query = sa.select(*reservations.c["run_id", "site", "unit_set"]).where(
            reservations.c.run_id.in_(run_ids), reservations.c.unit_set.is_not(None)
        )
        found = set()
        with self.store.transaction() as db:
            for run_id, site, digest in db.execute(query).all():
                listed = exclusions(db, DataIdentity(site=site, local_ids=True))
                trained = changes.read_unit_set(db, digest)["train"] if len(listed) else listed
                if contained(np.append(listed, ~listed), trained).any():
                    found.add(run_id)
        return found


def _hits(index: Index, named: DataIdentity) -> Hits:
    """Of names that may each be an id or a text."""
    records = named.records
    by_text = index.lookup("texts").hits(Keys.of(records.texts, records.owners))
    return Hits(*map(np.concatenate, zip(index.patient_hits(named), by_text, strict=True)))
