"""The ledger's changes as its journal keeps them. `apply` makes each one, live and in a repair."""

import time
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import Field

from fedml_ops.common.process import Lease
from fedml_ops.common.schema import Schema
from fedml_ops.privacy.budget import Budget
from fedml_ops.protocol.release import SIDES, SitePlan
from fedml_ops.site.data.identity import Hashes, contained, distinct, no_hashes
from fedml_ops.site.ledger import accounts, tables
from fedml_ops.site.ledger.tables import budgets, pack, reservations, unpack

UnitSet = Mapping[str, Hashes]
"""By side, keyed hashes of the units that took part in one site's run."""


class _Change(Schema):
    hashes: str | None = None
    """The digest of the arrays that go with it, which are a file of the journal."""


class Claimed(_Change):
    """An account learns units. Its arrays are by `accounts.Kind`."""

    kind: Literal["claimed"] = "claimed"
    account: str
    site: str
    is_cohort: bool = False


class Limited(_Change):
    kind: Literal["limited"] = "limited"
    scope: str
    budget: Budget
    set_beforehand: dict[str, bool]
    """By each account that gets the budget."""


class Reserved(_Change):
    """Its arrays are a `UnitSet`. It has none if it was restored from a report."""

    kind: Literal["reserved"] = "reserved"
    accounts: tuple[str, ...]
    run_id: str
    run_name: str
    part: str
    scope: str
    plan: SitePlan
    unit: str
    time: float


class Charged(_Change):
    kind: Literal["charged"] = "charged"
    run_id: str
    site: str
    positions: tuple[int, ...]


class Rescheduled(_Change):
    kind: Literal["rescheduled"] = "rescheduled"
    run_id: str
    plan: SitePlan


class Withdrawn(_Change):
    kind: Literal["withdrawn"] = "withdrawn"
    site: str
    undo: bool


Change = Annotated[
    Claimed | Limited | Reserved | Charged | Rescheduled | Withdrawn, Field(discriminator="kind")
]


def apply(db: sa.Connection, change: Change, arrays: Mapping[str, Hashes]) -> None:
    """Making a change twice leaves the ledger as making it once does."""
    match change:
        case Claimed():
            account = accounts.opened(db, change.account, is_cohort=change.is_cohort)
            accounts.learn(db, account, change.site, arrays)
        case Limited():
            for name, set_beforehand in change.set_beforehand.items():
                _limit(db, accounts.opened(db, name), change, set_beforehand)
        case Reserved():
            _reserve(db, change, arrays)
        case Charged():
            _charge(db, reservation_id(db, change.run_id, change.site), change.positions)
        case Rescheduled():
            id = reservation_id(db, change.run_id, change.plan.site)
            update_reservation(db, id, plan=change.plan.model_dump_json())
        case Withdrawn():
            _withdraw(db, change.site, arrays["hashes"], undo=change.undo)


def find_reservation(db: sa.Connection, run_id: str, site: str) -> sa.Row[Any] | None:
    mine = reservations.select().filter_by(run_id=run_id, site=site)
    return db.execute(mine.order_by(reservations.c.id.desc())).first()


def posted(db: sa.Connection, id: int) -> list[int]:
    """The accounts that pay for a reservation."""
    of_it = sa.select(tables.postings.c.account_id).filter_by(reservation_id=id)
    return list(db.scalars(of_it.order_by("account_id")))


def plan_of(reservation: sa.Row[Any]) -> SitePlan:
    return SitePlan.model_validate_json(reservation.plan)


def update_reservation(db: sa.Connection, id: int, **values: object) -> None:
    mine = reservations.update().filter_by(id=id)
    db.execute(mine.values(**values, revision=reservations.c.revision + 1))


def this_process() -> dict[str, object]:
    lease = Lease.mine()
    return {"host": lease.host, "pid": lease.pid, "active_at": lease.since}


def read_unit_set(db: sa.Connection, digest: str) -> UnitSet:
    row = db.execute(tables.unit_sets.select().filter_by(digest=digest)).one()
    return {side: unpack(getattr(row, side)) for side in SIDES}


def charged_positions(db: sa.Connection, id: int) -> set[int]:
    return set(db.scalars(sa.select(tables.charges.c.position).filter_by(reservation_id=id)))


def close_budget(db: sa.Connection, account: int, scope: str, run_id: str) -> None:
    """To every run but this one, which was admitted whole."""
    mine = budgets.update().filter_by(account_id=account, scope=scope)
    db.execute(mine.values(sole_run_id=run_id))


def reservation_id(db: sa.Connection, run_id: str, site: str) -> int:
    if row := find_reservation(db, run_id, site):
        return int(row.id)
    raise LookupError(run_id)


def _limit(db: sa.Connection, account: int, change: Limited, set_beforehand: bool) -> None:
    budget, key = change.budget, {"account_id": account, "scope": change.scope}
    values = {
        "epsilon": budget.epsilon,
        "delta": budget.delta,
        "renyi_order": budget.order,
        "honest_sites": budget.honest_sites,
        "set_beforehand": set_beforehand,
    }
    if db.execute(budgets.select().filter_by(**key, **values)).first() is None:
        db.execute(budgets.delete().filter_by(**key))
        db.execute(budgets.insert().values(**key, **values))


def _reserve(db: sa.Connection, change: Reserved, units: UnitSet) -> None:
    """The reservation is closed, until `update_reservation` opens it."""
    digest = change.hashes
    if digest and not db.scalar(sa.select(tables.unit_sets.c.digest).filter_by(digest=digest)):
        sides = {side: pack(hashes) for side, hashes in units.items()}
        db.execute(tables.unit_sets.insert().values(digest=digest, **sides))
    if find_reservation(db, change.run_id, change.plan.site):
        return
    created = reservations.insert().values(
        **change.model_dump(include={"run_id", "run_name", "part", "scope", "unit"}),
        site=change.plan.site,
        plan=change.plan.model_dump_json(),
        unit_set=digest,
        is_open=False,
        is_restored=digest is None,
        created_at=change.time,
        **this_process(),
    )
    id = db.execute(created.returning(reservations.c.id)).scalar_one()
    for account in (accounts.opened(db, name) for name in dict.fromkeys(change.accounts)):
        db.execute(tables.postings.insert().values(account_id=account, reservation_id=id))
        if change.plan.releases:
            accounts.note_sites_per_person(db, account, change.plan.sites_per_person)
        if digest is None:
            accounts.update(db, account)


def _charge(db: sa.Connection, id: int, positions: Iterable[int]) -> None:
    new, now = sorted(set(positions) - charged_positions(db, id)), time.time()
    if new:
        rows = [{"reservation_id": id, "position": at, "charged_at": now} for at in new]
        db.execute(tables.charges.insert(), rows)
        db.execute(tables.meta.update().values(charges=tables.meta.c.charges + len(new)))
        update_reservation(db, id, active_at=now)


def _withdraw(db: sa.Connection, site: str, hashes: Hashes, *, undo: bool) -> None:
    lists = {row.site: unpack(row.hashes) for row in db.execute(tables.withdrawals.select())}
    if undo:
        changed = {s: own[~contained(own, hashes)] for s, own in lists.items() if site in ("", s)}
    else:
        changed = {site: distinct(lists.get(site, no_hashes()), hashes)}
    for name, own in changed.items():
        db.execute(tables.withdrawals.delete().filter_by(site=name))
        db.execute(tables.withdrawals.insert().values(site=name, hashes=pack(own)))
