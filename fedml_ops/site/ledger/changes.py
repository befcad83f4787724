"""The ledger's changes as its journal keeps them, and the writes that they stand for."""

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import Field

from fedml_ops import process
from fedml_ops.privacy.budget import Budget
from fedml_ops.protocol.release import SitePlan
from fedml_ops.schema import Schema
from fedml_ops.site.data.identity import Fingerprints, Hashes, digest, no_hashes
from fedml_ops.site.ledger import tables
from fedml_ops.site.ledger.journal import LedgerJournal
from fedml_ops.site.ledger.matching import DataIdentity, pack, unpack
from fedml_ops.site.ledger.tables import budgets, reservations


@dataclass(frozen=True, eq=False)
class UnitSet:
    """Keyed hashes of the units that one site used in a run, on each side."""

    train: Hashes = field(default_factory=no_hashes)
    validation: Hashes = field(default_factory=no_hashes)

    @property
    def arrays(self) -> dict[str, Hashes]:
        return {"train": self.train, "validation": self.validation}

    @cached_property
    def digest(self) -> str:
        return digest(self.arrays.values())


class StoredIdentity(Schema):
    """A `DataIdentity`, whose hashes are in a file of the journal."""

    name: str | None
    records: str
    site: str
    local_ids: bool
    is_cohort: bool

    @classmethod
    def of(cls, identity: DataIdentity, journal: LedgerJournal | None) -> "StoredIdentity":
        if journal:
            journal.keep(identity.records.digest, identity.records.arrays())
        return cls(**vars(identity) | {"records": identity.records.digest})

    def read(self, journal: LedgerJournal) -> DataIdentity:
        records = Fingerprints(**journal.arrays(self.records))
        return DataIdentity(records=records, **self.model_dump(exclude={"records"}))


class Learned(Schema):
    kind: Literal["learned"] = "learned"
    identity: StoredIdentity


class Limited(Schema):
    kind: Literal["limited"] = "limited"
    identity: StoredIdentity
    scope: str
    budget: Budget
    set_beforehand: dict[str, bool]
    """By account, the one that learned the data first."""


class Reserved(Schema):
    kind: Literal["reserved"] = "reserved"
    identity: StoredIdentity | None
    """None if it was restored from a report, which does not say who was in the run."""
    accounts: tuple[str, ...]
    unit_set: str | None
    run_id: str
    run_name: str
    part: str
    scope: str
    plan: SitePlan
    unit: str
    time: float


class Charged(Schema):
    kind: Literal["charged"] = "charged"
    run_id: str
    site: str
    positions: tuple[int, ...]


class Rescheduled(Schema):
    kind: Literal["rescheduled"] = "rescheduled"
    run_id: str
    plan: SitePlan


class Withdrawn(Schema):
    kind: Literal["withdrawn"] = "withdrawn"
    site: str
    hashes: str
    """The digest of a file of the journal."""
    undo: bool


Change = Annotated[
    Learned | Limited | Reserved | Charged | Rescheduled | Withdrawn, Field(discriminator="kind")
]


def find_reservation(db: sa.Connection, run_id: str, site: str) -> sa.Row[Any] | None:
    mine = reservations.select().filter_by(run_id=run_id, site=site)
    return db.execute(mine.order_by(reservations.c.id.desc())).first()


def posted(db: sa.Connection, id: int) -> list[int]:
    """The accounts that pay for a reservation."""
    of_it = sa.select(tables.postings.c.account_id).filter_by(reservation_id=id)
    return list(db.scalars(of_it.order_by("account_id")))


def plan_of(reservation: sa.Row[Any]) -> SitePlan:
    return SitePlan.model_validate_json(reservation.plan)


def insert_reservation(db: sa.Connection, change: Reserved, ids: Sequence[int]) -> int:
    """It is closed, until `update_reservation` opens it."""
    created = reservations.insert().values(
        **change.model_dump(include={"run_id", "run_name", "part", "scope", "unit", "unit_set"}),
        site=change.plan.site,
        plan=change.plan.model_dump_json(),
        is_open=False,
        is_restored=change.identity is None,
        created_at=change.time,
        **this_process(),
    )
    id: int = db.execute(created.returning(reservations.c.id)).scalar_one()
    db.execute(tables.postings.insert(), [{"account_id": a, "reservation_id": id} for a in ids])
    return id


def update_reservation(db: sa.Connection, id: int, **values: object) -> None:
    mine = reservations.update().filter_by(id=id)
    db.execute(mine.values(**values, revision=reservations.c.revision + 1))


def this_process() -> dict[str, object]:
    return {"host": process.host(), "pid": os.getpid(), "active_at": time.time()}


def insert_unit_set(db: sa.Connection, units: UnitSet) -> None:
    if not db.scalar(sa.select(tables.unit_sets.c.digest).filter_by(digest=units.digest)):
        sides = {side: pack(hashes) for side, hashes in units.arrays.items()}
        db.execute(tables.unit_sets.insert().values(digest=units.digest, **sides))


def read_unit_set(db: sa.Connection, digest: str) -> UnitSet:
    row = db.execute(tables.unit_sets.select().filter_by(digest=digest)).one()
    return UnitSet(unpack(row.train), unpack(row.validation))


def charged_positions(db: sa.Connection, id: int) -> set[int]:
    return set(db.scalars(sa.select(tables.charges.c.position).filter_by(reservation_id=id)))


def insert_charges(db: sa.Connection, id: int, positions: Iterable[int]) -> tuple[int, ...]:
    """Returns those that had not been charged."""
    new, now = tuple(sorted(set(positions) - charged_positions(db, id))), time.time()
    if new:
        rows = [{"reservation_id": id, "position": at, "charged_at": now} for at in new]
        db.execute(tables.charges.insert(), rows)
        db.execute(tables.meta.update().values(charges=tables.meta.c.charges + len(new)))
        update_reservation(db, id, active_at=now)
    return new


def replace_budget(
    db: sa.Connection, account: int, scope: str, budget: Budget, *, set_beforehand: bool
) -> None:
    db.execute(budgets.delete().filter_by(account_id=account, scope=scope))
    db.execute(
        budgets.insert().values(
            account_id=account,
            scope=scope,
            epsilon=budget.epsilon,
            delta=budget.delta,
            renyi_order=budget.order,
            honest_sites=budget.honest_sites,
            set_beforehand=set_beforehand,
        )
    )


def close_budget(db: sa.Connection, account: int, scope: str, run_id: str) -> None:
    """To every run but this one, which was admitted whole."""
    mine = budgets.update().filter_by(account_id=account, scope=scope)
    db.execute(mine.values(sole_run_id=run_id))


def account_names(db: sa.Connection, ids: Sequence[int]) -> tuple[str, ...]:
    accounts = tables.accounts
    rows = db.execute(sa.select(accounts.c.id, accounts.c.name).where(accounts.c.id.in_(ids)))
    names = {row.id: row.name for row in rows}
    return tuple(names[id] for id in ids)
