"""Makes again the changes that a ledger has lost. It only ever adds to what is charged."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa
from pydantic import TypeAdapter

from fedml_ops.common.errors import RefusedError
from fedml_ops.privacy.budget import Budget, total_epsilon
from fedml_ops.protocol.charges import LIFETIME
from fedml_ops.protocol.messages import Receipt
from fedml_ops.protocol.receipts import KeptReceipt
from fedml_ops.protocol.release import Filter, SitePlan
from fedml_ops.protocol.reports import SiteReport
from fedml_ops.site.data.identity import Hashes, contained, distinct, overlap_largely, stored_forms
from fedml_ops.site.ledger import accounts, changes, tables
from fedml_ops.site.ledger.accounts import Index
from fedml_ops.site.ledger.changes import Change, Charged, Limited, Reserved
from fedml_ops.site.ledger.database import add_change, has_change
from fedml_ops.site.ledger.history import Histories
from fedml_ops.site.ledger.journal import BEGINNING, Arrays, LedgerJournal
from fedml_ops.site.ledger.ledger import is_charged

_CHANGES: TypeAdapter[Change] = TypeAdapter(Change)
_ROUNDING = 1.01
"""Totals at different Rényi orders differ by less than this factor."""


class Replay:
    """Within one transaction. `new` lists the changes that the journal lacks, with their tokens."""

    def __init__(self, db: sa.Connection, journal: LedgerJournal) -> None:
        self._db, self._journal = db, journal
        self._history = Histories()
        self.new: list[tuple[str, str]] = []

    def journal(self) -> None:
        for line, token in self._journal.changes():
            if not has_change(self._db, token):
                is_change = line != BEGINNING.encode()
                entry = is_change and upgraded(self._db, json.loads(line), self._journal)
                if entry:
                    self._apply(_CHANGES.validate_python(entry))
                add_change(self._db, token)

    def report(self, report: SiteReport) -> None:
        run_id, plan, spent = report.run_id, report.plan, report.spent
        row = changes.find_reservation(self._db, run_id, plan.site)
        if row is None:
            self._restore(run_id, plan, report.part or plan.site, report.scope, report.accounts)
        elif report.is_pledge:
            return  # It says what might be charged. A receipt says what was.
        elif not changes.plan_of(row).differs_only_in_timing(plan):
            return  # A receipt has had all of it charged.
        elif set(report.charged) <= changes.charged_positions(self._db, row.id):
            return
        elif changes.plan_of(row) != plan:
            self._make(changes.Rescheduled(run_id=run_id, plan=plan))
        self._make(Charged(run_id=run_id, site=plan.site, positions=report.charged))
        signed = None
        if spent.limit is not None and not spent.search:
            filter: Filter = "gaussian" if report.has_gaussian_budget else "renyi"
            signed = Budget.of(spent.limit, spent.delta, spent.honest_sites, filter)
        for name, id in self._named(report.accounts).items():
            history = self._history(self._db, id)
            if history.budget is None and signed:
                is_first = spent.certified and len(report.accounts) == 1
                self._make(Limited(scope=LIFETIME, budget=signed, set_beforehand={name: is_first}))
            # A budget that was set after the loss came after this run, unless it is the same.
            is_late = row is None and not (spent.certified and signed == history.budget)
            if history.budget and is_late and len(report.accounts) == 1:
                late = {name: False}
                self._make(Limited(scope=LIFETIME, budget=history.budget, set_beforehand=late))

    def receipt(self, receipt: Receipt) -> None:
        """One more release may have been under way. A run that is not known is charged whole."""
        if is_charged(self._db, receipt):
            return
        if row := changes.find_reservation(self._db, receipt.run_id, receipt.site):
            positions = range(len(changes.plan_of(row).releases))[: receipt.position + 2]
        elif not isinstance(receipt, KeptReceipt):
            return  # It is shown again, until the coordinator's file or a report is given.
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
        paying = changes.posted(
            self._db, changes.reservation_id(self._db, report.run_id, report.plan.site)
        )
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
        is_old = plan.record_key == "text"
        if is_old and not all(map(accounts.is_inferred, set(names) - set(self._db.scalars(known)))):
            # Up to format 3, any inferred account may have been given that name since.
            inferred = sa.select(tables.accounts.c.name).filter_by(named_by_user=False)
            names = [*names, *self._db.scalars(inferred)]
        restored = Reserved(
            accounts=tuple(names),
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
        arrays = self._journal.arrays(change.hashes) if change.hashes else {}
        try:
            changes.apply(self._db, change, arrays)
        except LookupError as error:
            raise RefusedError(
                f"The journal charges run {error}, which it never reserved. Nothing was changed. "
                "Give a backup from after that run began with --from."
            ) from None
        add_change(self._db)
        if isinstance(change, Reserved):
            for scope in {LIFETIME, change.scope}:
                self._close_if_whole(change.accounts, scope, change.run_id)
        elif isinstance(change, Limited):
            self._close_if_whole(list(change.set_beforehand), change.scope)

    def _close_if_whole(self, names: Sequence[str], scope: str, run_id: str | None = None) -> None:
        """As admitting that run did, or any of the account's."""
        for id in self._named(names).values():
            history = self._history(self._db, id, scope)
            for entry in (x for x in history.entries if run_id in (None, x.run_id)):
                if history.budget and history.budget.admission([entry.planned]) == "whole":
                    changes.close_budget(self._db, id, scope, entry.run_id)

    def _named(self, names: Sequence[str]) -> dict[str, int]:
        return {name: id for name in names if (id := accounts.find(self._db, name)) is not None}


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
