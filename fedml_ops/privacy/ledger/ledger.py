"""Reserve a plan, charge each release before it leaves, free the rest."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from fedml_ops import process
from fedml_ops.errors import RefusedError
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.ledger import accounts, store
from fedml_ops.privacy.ledger.accounts import Claim
from fedml_ops.privacy.ledger.history import History, read_history
from fedml_ops.privacy.ledger.statement import Statement, make_statement
from fedml_ops.privacy.ledger.store import LIFETIME, budgets, reservations
from fedml_ops.schema.release import Release, SitePlan, Spending

_SILENT_SECONDS = 24 * 3600
"""A run on another host is taken for dead after this long without a charge."""


@dataclass(frozen=True)
class Booking:
    """A request to reserve one site's plan. See `budget.Entry` for `part`.

    A `scope` names a group of runs, such as a search, that may have a budget of its own.
    """

    claim: Claim
    plan: SitePlan
    run_id: str
    run_name: str
    part: str
    scope: str = LIFETIME


class Reservation:
    """The right to make each release of a plan, once."""

    def __init__(self, database: store.Store, id: int, plan: SitePlan) -> None:
        self._store, self._id, self.plan = database, id, plan

    @property
    def charged(self) -> tuple[int, ...]:
        """The positions in the plan that have been charged."""
        mine = sa.select(store.charges.c.position).filter_by(reservation_id=self._id)
        with self._store.transaction() as db:
            return tuple(sorted(db.scalars(mine)))

    def charge(self, position: int) -> Release:
        """Durably records the plan's release at `position`. Only then may it be computed.

        Raises:
            RefusedError: It was charged before, or the reservation has ended.
        """
        release, now = self.plan.releases[position], time.time()
        with self._store.transaction() as db:
            mine = reservations.update().where(reservations.c.id == self._id)
            if not db.execute(mine.where(reservations.c.is_open).values(active_at=now)).rowcount:
                raise RefusedError(f"Site {self.plan.site!r} has no budget reserved for this run.")
            key = {"reservation_id": self._id, "position": position}
            if db.execute(store.charges.select().filter_by(**key)).first():
                raise RefusedError(
                    f"Site {self.plan.site!r} has already made its {release.kind} release of "
                    f"round {release.round}, and the plan does not pay for it twice."
                )
            db.execute(store.charges.insert().values(**key, charged_at=now))
        return release

    def reschedule(self, plan: SitePlan) -> None:
        """Moves releases to other rounds, which changes no cost.

        Raises:
            RefusedError: `plan` differs in more than that, or the first round has begun.
        """
        has_begun = any(self.plan.releases[position].round for position in self.charged)
        if has_begun or not self.plan.differs_only_in_timing(plan):
            raise RefusedError(
                f"Site {self.plan.site!r} moves its turns only before the first round, and keeps "
                "the number that it reserved in each phase."
            )
        with self._store.transaction() as db:
            mine = reservations.update().filter_by(id=self._id)
            db.execute(mine.values(plan=plan.model_dump_json()))
        self.plan = plan

    def close(self) -> None:
        """Frees all that was not charged."""
        with self._store.transaction() as db:
            db.execute(reservations.update().filter_by(id=self._id).values(is_open=False))


class Ledger:
    """Accounts of data sets. Any number of processes may share one, by file or database URL."""

    def __init__(self, location: Path | str | None) -> None:
        self._store = store.Store(location)

    @property
    def key(self) -> bytes:
        """The secret behind fingerprints and validation splits."""
        return self._store.key

    def preview(self, booking: Booking) -> tuple[Spending, Spending]:
        """What the data has cost, and will have cost after `booking`. Changes nothing.

        Raises:
            RefusedError: A budget cannot pay for it.
        """
        with self._store.transaction() as db:
            histories = [read_history(db, account) for account in _book(db, booking)[1]]
            db.rollback()
        costs = [(h.spending(h.charged), h.spending(h.committed)) for h in histories]
        return max(costs, key=lambda pair: (pair[1].epsilon, pair[1].limit is not None))

    def account_names(self, claim: Claim) -> list[str]:
        with self._store.transaction() as db:
            return [row.name for row in accounts.find(db, claim)]

    def spending(self, claim: Claim, scope: str = LIFETIME) -> Spending:
        """What has been released from the costliest account of `claim`, which must have one."""
        costs = [history.spending(history.charged) for history in self.histories(claim, scope)]
        return max(costs, key=lambda cost: (cost.epsilon, cost.limit is not None))

    def reserve(self, booking: Booking) -> Reservation:
        """Sets the whole plan aside in every account that the records belong to.

        Raises:
            RefusedError: A budget cannot pay for it. The ledger is unchanged.
        """
        with self._store.transaction() as db:
            return Reservation(self._store, _book(db, booking)[0], booking.plan)

    def reservation(self, booking: Booking) -> Reservation | None:
        """What an earlier `reserve` gave this site in this run, whether or not it has ended."""
        with self._store.transaction() as db:
            row = _find(db, booking)
        return row and Reservation(self._store, row.id, SitePlan.model_validate_json(row.plan))

    def reopen(self, booking: Booking) -> Reservation:
        """Sets aside again what an interrupted run has left. What it was charged stays charged.

        Raises:
            RefusedError: The records or the plan have changed, or a budget can no longer pay.
        """
        with self._store.transaction() as db:
            _free_dead(db)
            row, ids = _find(db, booking), accounts.join(db, booking.claim)
            posted = sa.select(store.postings.c.account_id).filter_by(reservation_id=row and row.id)
            plan = row and SitePlan.model_validate_json(row.plan)
            is_same = plan and plan.differs_only_in_timing(booking.plan)
            if not (row and plan and is_same and set(ids) <= set(db.scalars(posted))):
                raise RefusedError(
                    f"Site {booking.plan.site!r} cannot go on with this run: its records or its "
                    "ledger are not those that the run began with. Restore them, or start anew."
                )
            mine = reservations.update().filter_by(id=row.id)
            db.execute(mine.values(is_open=True, **_this_process()))
            _admit_everywhere(db, list(db.scalars(posted)), booking, is_resumed=True)
            return Reservation(self._store, row.id, plan)

    def set_budget(
        self, claim: Claim, budget: Budget, *, scope: str = LIFETIME, replace: bool = False
    ) -> list[Statement]:
        """Limits the accounts of `claim`. What they have already spent counts against it.

        Raises:
            RefusedError: Another budget has been drawn on, and `replace` is not set.
        """
        with self._store.transaction() as db:
            _free_dead(db)
            ids = accounts.join(db, claim)
            for account in ids:
                _set_budget(db, account, scope, budget, replace)
            return [make_statement(read_history(db, account, scope)) for account in ids]

    def histories(self, claim: Claim | None = None, scope: str = LIFETIME) -> list[History]:
        """The accounts of `claim`, or all accounts."""
        with self._store.transaction() as db:
            _free_dead(db)
            every = sa.select(store.accounts.c.id).order_by(store.accounts.c.id)
            rows = accounts.find(db, claim) if claim else db.execute(every).all()
            return [read_history(db, row.id, scope) for row in rows]

    def statements(self, claim: Claim | None = None, scope: str = LIFETIME) -> list[Statement]:
        return [make_statement(history) for history in self.histories(claim, scope)]


def _book(db: sa.Connection, booking: Booking) -> tuple[int, list[int]]:
    _free_dead(db)
    created = reservations.insert().values(
        run_id=booking.run_id,
        run_name=booking.run_name,
        part=booking.part,
        scope=booking.scope,
        plan=booking.plan.model_dump_json(),
        is_open=True,
        created_at=time.time(),
        **_this_process(),
    )
    id = db.execute(created.returning(reservations.c.id)).scalar_one()
    ids = accounts.join(db, booking.claim)
    for account in ids:
        db.execute(store.postings.insert().values(account_id=account, reservation_id=id))
    _admit_everywhere(db, ids, booking)
    return id, ids


def _this_process() -> dict[str, object]:
    return {"host": process.host(), "pid": os.getpid(), "active_at": time.time()}


def _find(db: sa.Connection, booking: Booking) -> sa.Row[Any] | None:
    ids = [account.id for account in accounts.find(db, booking.claim)]
    posted = sa.select(store.postings.c.reservation_id).where(store.postings.c.account_id.in_(ids))
    mine = reservations.select().filter_by(run_id=booking.run_id, scope=booking.scope)
    rows = db.execute(mine.where(reservations.c.id.in_(posted)).order_by(reservations.c.id.desc()))
    site = booking.plan.site
    return next((r for r in rows.all() if SitePlan.model_validate_json(r.plan).site == site), None)


def _admit_everywhere(
    db: sa.Connection, ids: list[int], booking: Booking, *, is_resumed: bool = False
) -> None:
    for account in ids:
        limited = sa.select(budgets.c.scope).filter_by(account_id=account)
        for scope in {LIFETIME, booking.scope} & set(db.scalars(limited)):
            _admit(db, account, scope, booking, is_resumed)


def _admit(db: sa.Connection, account: int, scope: str, booking: Booking, is_resumed: bool) -> None:
    history = read_history(db, account, scope)
    if history.budget is None:
        return
    admission = history.budget.admission(history.committed)
    # A resumed run's plan was fixed before its own releases, so those do not count against it.
    is_sole = is_resumed and history.sole_run_id == booking.run_id
    is_first = (is_sole or not history.has_released) and all(
        entry.run_id == booking.run_id for entry in history.committed if entry.releases
    )
    if is_first and admission == "whole":
        row = budgets.update().filter_by(account_id=account, scope=scope)
        db.execute(row.values(sole_run_id=booking.run_id))
    elif admission != "filter" or (history.is_closed and not is_first):
        raise RefusedError(_refusal(history, history.budget, scope, booking))


def _refusal(history: History, budget: Budget, scope: str, booking: Booking) -> str:
    whose = "lifetime budget" if scope == LIFETIME else f"budget for {scope}"
    head = (
        f"Site {booking.plan.site!r} cannot pay for this run: account {history.account!r} has a "
        f"{whose} of ε = {budget.epsilon:g} at δ = {budget.delta:g}"
    )
    if any(release.sigma == 0 for release in booking.plan.releases):
        return f"{head}, and a run without privacy costs ε = ∞. Turn privacy on."
    earlier = [entry for entry in history.committed[:-1] if entry.run_id != booking.run_id]
    if not any(entry.releases for entry in earlier):
        return f"{head}. Set privacy.epsilon and privacy.delta within that."
    spent = f"{head}, and ε = {history.spending(earlier).epsilon:g} is spent or reserved"
    room = 0 if history.is_closed else math.floor(budget.room(earlier) * 100) / 100
    if room == 0:
        return f"{spent}. Nothing more fits; `fedml-ops budget` shows where it went."
    return (
        f"{spent}. A full-batch run with the same unit and validation share fits up to "
        f"ε = {room:g}, and one with sampled batches somewhat less: lower privacy.epsilon."
    )


def _set_budget(db: sa.Connection, account: int, scope: str, new: Budget, replace: bool) -> None:
    history = read_history(db, account, scope)
    if history.budget == new:
        return
    in_use = any(entry.releases for entry in history.committed)
    if history.budget and in_use and not replace:
        raise RefusedError(
            f"Account {history.account!r} has drawn on its budget of ε = "
            f"{history.budget.epsilon:g} at δ = {history.budget.delta:g}. A limit that is changed "
            "afterwards is still enforced, but the total is then an estimate. To accept that, "
            "pass --replace."
        )
    db.execute(budgets.delete().filter_by(account_id=account, scope=scope))
    db.execute(
        budgets.insert().values(
            account_id=account,
            scope=scope,
            epsilon=new.epsilon,
            delta=new.delta,
            renyi_order=new.order,
            set_beforehand=not in_use,
        )
    )


def _free_dead(db: sa.Connection) -> None:
    """Ends the reservations of dead runs. A mistake here stops a run; it cannot hide spending."""
    columns = reservations.c["id", "host", "pid", "active_at"]
    host = process.host()
    for row in db.execute(sa.select(*columns).where(reservations.c.is_open)).all():
        if row.host == host:
            alive = process.has_run_since(row.pid, row.active_at)
        else:
            alive = time.time() - row.active_at < _SILENT_SECONDS
        if not alive:
            db.execute(reservations.update().filter_by(id=row.id).values(is_open=False))
