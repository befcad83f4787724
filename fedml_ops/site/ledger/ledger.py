"""Admits plans under the budgets of their declared accounts, and says which units take part."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import sqlalchemy as sa

from fedml_ops.common.errors import PrivateRefusalError, RefusedError
from fedml_ops.privacy import totals
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.totals import History, unit_of
from fedml_ops.protocol.charges import LIFETIME, LedgerEntry, Spending
from fedml_ops.protocol.messages import Receipt
from fedml_ops.protocol.receipts import ledger_id
from fedml_ops.protocol.release import SIDES, Side
from fedml_ops.reporting import figures
from fedml_ops.site.data.identity import (
    Fingerprints,
    Hashes,
    Mask,
    distinct,
    no_hashes,
    stored_forms,
)
from fedml_ops.site.ledger import accounts, changes, database, tables, units
from fedml_ops.site.ledger.accounts import DataIdentity, Indexer, Membership, lesson, membership
from fedml_ops.site.ledger.admission import admit, is_first_budget, require_budget
from fedml_ops.site.ledger.database import LedgerDatabase, LostChargesError, add_change
from fedml_ops.site.ledger.history import Histories, Statement, make_statement
from fedml_ops.site.ledger.journal import LedgerJournal
from fedml_ops.site.ledger.reservation import Booking, Presence, Reservation, free_dead
from fedml_ops.site.ledger.unit_register import UnitRegister
from fedml_ops.site.ledger.units import exclusions


@dataclass(frozen=True)
class Preview:
    """What a site's accounts have cost, and will have cost after a run."""

    before: Spending
    after: Spending
    notes: tuple[str, ...]
    """They count units, so they never leave the site."""


class Ledger:
    """Accounts of data sets. Any number of processes may share one, by file or database URL.

    Raises:
        LostChargesError: From any method, while it is damaged or behind its `journal`.
    """

    def __init__(self, location: Path | str | None, journal: LedgerJournal | None = None) -> None:
        self._store = LedgerDatabase(location, journal)
        self._index, self._history = Indexer(), Histories()
        self._membership = lru_cache(maxsize=1)(membership)  # Pooled sites all ask for the same.

    @property
    def key(self) -> bytes:
        """The secret behind fingerprints and validation splits."""
        return self._store.key

    @property
    def id(self) -> str:
        return ledger_id(self.key)

    def confirm(self, receipts: Sequence[Receipt]) -> None:
        """Raises `RefusedError` unless it holds the charge of each receipt."""
        with self._store.transaction() as db:
            unmet = [receipt for receipt in receipts if not is_charged(db, receipt)]
            for receipt in (receipt for receipt in unmet if receipt.ledger == self.id):
                if self._store.journal:
                    self._store.journal.note_unmet(receipt)
                raise LostChargesError.lacking(receipt)
        if sites := list(dict.fromkeys(receipt.site for receipt in unmet)):
            raise database.other_ledger(sites)

    def default_account(self, site: str) -> str:
        with self._store.transaction() as db:
            return accounts.default_account(db, site)

    def notes(self, identity: DataIdentity) -> list[str]:
        """What the data's owner should know before a run. They never leave the site."""
        with self._transaction() as db:
            found, paying = self._membership(self._index(db), identity), self._paying(db, identity)
            withdrawn = int(identity.records.having(exclusions(db, identity)).sum())
            limited = sa.select(tables.accounts.c.name).filter_by(is_cohort=False)
            other = db.scalar(limited.join(tables.budgets).filter_by(scope=LIFETIME))
            untaught = accounts.without_patients(db) - {history.account for history in paying}
        notes, name = list(found.notes), identity.accounts[0]
        if withdrawn:
            gone = figures.count(withdrawn, "withdrawn unit")
            notes.append(f"{identity.owner} has {gone}, left out of every sum.")
        knows_its_units = all(entry.unit_set for entry in paying[0].entries)
        if identity.is_default and found.is_all_new and paying[0].has_released and knows_its_units:
            notes.append(
                f"{identity.owner} is charged to its default account {name!r}, where earlier runs "
                "had none of these units, so their costs add up. If these are other people, give "
                f"them an account of their own: `{identity.id_line(['NAME'])}`."
            )
        if untaught and found.is_all_new and identity.records.is_grouped:
            notes.append(
                f"Account {min(untaught)!r} knows its texts but not its patients, so it cannot "
                "tell whether these are the same. Teach it first, with `fedml-ops budget show` on "
                "a pipeline that reads its files with data.group."
            )
        if other and not any(history.budget for history in paying):
            notes.append(
                f"{identity.owner} is charged to account {name!r}, which has no budget, though "
                f"account {other!r} has one. Run `fedml-ops budget set` first: a budget that is "
                "set after a run guarantees nothing."
            )
        return notes

    def preview(self, booking: Booking) -> Preview:
        """Reserves nothing, and opens no account.

        Raises:
            RefusedError: A budget cannot pay for it, or the units belong to other accounts.
        """
        with self._transaction() as db:
            self._require_members(db, booking.identity)
            histories = self._paying(db, booking.identity)
            entry = _entry(booking, histories)
            self._admit(db, booking.identity, entry, is_resumed=False)
            _, notes = self._present(db, booking, histories, entry)
        delta = booking.plan.delta
        before = {h.account: h.spending(h.charged, delta) for h in histories}
        after = {h.account: h.spending([*h.committed, entry.planned], delta) for h in histories}
        return Preview(totals.overall(before, "account"), totals.overall(after, "account"), notes)

    def reserve(self, booking: Booking) -> Reservation:
        """Sets the whole plan aside in every account that pays for it.

        Raises:
            RefusedError: As from `preview`. Nothing is reserved.
        """
        if earlier := self.reservation(booking.run_id, booking.plan.site):
            if earlier.charged:
                raise RefusedError(
                    f"Site {booking.plan.site!r} has made releases for this run and has no "
                    f"journal of them.",
                    resumable=False,
                )
            return self.reopen(booking)  # The process died before its journal was saved.
        identity = booking.identity
        with self._transaction() as db:
            self._require_members(db, identity)
            histories = self._paying(db, identity)
            entry = _entry(booking, histories)
            closed = self._admit(db, identity, entry, is_resumed=False)
            present, _ = self._present(db, booking, histories, entry)
            self._claim(db, identity)
            unit_set: dict[str, Hashes] = dict.fromkeys(SIDES, no_hashes())
            unit_set |= {
                side: stored_forms(identity.records.ids[booking.units[side]][kept])
                for side, kept in present.items()
            }
            return self._open(db, booking, histories, entry, closed, unit_set, present)

    def reservation(self, run_id: str, site: str) -> Reservation | None:
        """What an earlier `reserve` gave that site in that run, whether or not it has ended."""
        with self._store.transaction() as db:
            row = changes.find_reservation(db, run_id, site)
        return Reservation(self._store, row.id, run_id, changes.plan_of(row)) if row else None

    def reopen(self, booking: Booking, made: Sequence[int] = ()) -> Reservation:
        """Sets aside again what an interrupted run has left, with the plan and accounts it had.

        The releases that the run's journal shows as `made` are charged, if they are not.

        Raises:
            RefusedError: The records have changed, or a budget can no longer pay.
        """
        run_id, site, records = booking.run_id, booking.plan.site, booking.identity.records
        with self._store.transaction() as db:
            if (row := changes.find_reservation(db, run_id, site)) is None:
                raise changed_records(site)
            if lost := tuple(sorted(set(made) - changes.charged_positions(db, row.id))):
                self._store.make(db, changes.Charged(run_id=run_id, site=site, positions=lost))
        plan = changes.plan_of(row)
        with self._transaction() as db:
            names = tuple(map(self._index(db).names.__getitem__, changes.posted(db, row.id)))
            identity = replace(booking.identity, accounts=names)
            stored = changes.read_unit_set(db, row.unit_set) if row.unit_set else None
            if (plan.split, row.scope) != (booking.plan.split, booking.scope) or (
                stored and not _holds_all(records, stored)
            ):
                raise changed_records(site)
            units.require_ids(db, self._index(db), identity)
            booking = replace(booking, identity=identity, plan=plan)
            entry = LedgerEntry(run_id, row.part, plan, row.unit, row.scope)
            histories = [self._named(db, name) for name in names]
            present, _ = self._present(db, booking, histories, entry)
            if stored:
                known = {
                    side: records.among(stored[side])[at] for side, at in booking.units.items()
                }
                present = {side: kept & known[side] for side, kept in present.items()}
            else:
                self._claim(db, identity)
            changes.update_reservation(db, row.id, is_open=True)
            add_change(db)
            closed = self._admit(db, identity, entry, is_resumed=True)
            # Journalled again, since a crash may have kept it from the journal the first time.
            return self._open(db, booking, histories, entry, closed, stored, present)

    def set_budget(
        self,
        identity: DataIdentity,
        budget: Budget,
        *,
        scope: str = LIFETIME,
        replace: bool = False,
        keep_filter: bool = False,
    ) -> list[Statement]:
        """Limits the declared accounts, and gives them the units. What is spent counts against it.

        With `keep_filter`, a budget that differs only in its filter stays as it is.

        Raises:
            RefusedError: Another budget has been drawn on, and `replace` is not set; or the units
                belong to other accounts.
        """
        with self._transaction() as db:
            if refusal := self._members(db, identity).refusal:
                raise PrivateRefusalError(refusal)
            self._claim(db, identity)
            for name in identity.accounts:
                history = self._named(db, name, scope)
                old = history.budget if keep_filter else None
                new = old if old and old.terms == budget.terms else budget
                beforehand = {name: is_first_budget(history, new, replace=replace)}
                self._store.make(
                    db, changes.Limited(scope=scope, budget=new, set_beforehand=beforehand)
                )
            statements = [make_statement(self._named(db, n, scope)) for n in identity.accounts]
            self._store.journal_ahead()
        return statements

    def teach(self, identity: DataIdentity) -> None:
        """Tells the account whose its records are, where it knows them without their patients."""
        with self._transaction() as db:
            if news := lesson(self._index(db), identity):
                claimed = changes.Claimed(account=identity.accounts[0], site=identity.site)
                self._store.make(db, claimed, news)

    def histories(
        self, identity: DataIdentity | None = None, scope: str = LIFETIME
    ) -> list[History]:
        """The accounts that pay for `identity` and exist already, or all accounts."""
        with self._transaction() as db:
            index = self._index(db)
            names = index.paying(identity) if identity else index.ids
            return [self._named(db, name, scope) for name in names if name in index.ids]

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
            return self._index(db).paying(identity)

    @property
    def register(self) -> UnitRegister:
        """What it knows of single units."""
        return UnitRegister(self._store, self._index, self._history)

    def back_up(self, path: Path) -> None:
        """Writes the ledger as it is at one moment, as a SQLite file. Runs may be going on."""
        with self._store.transaction() as db:
            database.write_copy(db, path)

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        with self._store.transaction() as db:
            free_dead(db)
            yield db

    def _named(self, db: sa.Connection, name: str, scope: str = LIFETIME) -> History:
        id = accounts.find(db, name)
        return History(name) if id is None else self._history(db, id, scope)

    def _paying(self, db: sa.Connection, identity: DataIdentity) -> list[History]:
        return [self._named(db, name) for name in self._index(db).paying(identity)]

    def _members(self, db: sa.Connection, identity: DataIdentity) -> Membership:
        return self._membership(self._index(db), identity)

    def _require_members(self, db: sa.Connection, identity: DataIdentity) -> None:
        if refusal := self._members(db, identity).refusal:
            raise PrivateRefusalError(refusal)
        units.require_ids(db, self._index(db), identity)

    def _claim(self, db: sa.Connection, identity: DataIdentity) -> None:
        name, news = identity.accounts[0], self._members(db, identity).news
        if news or accounts.find(db, name) is None:
            claimed = changes.Claimed(
                account=name, site=identity.site, is_cohort=identity.is_cohort
            )
            self._store.make(db, claimed, news)

    def _admit(
        self, db: sa.Connection, identity: DataIdentity, entry: LedgerEntry, *, is_resumed: bool
    ) -> list[tuple[str, str]]:
        """Returns the accounts and scopes whose budget the plan closes."""
        require_budget(histories := self._paying(db, identity), entry)
        apart = identity.id_line(["NAME"]) if identity.is_default else None
        planned, closed = None if is_resumed else [entry.planned], []
        for history in histories:
            for scope in dict.fromkeys((LIFETIME, entry.scope)):
                if admit(self._named(db, history.account, scope), scope, entry, planned, apart):
                    closed.append((history.account, scope))
        return closed

    def _present(
        self, db: sa.Connection, booking: Booking, histories: Sequence[History], entry: LedgerEntry
    ) -> tuple[Presence, tuple[str, ...]]:
        """Who takes part: the accounts' members, less the withdrawn and those who cannot pay."""
        identity, present, spent = booking.identity, dict[Side, Mask](), 0
        is_member, withdrawn = self._members(db, identity).is_member, exclusions(db, identity)
        for side, at in booking.units.items():
            own = identity.records.select(at)
            present[side] = is_member[at] & ~(own.having(withdrawn) | booking.skipped)
            present[side] &= units.at_other_sites(db, booking, own) < identity.sites_per_person
            if booking.plan.leaves_out:
                can_pay = units.can_pay(db, histories, own, entry, side)
                spent += int((present[side] & ~can_pay).sum())
                present[side] &= can_pay
        everyone = sum(map(len, present.values()))
        note = (
            f"Site {booking.plan.site!r} leaves out {spent:,} of {everyone:,} units, which cannot "
            "afford this run."
        )
        if 2 * spent > everyone:
            note += " Its sums will be mostly noise: lower privacy.epsilon, or give it new units."
        return present, (note,) if spent else ()

    def _open(
        self,
        db: sa.Connection,
        booking: Booking,
        histories: Sequence[History],
        entry: LedgerEntry,
        closed: Sequence[tuple[str, str]],
        unit_set: changes.UnitSet | None,
        present: Presence,
    ) -> Reservation:
        run_id, plan = booking.run_id, booking.plan
        reserved = changes.Reserved(
            accounts=tuple(history.account for history in histories),
            run_id=run_id,
            run_name=booking.run_name,
            part=entry.part,
            scope=booking.scope,
            plan=plan,
            unit=entry.planned.ledger_unit,
            time=time.time(),
        )
        self._store.make(db, reserved, unit_set)
        id = changes.reservation_id(db, run_id, plan.site)
        changes.update_reservation(db, id, is_open=True, **changes.this_process())
        for name, scope in closed:
            changes.close_budget(db, accounts.opened(db, name), scope, run_id)
        return Reservation(self._store, id, run_id, plan, present)


def is_charged(db: sa.Connection, receipt: Receipt) -> bool:
    row = changes.find_reservation(db, receipt.run_id, receipt.site)
    if row is None:
        return False
    charged = changes.charged_positions(db, row.id)
    return receipt.position in charged or len(charged) == len(changes.plan_of(row).releases)


def changed_records(site: str) -> PrivateRefusalError:
    return PrivateRefusalError(
        f"Site {site!r} cannot go on with this run: its records or its ledger are not those that "
        f"the run began with. If a file changed by mistake, restore it and resume. Otherwise:",
        resumable=False,
    )


def _entry(booking: Booking, histories: Sequence[History]) -> LedgerEntry:
    plan = booking.plan
    unit = unit_of(histories, plan.unit, new_ids=plan.new_ids)
    return LedgerEntry(booking.run_id, plan.site, plan, unit, booking.scope)


def _holds_all(records: Fingerprints, stored: changes.UnitSet) -> bool:
    hashes, found = distinct(*stored.values()), records.keys.hashes
    return bool((np.isin(hashes, found) | np.isin(~hashes, found)).all())
