"""Reads accounts' histories from the ledger's tables."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.history import History
from fedml_ops.protocol.charges import LIFETIME, LedgerEntry
from fedml_ops.site.ledger import tables
from fedml_ops.site.ledger.changes import plan_of
from fedml_ops.site.ledger.transactions import revision

_IDS_IN_A_QUERY = 10_000


class Histories:
    """Reads histories, and reads again only what has changed. Many sites may share an account."""

    def __init__(self) -> None:
        self._revision: str | None = None
        self._histories: dict[tuple[int, str], History] = {}
        self._lines: dict[int, tuple[object, LedgerEntry]] = {}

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
            self._read_lines(db, account, scope),
            _budget(own) if own else None,
            bool(own and own.set_beforehand),
            own.sole_run_id if own else None,
            searches if scope == LIFETIME else {},
            is_cohort,
        )

    def _read_lines(self, db: sa.Connection, account: int, scope: str) -> list[LedgerEntry]:
        reserved, charges = tables.reservations, tables.charges
        query = sa.select(*reserved.c["id", "revision", "active_at"]).join(tables.postings)
        query = query.where(tables.postings.c.account_id == account).order_by(reserved.c.id)
        if scope != LIFETIME:
            query = query.where(reserved.c.scope == scope)
        states = {id: (count, time) for id, count, time in db.execute(query)}
        stale = [id for id, state in states.items() if self._lines.get(id, (None,))[0] != state]
        for start in range(0, len(stale), _IDS_IN_A_QUERY):
            ids, positions = stale[start : start + _IDS_IN_A_QUERY], defaultdict(list)
            for charge in db.execute(charges.select().where(charges.c.reservation_id.in_(ids))):
                positions[charge.reservation_id].append(charge.position)
            for row in db.execute(reserved.select().where(reserved.c.id.in_(ids))):
                self._lines[row.id] = states[row.id], _line(row, positions[row.id])
        return [self._lines[id][1] for id in states]


def _budget(row: sa.Row[Any]) -> Budget:
    return Budget(row.epsilon, row.delta, row.renyi_order, row.honest_sites)


def _line(row: sa.Row[Any], positions: Iterable[int]) -> LedgerEntry:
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
