"""Admits plans under the budgets of every account that their records belong to."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from fedml_ops import process
from fedml_ops.errors import START_ANEW, RefusedError
from fedml_ops.privacy import totals
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.history import LIFETIME, History, Line
from fedml_ops.protocol.messages import Receipt
from fedml_ops.protocol.receipts import ledger_id
from fedml_ops.protocol.release import Spending
from fedml_ops.site.data.identity import Fingerprints, contained, distinct, overlap_largely
from fedml_ops.site.ledger import accounts, changes, database, tables
from fedml_ops.site.ledger.admission import admit
from fedml_ops.site.ledger.changes import StoredIdentity
from fedml_ops.site.ledger.database import LostChargesError
from fedml_ops.site.ledger.history import Histories
from fedml_ops.site.ledger.journal import LedgerJournal
from fedml_ops.site.ledger.matching import DataIdentity, Indexer, unpack
from fedml_ops.site.ledger.reservation import Booking, Reservation, free_dead
from fedml_ops.site.ledger.statement import Statement, make_statement
from fedml_ops.site.ledger.tables import reservations
from fedml_ops.site.ledger.transactions import LedgerDatabase
from fedml_ops.site.ledger.warnings import account_warnings


@dataclass(frozen=True)
class Preview:
    """What a site's data has cost, and will have cost after a run."""

    before: Spending
    after: Spending
    warnings: tuple[str, ...]


class Ledger:
    """Accounts of data sets. Any number of processes may share one, by file or database URL.

    Raises:
        LostChargesError: From any method, while it is damaged or behind its `journal`.
    """

    def __init__(self, location: Path | str | None, journal: LedgerJournal | None = None) -> None:
        self._store = LedgerDatabase(location, journal)
        self._index, self._history = Indexer(), Histories()

    @property
    def key(self) -> bytes:
        """The secret behind fingerprints and validation splits."""
        return self._store.key

    @property
    def id(self) -> str:
        return ledger_id(self.key)

    def confirm(self, receipts: Sequence[Receipt]) -> None:
        """Raises `LostChargesError` unless it holds the charge of each receipt that it gave."""
        with self._store.transaction() as db:
            for receipt in receipts:
                if receipt.ledger == self.id and not is_charged(db, receipt):
                    raise LostChargesError(
                        f"it lacks a release that site {receipt.site!r} made in run "
                        f"{receipt.run_id}, so it is an older copy"
                    )

    def preview(self, booking: Booking) -> Preview:
        """Reserves nothing, and opens no account.

        Raises:
            RefusedError: A budget cannot pay for it.
        """
        identity, delta = booking.identity, booking.plan.delta
        with self._knowing(identity) as db:
            found = self._index(db).find(identity)
            ids = [account.id for account in found]
            line = self._line(db, booking, ids)
            planned = [line.planned] * booking.sites_in_part
            for account in ids:
                for scope in dict.fromkeys((LIFETIME, booking.scope)):
                    admit(self._history(db, account, scope), scope, line, planned)
            histories = [self._history(db, account) for account in ids]
            warnings = account_warnings(db, identity, histories)
        if accounts.needs_new_account(identity, found):
            histories.insert(0, History(identity.name or "new", is_cohort=identity.is_cohort))
        before = {h.account: h.spending(h.charged, delta) for h in histories}
        after = {h.account: h.spending([*h.committed, *planned], delta) for h in histories}
        return Preview(
            totals.overall(before, "account"), totals.overall(after, "account"), warnings
        )

    def reserve(self, booking: Booking) -> Reservation:
        """Sets the whole plan aside in every account that the records belong to.

        Raises:
            RefusedError: A budget cannot pay for it. Nothing is reserved.
        """
        if earlier := self.reservation(booking):
            if earlier.charged:
                raise RefusedError(
                    f"Site {booking.plan.site!r} has made releases for this run and has no "
                    f"journal of them. {START_ANEW}"
                )
            return self.reopen(booking)  # The process died before its journal was saved.
        identity, store = booking.identity, self._store
        with self._knowing(identity) as db:
            _require_own_units(db, booking)
            index = self._index(db)
            line = self._line(db, booking, [account.id for account in index.find(identity)])
            ids = accounts.join(db, index, identity)
            store.record(db)
            self._admit(db, ids, line, is_resumed=False)
            accounts.note_ownerships(db, ids[0], identity)
            changes.insert_unit_set(db, booking.units)
            reserved = self._reserved(db, booking, ids, line)
            id = changes.insert_reservation(db, reserved, ids)
            changes.update_reservation(db, id, is_open=True)
            store.record(db, reserved)
        return Reservation(store, id, booking.run_id, booking.plan)

    def reservation(self, booking: Booking) -> Reservation | None:
        """What an earlier `reserve` gave this site in this run, whether or not it has ended."""
        with self._store.transaction() as db:
            row = changes.find_reservation(db, booking.run_id, booking.plan.site)
        if row is None:
            return None
        return Reservation(self._store, row.id, row.run_id, changes.plan_of(row))

    def reopen(self, booking: Booking, made: Sequence[int] = ()) -> Reservation:
        """Sets aside again what an interrupted run has left. What it was charged stays charged.

        The releases that the run's journal shows as `made` are charged, if they are not.

        Raises:
            RefusedError: The records or the plan have changed, or a budget can no longer pay.
        """
        run_id, site, store = booking.run_id, booking.plan.site, self._store
        with store.transaction() as db:
            row = changes.find_reservation(db, run_id, site)
            if row and (lost := changes.insert_charges(db, row.id, made)):
                store.record(db, changes.Charged(run_id=run_id, site=site, positions=lost))
        with self._knowing(booking.identity) as db:
            posted, plan = (changes.posted(db, row.id), changes.plan_of(row)) if row else ([], None)
            found = {account.id for account in self._index(db).find(booking.identity)}
            if not (
                row
                and plan
                and plan.differs_only_in_timing(booking.plan)
                and row.scope == booking.scope
                and (row.unit_set == booking.units.digest or (not row.unit_set and found))
                and not found.isdisjoint(posted)
            ):
                raise RefusedError(
                    f"Site {site!r} cannot go on with this run: its records or its ledger are "
                    "not those that the run began with. Restore them, or start anew."
                )
            plan = plan.model_copy(update={"breaches": booking.plan.breaches})
            changes.update_reservation(
                db, row.id, is_open=True, plan=plan.model_dump_json(), **changes.this_process()
            )
            line = self._line(db, booking, posted)
            # Journalled again, since a crash may have kept it from the journal the first time.
            store.record(db, self._reserved(db, replace(booking, plan=plan), posted, line))
            self._admit(db, posted, line, is_resumed=True)
        return Reservation(store, row.id, run_id, plan)

    def set_budget(
        self,
        identity: DataIdentity,
        budget: Budget,
        *,
        scope: str = LIFETIME,
        replace: bool = False,
    ) -> list[Statement]:
        """Limits the accounts of `identity`. What they have already spent counts against it.

        Raises:
            RefusedError: Another budget has been drawn on, and `replace` is not set.
        """
        store = self._store
        with self._knowing(identity) as db:
            ids = accounts.join(db, self._index(db), identity)
            store.record(db)
            beforehand = {}
            for account in ids:
                history = self._history(db, account, scope)
                beforehand[history.account] = history.set_beforehand
                if history.budget != budget:
                    is_first = beforehand[history.account] = _is_first_budget(history, replace)
                    changes.replace_budget(db, account, scope, budget, set_beforehand=is_first)
            kept = StoredIdentity.of(identity, store.journal)
            store.record(
                db,
                changes.Limited(
                    identity=kept, scope=scope, budget=budget, set_beforehand=beforehand
                ),
            )
            return [make_statement(self._history(db, account, scope)) for account in ids]

    def histories(
        self, identity: DataIdentity | None = None, scope: str = LIFETIME
    ) -> list[History]:
        """The accounts of `identity`, or all accounts."""
        with self._knowing(identity or DataIdentity()) as db:
            if identity:
                ids = [account.id for account in self._index(db).find(identity)]
            else:
                ids = list(db.scalars(sa.select(tables.accounts.c.id).order_by("id")))
            return [self._history(db, id, scope) for id in ids]

    def statements(
        self, identity: DataIdentity | None = None, scope: str = LIFETIME
    ) -> list[Statement]:
        return [make_statement(history) for history in self.histories(identity, scope)]

    def paying(self, run_id: str, site: str) -> list[History]:
        """The accounts in which that site has reserved that run."""
        with self._store.transaction() as db:
            row = changes.find_reservation(db, run_id, site)
            return [self._history(db, id) for id in (changes.posted(db, row.id) if row else ())]

    def account_names(self, identity: DataIdentity) -> list[str]:
        with self._store.transaction() as db:
            return [account.name for account in self._index(db).find(identity)]

    def unit_of(self, identity: DataIdentity, unit: str) -> str:
        """See `accounts.unit_of`."""
        with self._store.transaction() as db:
            index = self._index(db)
            return accounts.unit_of(db, index, identity, [a.id for a in index.find(identity)], unit)

    def recognise(self, records: Fingerprints) -> tuple[str | None, NDArray[np.bool_]]:
        """An account with one of their patients or much of their text, and the texts known."""
        with self._store.transaction() as db:
            index = self._index(db)
        names = [index.accounts[id].name for id in index.same_data(DataIdentity(None, records))]
        is_known = np.isin(np.arange(len(records.texts)), index.text_hits(records.texts)[0])
        return min(names, default=None), is_known

    def back_up(self, path: Path) -> None:
        """Writes the ledger as it is at one moment, as a SQLite file. Runs may be going on."""
        with self._store.transaction() as db:
            database.write_copy(db, path)

    @contextmanager
    def _knowing(self, identity: DataIdentity) -> Iterator[sa.Connection]:
        """A transaction, before which the accounts learn their patients: a refusal keeps that."""
        store = self._store
        with store.transaction() as db:
            free_dead(store, db)
            if accounts.learn_patients(db, self._index(db), identity):
                store.record(
                    db, changes.Learned(identity=StoredIdentity.of(identity, store.journal))
                )
        with store.transaction() as db:
            yield db

    def _line(self, db: sa.Connection, booking: Booking, ids: Sequence[int]) -> Line:
        unit = accounts.unit_of(db, self._index(db), booking.identity, ids, booking.plan.unit)
        return Line(booking.run_id, booking.part, booking.plan, unit, booking.scope)

    def _reserved(
        self, db: sa.Connection, booking: Booking, ids: Sequence[int], line: Line
    ) -> changes.Reserved:
        if journal := self._store.journal:
            journal.keep(booking.units.digest, booking.units.arrays)
        return changes.Reserved(
            identity=StoredIdentity.of(booking.identity, journal),
            accounts=changes.account_names(db, ids),
            unit_set=booking.units.digest,
            run_id=booking.run_id,
            run_name=booking.run_name,
            part=booking.part,
            scope=booking.scope,
            plan=booking.plan,
            unit=line.planned.unit,
            time=time.time(),
        )

    def _admit(self, db: sa.Connection, ids: list[int], line: Line, *, is_resumed: bool) -> None:
        for account in ids:
            limited = sa.select(tables.budgets.c.scope).filter_by(account_id=account)
            for scope in sorted({LIFETIME, line.scope} & set(db.scalars(limited))):
                history = self._history(db, account, scope)
                if admit(history, scope, line, None if is_resumed else [line.planned]):
                    changes.close_budget(db, account, scope, line.run_id)
                    self._store.record(db)


def is_charged(db: sa.Connection, receipt: Receipt) -> bool:
    row = changes.find_reservation(db, receipt.run_id, receipt.site)
    if row is None:
        return False
    charged = changes.charged_positions(db, row.id)
    return receipt.position in charged or len(charged) == len(changes.plan_of(row).releases)


def _is_first_budget(history: History, replace: bool) -> bool:
    in_use = any(entry.releases for entry in history.committed)
    if history.budget and in_use and not replace:
        raise RefusedError(
            f"Account {history.account!r} has drawn on its budget of ε = "
            f"{history.budget.epsilon:g} at δ = {history.budget.delta:g}. A limit that is changed "
            "afterwards is still enforced, but the total is then an estimate. To accept that, "
            "pass --replace."
        )
    return not in_use


def _require_own_units(db: sa.Connection, booking: Booking) -> None:
    """Real sites that share a ledger can notice what a simulation does when it reads the files."""
    sets = tables.unit_sets
    query = sa.select(reservations.c.site, sets.c.train, sets.c.validation).where(
        reservations.c.unit_set == sets.c.digest,
        reservations.c.run_id == booking.run_id,
        (reservations.c.host != process.host()) | (reservations.c.pid != os.getpid()),
        reservations.c.is_open,
    )
    for site, train, validation in db.execute(query):
        own, theirs = (
            distinct(*booking.units.arrays.values()),
            distinct(unpack(train), unpack(validation)),
        )
        if booking.plan.unit == "record":
            is_shared = overlap_largely(own, theirs)
        else:
            is_shared = not booking.identity.local_ids and bool(contained(own, theirs).any())
        if is_shared:
            raise RefusedError(
                f"Site {booking.plan.site!r} holds units that site {site!r} holds too, who would "
                "pay at both. Keep each at one site, or set data.local_ids if ids only coincide."
            )
