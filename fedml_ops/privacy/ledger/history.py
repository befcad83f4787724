"""One account's reservations and budget, read from the store."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import sqlalchemy as sa

from fedml_ops.privacy.budget import Budget, Entry, total_epsilon
from fedml_ops.privacy.ledger import store
from fedml_ops.schema.release import SitePlan, Spending


@dataclass(frozen=True)
class Line:
    """One site's reservation in one run."""

    run_id: str
    run_name: str
    part: str
    scope: str
    plan: SitePlan
    positions: tuple[int, ...]
    is_open: bool
    created_at: float

    @property
    def charged(self) -> Entry:
        return self._entry(self.positions)

    @property
    def committed(self) -> Entry:
        """What is charged, and while the run lasts, all that it has reserved."""
        return self._entry(tuple(range(len(self.plan.releases)))) if self.is_open else self.charged

    def _entry(self, positions: tuple[int, ...]) -> Entry:
        split = f"{self.plan.unit}/{self.plan.validation_share}"
        return Entry(self.run_id, self.part, split, tuple(self.plan.releases[i] for i in positions))


@dataclass(frozen=True)
class History:
    """All that one budget scope of one account has reserved and released."""

    account: str
    lines: list[Line]
    budget: Budget | None
    set_beforehand: bool
    sole_run_id: str | None

    @property
    def charged(self) -> list[Entry]:
        return [line.charged for line in self.lines]

    @property
    def committed(self) -> list[Entry]:
        return [line.committed for line in self.lines]

    @property
    def has_released(self) -> bool:
        return any(line.positions for line in self.lines)

    @property
    def is_closed(self) -> bool:
        """A run that was admitted whole has released something, or still may."""
        return any(e.run_id == self.sole_run_id and e.releases for e in self.committed)

    def spending(self, entries: list[Entry]) -> Spending:
        """The cost of `entries` at the budget's δ, or else at the smallest δ that a run used."""
        if self.budget is None:
            delta = min((line.plan.delta for line in self.lines), default=1e-5)
            return Spending(epsilon=total_epsilon(entries, delta), delta=delta)
        return Spending(
            epsilon=total_epsilon(entries, self.budget.delta, self.budget.order),
            delta=self.budget.delta,
            limit=self.budget.epsilon,
            certified=self.set_beforehand,
        )


def read_history(db: sa.Connection, account_id: int, scope: str = store.LIFETIME) -> History:
    reserved, budgets = store.reservations, store.budgets
    posted = sa.select(store.postings.c.reservation_id).where(
        store.postings.c.account_id == account_id
    )
    positions = defaultdict(list)
    for charge in db.execute(
        store.charges.select().where(store.charges.c.reservation_id.in_(posted))
    ):
        positions[charge.reservation_id].append(charge.position)

    query = reserved.select().where(reserved.c.id.in_(posted)).order_by(reserved.c.id)
    if scope != store.LIFETIME:
        query = query.where(reserved.c.scope == scope)
    lines = [
        Line(
            run_id=row.run_id,
            run_name=row.run_name,
            part=row.part,
            scope=row.scope,
            plan=_parse_plan(row.plan),
            positions=tuple(sorted(positions[row.id])),
            is_open=row.is_open,
            created_at=row.created_at,
        )
        for row in db.execute(query)
    ]
    name = db.scalar(sa.select(store.accounts.c.name).where(store.accounts.c.id == account_id))
    limit = db.execute(
        budgets.select().where(budgets.c.account_id == account_id, budgets.c.scope == scope)
    ).first()
    if limit is None:
        return History(str(name), lines, None, False, None)
    budget = Budget(limit.epsilon, limit.delta, limit.renyi_order)
    return History(str(name), lines, budget, limit.set_beforehand, limit.sole_run_id)


@lru_cache(maxsize=4096)
def _parse_plan(text: str) -> SitePlan:
    return SitePlan.model_validate_json(text)
