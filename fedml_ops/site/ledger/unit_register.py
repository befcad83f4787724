"""Questions to a ledger about single units and runs, and changes to its exclusion list."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from fedml_ops.privacy.history import History
from fedml_ops.site.data.identity import Hashes, UnitIds, digest, distinct
from fedml_ops.site.ledger import changes, units, withdrawals
from fedml_ops.site.ledger.history import Histories
from fedml_ops.site.ledger.matching import DataIdentity, Indexer
from fedml_ops.site.ledger.tables import reservations
from fedml_ops.site.ledger.transactions import LedgerDatabase
from fedml_ops.site.ledger.units import Participation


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

    def withdrawn(self, identity: DataIdentity) -> Hashes:
        with self.store.transaction() as db:
            return withdrawals.read(db, identity)

    def withdraw(self, names: Sequence[str], site: str, *, undo: bool) -> NDArray[np.bool_]:
        """Changes the exclusion list, and says which of the units an account knows."""
        records, ids = withdrawals.named_units(names, self.store.key)
        hashes = distinct(ids.stored(), ids.texts)
        with self.store.transaction() as db:
            if self.store.journal:
                self.store.journal.keep(digest([hashes]), {"hashes": hashes})
            withdrawals.change(db, site, hashes, undo=undo)
            self.store.record(db, changes.Withdrawn(site=site, hashes=digest([hashes]), undo=undo))
            index, identity = self.index(db), DataIdentity(None, records, site, bool(site))
            known = np.append(index.patient_hits(identity)[0], index.text_hits(ids.texts)[0])
        return np.isin(np.arange(len(names)), known)

    def of_unit(self, name: str, site: str) -> UnitHistory:
        """With a `site`, the id is that site's own."""
        records, unit = withdrawals.named_units([name], self.store.key)
        identity = DataIdentity(None, records, site, local_ids=bool(site))
        with self.store.transaction() as db:
            accounts = [self.history(db, found.id) for found in self.index(db).find(identity)]
            lines = {(x.run_id, x.plan.site): x for history in accounts for x in history.lines}
            ordered = sorted(lines.values(), key=lambda line: line.created_at)
            parts = units.participations(db, ordered, unit)
            is_withdrawn = bool(unit.touching(withdrawals.read(db, identity)).any())
        return UnitHistory(accounts, parts, is_withdrawn)

    def known_runs(self, run_ids: Collection[str]) -> set[str]:
        """Those of which it has a reservation."""
        query = sa.select(reservations.c.run_id).where(reservations.c.run_id.in_(run_ids))
        with self.store.transaction() as db:
            return set(db.scalars(query))

    def trained_on(self, unit_set: str, ids: UnitIds) -> NDArray[np.bool_]:
        """Which of these units were on the training side of a run."""
        with self.store.transaction() as db:
            return ids.touching(changes.read_unit_set(db, unit_set).train)
