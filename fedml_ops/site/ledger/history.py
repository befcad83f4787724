"""Reads accounts' histories from the ledger's tables, and states what each has spent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from fedml_ops.common.schema import Epsilon, Schema
from fedml_ops.privacy.budget import Budget, total_epsilon
from fedml_ops.privacy.totals import History
from fedml_ops.protocol.charges import LIFETIME, LedgerEntry, Spending
from fedml_ops.protocol.release import Filter
from fedml_ops.reporting import figures
from fedml_ops.reporting.report import Grid, Paragraph, Report, Result, heading
from fedml_ops.site.ledger import tables
from fedml_ops.site.ledger.changes import plan_of
from fedml_ops.site.ledger.database import revision

_IDS_IN_A_QUERY = 10_000


class Histories:
    """Reads histories, and reads again only what has changed. Many sites may share an account."""

    def __init__(self) -> None:
        self._revision: str | None = None
        self._histories: dict[tuple[int, str], History] = {}
        self._entries: dict[int, tuple[object, LedgerEntry]] = {}

    def __call__(self, db: sa.Connection, account: int, scope: str = LIFETIME) -> History:
        """Any write in this transaction must have been recorded: see `add_change`."""
        if (now := revision(db)) != self._revision:
            self._revision, self._histories = now, {}
        if (account, scope) not in self._histories:
            self._histories[account, scope] = self._read(db, account, scope)
        return self._histories[account, scope]

    def _read(self, db: sa.Connection, account: int, scope: str) -> History:
        names = sa.select(*tables.accounts.c["name", "is_cohort"]).filter_by(id=account)
        name, is_cohort = db.execute(names).one()
        rows = db.execute(tables.budgets.select().filter_by(account_id=account))
        limits = {row.scope: row for row in rows}
        own = limits.pop(scope, None)
        searches = {s: _budget(row) for s, row in limits.items() if row.set_beforehand}
        return History(
            name,
            self._read_entries(db, account, scope),
            _budget(own) if own else None,
            bool(own and own.set_beforehand),
            own.sole_run_id if own else None,
            searches if scope == LIFETIME else {},
            is_cohort,
        )

    def _read_entries(self, db: sa.Connection, account: int, scope: str) -> list[LedgerEntry]:
        reserved, charges = tables.reservations, tables.charges
        query = sa.select(*reserved.c["id", "revision", "active_at"]).join(tables.postings)
        query = query.where(tables.postings.c.account_id == account).order_by(reserved.c.id)
        if scope != LIFETIME:
            query = query.where(reserved.c.scope == scope)
        states = {id: (count, time) for id, count, time in db.execute(query)}
        stale = [id for id, state in states.items() if self._entries.get(id, (None,))[0] != state]
        for start in range(0, len(stale), _IDS_IN_A_QUERY):
            ids, positions = stale[start : start + _IDS_IN_A_QUERY], defaultdict(list)
            for charge in db.execute(charges.select().where(charges.c.reservation_id.in_(ids))):
                positions[charge.reservation_id].append(charge.position)
            for row in db.execute(reserved.select().where(reserved.c.id.in_(ids))):
                self._entries[row.id] = states[row.id], _entry(row, positions[row.id])
        return [self._entries[id][1] for id in states]


def _budget(row: sa.Row[Any]) -> Budget:
    return Budget(row.epsilon, row.delta, row.renyi_order, row.honest_sites)


def _entry(row: sa.Row[Any], positions: Iterable[int]) -> LedgerEntry:
    return LedgerEntry(
        run_id=row.run_id,
        part=row.part,
        plan=plan_of(row),
        unit=row.unit,
        scope=row.scope,
        positions=tuple(sorted(positions)),
        is_open=row.is_open,
        run_name=row.run_name,
        created_at=row.created_at,
        is_restored=row.is_restored,
        unit_set=row.unit_set,
    )


class RunCost(Schema):
    """What one run released from an account."""

    run_id: str
    name: str
    started: datetime
    running: bool
    unit: str
    delta: float
    sites: dict[str, Epsilon]
    """ε by site, with as many honest sites as the budget accepts."""


class Statement(Schema, Result):
    """One data set's account."""

    account: str
    spent: Spending
    room: float | None
    """Under a budget: the ε of the largest full-batch run that still fits."""
    runs: list[RunCost]
    filter: Filter | None = None

    @property
    def left(self) -> str | None:
        if self.spent.per_unit:
            return "all of the budget for a new unit; `fedml-ops budget --unit ID` shows any other"
        return None if self.room is None else f"a full-batch run of up to ε = {self.room:g}"

    def report(self) -> Report:
        yield heading(f"Account {self.account}")
        yield Paragraph(f"Spent: {self.spent}")
        if self.left:
            yield Paragraph(f"Left:  {self.left}, by the {self.filter} filter")
        if self.spent.limit and not self.spent.certified:
            yield Paragraph(
                "The limit binds every later run, and what was spent counts against it."
            )
        rows = [
            (
                f"{run.name} {run.run_id[:8]}" + (" (running)" if run.running else ""),
                f"{run.started:%Y-%m-%d %H:%M}",
                site,
                run.unit,
                figures.epsilon(epsilon),
                f"{run.delta:g}",
            )
            for run in self.runs
            for site, epsilon in run.sites.items()
        ]
        yield Grid(("run", "started (UTC)", "site", "unit", "ε", "δ"), rows)

    def _rows(self) -> Iterator[dict[str, Any]]:
        for run in self.runs:
            facts = run.model_dump(exclude={"sites"})
            yield from (facts | {"site": site, "epsilon": cost} for site, cost in run.sites.items())


def make_statement(history: History) -> Statement:
    runs: dict[str, list[LedgerEntry]] = defaultdict(list)
    for entry in history.entries:
        if entry.committed.releases:
            runs[entry.run_id].append(entry)
    return Statement(
        account=history.account,
        spent=history.spent,
        room=history.room,
        filter=history.budget and history.budget.filter,
        runs=[_run_cost(entries, history.spent.honest_sites) for entries in runs.values()],
    )


def _run_cost(entries: list[LedgerEntry], honest_sites: int) -> RunCost:
    first = entries[0]
    return RunCost(
        run_id=first.run_id,
        name=first.run_name,
        started=datetime.fromtimestamp(int(first.created_at), UTC),
        running=any(entry.is_open for entry in entries),
        unit=first.plan.unit,
        delta=first.plan.delta,
        sites={
            entry.plan.site: total_epsilon([entry.charged], entry.plan.delta, None, honest_sites)
            for entry in entries
        },
    )
