"""One account's reservations and budgets, read from the store."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from fedml_ops.privacy.budget import Budget, Entry
from fedml_ops.privacy.ledger import tables
from fedml_ops.privacy.ledger.store import revision
from fedml_ops.privacy.ledger.tables import LIFETIME
from fedml_ops.privacy.totals import account_total
from fedml_ops.schema.release import Release, SitePlan, Spending, counted_together

_USUAL_DELTA = 1e-5
_IDS_IN_A_QUERY = 10_000


@dataclass(frozen=True)
class Line:
    """One site's reservation in one run. See `budget.Entry` for `part`."""

    run_id: str
    part: str
    plan: SitePlan
    unit: str | None
    """The plan's unit, by the name under which the account first knew it. None in format 1."""
    scope: str = LIFETIME
    positions: tuple[int, ...] = ()
    is_open: bool = True
    run_name: str = ""
    created_at: float = 0
    is_restored: bool = False
    """From a report, which does not say by which key the units were split."""

    @cached_property
    def charged(self) -> Entry:
        return self._entry(self.plan.releases[position] for position in self.positions)

    @cached_property
    def planned(self) -> Entry:
        return self._entry(self.plan.releases)

    @property
    def committed(self) -> Entry:
        """What is charged, and while the run lasts, all that it has reserved."""
        return self.planned if self.is_open else self.charged

    @cached_property
    def cost_key(self) -> str:
        """Equal for lines of one run that were charged the same."""
        return repr(replace(self.charged, part=""))

    def _entry(self, releases: Iterable[Release]) -> Entry:
        plan = self.plan
        return Entry(
            self.run_id,
            self.part,
            f"{self.unit or plan.unit}/{plan.validation_share}",
            counted_together(releases),
            # A patient's side follows the spelling of the id, which the next extract may change.
            keeps_sides=self.unit in (None, "record") and not self.is_restored,
            scope=self.scope,
            breaches=plan.breaches,
        )


@dataclass(frozen=True)
class History:
    """All that one budget scope of one account has reserved and released."""

    account: str
    lines: Sequence[Line] = ()
    budget: Budget | None = None
    set_beforehand: bool = False
    sole_run_id: str | None = None
    searches: Mapping[str, Budget] = field(default_factory=dict)
    """In a lifetime's history: the budgets that searches set beforehand, by scope."""
    is_cohort: bool = False

    @cached_property
    def charged(self) -> tuple[Entry, ...]:
        return _charged(self.lines)

    @cached_property
    def committed(self) -> tuple[Entry, ...]:
        going = {line.run_id for line in self.lines if line.is_open}
        ended = _charged(line for line in self.lines if line.run_id not in going)
        return (*ended, *(line.committed for line in self.lines if line.run_id in going))

    @property
    def has_released(self) -> bool:
        return any(entry.releases for entry in self.charged)

    @property
    def is_closed(self) -> bool:
        """A run that was admitted whole has released something, or still may."""
        return any(e.run_id == self.sole_run_id and e.releases for e in self.committed)

    @cached_property
    def spent(self) -> Spending:
        return self.spending(self.charged)

    def spending(self, entries: Sequence[Entry], delta: float = 1) -> Spending:
        """What `entries` cost. Without a budget: at the smallest δ of a run, or at `delta`."""
        smallest = min(self._smallest_delta, delta)
        return account_total(
            entries,
            delta=_USUAL_DELTA if smallest == 1 else smallest,
            budget=self.budget,
            set_beforehand=self.set_beforehand,
            searches=self.searches,
        )

    @cached_property
    def _smallest_delta(self) -> float:
        return min((line.plan.delta for line in self.lines), default=1)


def _charged(lines: Iterable[Line]) -> tuple[Entry, ...]:
    """Only a run's costliest part counts, so of its parts that cost the same, one is kept."""
    parts = defaultdict(list)
    for line in lines:
        parts[line.run_id, line.part].append(line)
    unlike = {tuple(line.cost_key for line in part): part for part in parts.values()}
    return tuple(line.charged for part in unlike.values() for line in part)


class Histories:
    """Reads histories, and reads again only what has changed. Many sites may share an account."""

    def __init__(self) -> None:
        self._revision: str | None = None
        self._histories: dict[tuple[int, str], History] = {}
        self._lines: dict[int, tuple[object, Line]] = {}

    def __call__(self, db: sa.Connection, account: int, scope: str = LIFETIME) -> History:
        """Any write in this transaction must have been recorded: see `Store.record`."""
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

    def _read_lines(self, db: sa.Connection, account: int, scope: str) -> list[Line]:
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
    return Budget(row.epsilon, row.delta, row.renyi_order)


def _line(row: sa.Row[Any], positions: Iterable[int]) -> Line:
    return Line(
        run_id=row.run_id,
        part=row.part,
        plan=SitePlan.model_validate_json(row.plan),
        unit=row.unit,
        scope=row.scope,
        positions=tuple(sorted(positions)),
        is_open=row.is_open,
        run_name=row.run_name,
        created_at=row.created_at,
        is_restored=row.is_restored,
    )
