"""Admits plans under the budgets of every account that their records belong to."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from fedml_ops.errors import START_ANEW, RefusedError
from fedml_ops.privacy import totals
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.history import LIFETIME, History, Line
from fedml_ops.protocol.messages import Receipt
from fedml_ops.protocol.receipts import ledger_id
from fedml_ops.protocol.release import Spending
from fedml_ops.site.data.identity import Fingerprints
from fedml_ops.site.ledger import accounts, changes, database, tables, units, withdrawals
from fedml_ops.site.ledger.admission import admit, require_budget
from fedml_ops.site.ledger.changes import StoredIdentity, UnitSet
from fedml_ops.site.ledger.database import LostChargesError
from fedml_ops.site.ledger.history import Histories
from fedml_ops.site.ledger.journal import LedgerJournal
from fedml_ops.site.ledger.matching import DataIdentity, Indexer
from fedml_ops.site.ledger.reservation import Booking, Presence, Reservation, free_dead
from fedml_ops.site.ledger.statement import Statement, make_statement
from fedml_ops.site.ledger.transactions import LedgerDatabase
from fedml_ops.site.ledger.unit_register import UnitRegister
from fedml_ops.site.ledger.warnings import account_warnings


@dataclass(frozen=True)
class Preview:
    """What a site's data has cost, and will have cost after a run."""

    before: Spending
    after: Spending
    warnings: tuple[str, ...]
    private_notes: tuple[str, ...]
    """They count units, so they never leave the site."""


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
            histories = [self._history(db, account) for account in ids]
            require_budget(histories, line)
            withdrawals.require_ids(db, identity, ids)
            for account in ids:
                for scope in dict.fromkeys((LIFETIME, booking.scope)):
                    admit(self._history(db, account, scope), scope, line, planned)
            notes = units.attendance(db, booking, histories, line).notes
            warnings = account_warnings(db, identity, histories)
        if accounts.needs_new_account(identity, found):
            histories.insert(0, History(identity.name or "new", is_cohort=identity.is_cohort))
        before = {h.account: h.spending(h.charged, delta) for h in histories}
        after = {h.account: h.spending([*h.committed, *planned], delta) for h in histories}
        return Preview(
            totals.overall(before, "account"), totals.overall(after, "account"), warnings, notes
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
            units.require_own(db, booking)
            index = self._index(db)
            line = self._line(db, booking, [account.id for account in index.find(identity)])
            ids = accounts.join(db, index, identity)
            store.record(db)
            self._admit(db, ids, line, is_resumed=False)
            accounts.note_ownerships(db, ids[0], identity)
            present = self._present(db, booking, ids, line)
            changes.insert_unit_set(db, unit_set := units.unit_set(booking, present))
            reserved = self._reserved(db, booking, ids, line, unit_set)
            id = changes.insert_reservation(db, reserved, ids)
            changes.update_reservation(db, id, is_open=True)
            store.record(db, reserved)
        return Reservation(store, id, booking.run_id, booking.plan, present)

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
            line = self._line(db, booking, posted)
            present: Presence | None = self._present(db, booking, posted, line) if row else None
            unit_set = units.unit_set(booking, present) if present else UnitSet()
            if present and row and row.unit_set:
                unit_set = changes.read_unit_set(db, row.unit_set)
                present = units.resumed(booking, unit_set, present)
            if not (
                row
                and plan
                and present is not None
                and plan.differs_only_in_timing(booking.plan)
                and row.scope == booking.scope
                and not found.isdisjoint(posted)
            ):
                raise RefusedError(
                    f"Site {site!r} cannot go on with this run: its records or its ledger are "
                    "not those that the run began with, or one of its units was withdrawn since. "
                    f"If a file changed by mistake, restore it and resume. Otherwise: {START_ANEW}"
                )
            plan = plan.model_copy(update={"breaches": booking.plan.breaches})
            changes.update_reservation(
                db, row.id, is_open=True, plan=plan.model_dump_json(), **changes.this_process()
            )
            # Journalled again, since a crash may have kept it from the journal the first time.
            again = self._reserved(db, replace(booking, plan=plan), posted, line, unit_set)
            store.record(db, again)
            self._admit(db, posted, line, is_resumed=True)
        return Reservation(store, row.id, run_id, plan, present)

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
                    is_first = beforehand[history.account] = _is_first_budget(
                        history, budget, replace
                    )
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

    @property
    def register(self) -> UnitRegister:
        """What it knows of single units."""
        return UnitRegister(self._store, self._index, self._history)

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

    def _present(
        self, db: sa.Connection, booking: Booking, ids: Sequence[int], line: Line
    ) -> Presence:
        histories = [self._history(db, account) for account in ids]
        require_budget(histories, line)
        withdrawals.require_ids(db, booking.identity, ids)
        return units.attendance(db, booking, histories, line).present

    def _reserved(
        self, db: sa.Connection, booking: Booking, ids: Sequence[int], line: Line, used: UnitSet
    ) -> changes.Reserved:
        if journal := self._store.journal:
            journal.keep(used.digest, used.arrays)
        return changes.Reserved(
            identity=StoredIdentity.of(booking.identity, journal),
            accounts=changes.account_names(db, ids),
            unit_set=used.digest,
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


def _is_first_budget(history: History, new: Budget, replace: bool) -> bool:
    in_use = any(entry.releases for entry in history.committed)
    if history.budget and in_use and not replace:
        honest = history.budget.honest_sites
        same = f", with --honest-sites {honest}" * (honest != new.honest_sites)
        raise RefusedError(
            f"Account {history.account!r} has drawn on its budget of ε = "
            f"{history.budget.epsilon:g} at δ = {history.budget.delta:g}{same}. A limit that is "
            "changed afterwards is still enforced, but the total is then an estimate. To "
            "accept that, pass --replace."
        )
    return not in_use
