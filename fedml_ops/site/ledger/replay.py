"""Makes again the changes that a ledger has lost. It only ever adds to what is charged."""

import time
from collections.abc import Sequence

import sqlalchemy as sa
from pydantic import TypeAdapter

from fedml_ops.errors import RefusedError
from fedml_ops.privacy.budget import Budget, total_epsilon
from fedml_ops.privacy.history import LIFETIME, Line
from fedml_ops.protocol.receipts import KeptReceipt
from fedml_ops.protocol.release import SitePlan
from fedml_ops.protocol.reports import SiteReport
from fedml_ops.site.ledger import accounts, changes, tables, withdrawals
from fedml_ops.site.ledger.changes import (
    Change,
    Charged,
    Limited,
    Reserved,
    StoredIdentity,
    UnitSet,
)
from fedml_ops.site.ledger.history import Histories
from fedml_ops.site.ledger.journal import LedgerJournal
from fedml_ops.site.ledger.ledger import is_charged
from fedml_ops.site.ledger.matching import DataIdentity, Indexer
from fedml_ops.site.ledger.transactions import add_change, has_change

_CHANGES: TypeAdapter[Change] = TypeAdapter(Change)
_ROUNDING = 1.01
"""Totals at different Rényi orders differ by less than this factor."""


class Replay:
    """Within one transaction. `new` lists the changes that the journal lacks, with their tokens."""

    def __init__(self, db: sa.Connection, journal: LedgerJournal) -> None:
        self._db, self._journal = db, journal
        self._index, self._history = Indexer(), Histories()
        self.new: list[tuple[str, str]] = []

    def journal(self) -> None:
        for line, token in self._journal.changes():
            if not has_change(self._db, token):
                if line != b"{}":
                    self._apply(_CHANGES.validate_json(line))
                add_change(self._db, token)

    def report(self, report: SiteReport) -> None:
        run_id, plan, spent = report.run_id, report.plan, report.spent
        row = changes.find_reservation(self._db, run_id, plan.site)
        if row is None:
            self._restore(run_id, plan, report.part or plan.site, report.scope, report.accounts)
        elif not changes.plan_of(row).differs_only_in_timing(plan):
            return  # A receipt has had all of it charged.
        elif set(report.charged) <= changes.charged_positions(self._db, row.id):
            return
        elif changes.plan_of(row) != plan:
            self._make(changes.Rescheduled(run_id=run_id, plan=plan))
        self._make(Charged(run_id=run_id, site=plan.site, positions=report.charged))
        if spent.limit is None or spent.search:
            return
        for name, id in self._named(report.accounts).items():
            if self._history(self._db, id).budget is None:
                limited = Limited(
                    identity=StoredIdentity.of(DataIdentity(name), self._journal),
                    scope=LIFETIME,
                    budget=Budget.of(spent.limit, spent.delta, spent.honest_sites),
                    set_beforehand={name: spent.certified and len(report.accounts) == 1},
                )
                self._make(limited)

    def receipt(self, receipt: KeptReceipt) -> None:
        """One more release may have been under way. A run that is not known is charged whole."""
        if is_charged(self._db, receipt):
            return
        if row := changes.find_reservation(self._db, receipt.run_id, receipt.site):
            positions = range(len(changes.plan_of(row).releases))[: receipt.position + 2]
        else:
            self._restore(
                receipt.run_id, receipt.plan, receipt.part, receipt.scope, receipt.accounts
            )
            positions = range(len(receipt.plan.releases))
        self._make(Charged(run_id=receipt.run_id, site=receipt.site, positions=tuple(positions)))

    def require_total(self, report: SiteReport) -> None:
        """Raises `RefusedError` if the site once signed for more than its accounts now hold."""
        if report.format_version == 1:  # It overstated some totals.
            return
        paying = changes.posted(self._db, self._reservation(report.run_id, report.plan.site))
        ids = {*paying, *self._named(report.accounts).values()}
        histories = [self._history(self._db, id) for id in ids]
        held = max(total_epsilon(history.charged, report.spent.delta) for history in histories)
        if held * _ROUNDING < report.spent.epsilon:
            raise RefusedError(
                f"Runs are still missing: site {report.plan.site!r} signed a total of ε = "
                f"{report.spent.epsilon:g} in run {report.run_id}, and only {held:g} is accounted "
                "for. Nothing was changed. Give a later backup with --from, or the privacy.json of "
                "each other run with --reports."
            )

    def _restore(
        self, run_id: str, plan: SitePlan, part: str, scope: str, names: Sequence[str]
    ) -> None:
        known = sa.select(tables.accounts.c.name).where(tables.accounts.c.fingerprints != b"")
        if not all(map(accounts.is_made_up, set(names) - set(self._db.scalars(known)))):
            # Any account without a name of its own may have been given that one since.
            unnamed = sa.select(tables.accounts.c.name).filter_by(named_by_user=False)
            names = [*names, *self._db.scalars(unnamed)]
        restored = Reserved(
            identity=None,
            accounts=tuple(names),
            unit_set=None,
            run_id=run_id,
            run_name="restored",
            part=part,
            scope=scope,
            plan=plan,
            unit=plan.unit,
            time=time.time(),
        )
        self._make(restored)

    def _make(self, change: Change) -> None:
        self._apply(change)
        self.new.append((change.model_dump_json(), add_change(self._db)))

    def _apply(self, change: Change) -> None:
        db = self._db
        match change:
            case changes.Learned():
                accounts.learn_patients(db, self._index(db), change.identity.read(self._journal))
            case Limited():
                self._limit(change)
            case Reserved():
                self._reserve(change)
            case Charged():
                id = self._reservation(change.run_id, change.site)
                changes.insert_charges(db, id, change.positions)
            case changes.Withdrawn():
                hashes = self._journal.arrays(change.hashes)["hashes"]
                withdrawals.change(db, change.site, hashes, undo=change.undo)
            case changes.Rescheduled():
                id = self._reservation(change.run_id, change.plan.site)
                changes.update_reservation(db, id, plan=change.plan.model_dump_json())

    def _limit(self, change: Limited) -> None:
        db, identity = self._db, change.identity.read(self._journal)
        ids = accounts.join(db, self._index(db), identity, next(iter(change.set_beforehand)))
        add_change(db)
        for history, id in [(self._history(db, id, change.scope), id) for id in ids]:
            if history.budget != change.budget:
                is_first = change.set_beforehand.get(history.account, False)
                changes.replace_budget(db, id, change.scope, change.budget, set_beforehand=is_first)
                self._close_if_whole(id, change.scope, change.budget, history.lines)

    def _reserve(self, change: Reserved) -> None:
        db, ids = self._db, []
        if change.identity:
            identity = change.identity.read(self._journal)
            ids = accounts.join(db, self._index(db), identity, change.accounts[0])
            accounts.note_ownerships(db, ids[0], identity)
            changes.insert_unit_set(db, UnitSet(**self._journal.arrays(str(change.unit_set))))
        if changes.find_reservation(db, change.run_id, change.plan.site):
            return
        known = self._named(change.accounts)
        for name in () if change.identity else set(change.accounts) - set(known):
            ids.append(
                accounts.create(db, name, DataIdentity(None if accounts.is_made_up(name) else name))
            )
        ids = list(dict.fromkeys([*ids, *known.values()]))
        changes.insert_reservation(db, change, ids)
        add_change(db)
        line = Line(change.run_id, change.part, change.plan, change.unit)
        for id in ids:
            accounts.touch(db, id)
            for scope in {LIFETIME, change.scope}:
                if budget := self._history(db, id, scope).budget:
                    self._close_if_whole(id, scope, budget, [line])

    def _close_if_whole(
        self, account: int, scope: str, budget: Budget, lines: Sequence[Line]
    ) -> None:
        for line in lines:
            if budget.admission([line.planned]) == "whole":
                changes.close_budget(self._db, account, scope, line.run_id)

    def _named(self, names: Sequence[str]) -> dict[str, int]:
        known = self._index(self._db).accounts.values()
        return {account.name: account.id for account in known if account.name in names}

    def _reservation(self, run_id: str, site: str) -> int:
        if row := changes.find_reservation(self._db, run_id, site):
            return int(row.id)
        raise RefusedError(
            f"The journal charges run {run_id}, which it never reserved. Nothing was changed. "
            "Give a backup from after that run began with --from."
        )
