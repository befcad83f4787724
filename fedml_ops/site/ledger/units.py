"""Which units take part in a run: those that have not withdrawn, and can afford it.

This is an individual Rényi filter. Whether a unit takes part follows from the public plans and
from its own past alone, so it says nothing of any other unit (Feldman and Zrnic 2021). Nothing that
is computed here leaves the site.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from fedml_ops.common.errors import PrivateRefusalError
from fedml_ops.common.process import Lease
from fedml_ops.common.text import canonical
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.totals import History
from fedml_ops.protocol.charges import LedgerEntry
from fedml_ops.protocol.release import SIDES, Charge, Release, Side
from fedml_ops.site.data.identity import (
    Fingerprints,
    Hashes,
    Mask,
    contained,
    distinct,
    no_hashes,
    patient_hashes,
)
from fedml_ops.site.data.units import record_units
from fedml_ops.site.ledger import changes, tables
from fedml_ops.site.ledger.accounts import DataIdentity, Index
from fedml_ops.site.ledger.changes import UnitSet
from fedml_ops.site.ledger.reservation import Booking
from fedml_ops.site.ledger.tables import reservations, unpack, withdrawals

_NAME_THE_COLUMN = (
    "Set data.group to the column that says whose a row is. If these are other people, give them "
    "an account of their own with data.id."
)
_WITHDRAW_AGAIN = (
    "Withdraw each such patient under the new id too. Then `--undo` the old id for this run, and "
    "withdraw it again afterwards: it is what marks the earlier models."
)


@dataclass(frozen=True)
class Participation:
    """A unit's part in one run."""

    entry: LedgerEntry
    side: Side | None
    """None if the ledger does not know who was in that run."""

    @property
    def charge(self) -> Charge:
        charged = self.entry.charged
        return replace(charged, releases=_of_side(charged, self.side)) if self.side else charged


def can_pay(
    db: sa.Connection,
    histories: Sequence[History],
    units: Fingerprints,
    entry: LedgerEntry,
    side: Side,
) -> Mask:
    """Which of `units` every budget of these accounts admits to one side of the run of `entry`."""
    by_site = {(x.run_id, x.plan.site): x for history in histories for x in history.entries}
    *entries, _ = _traceable([*by_site.values(), entry])
    admitted, sets = np.ones(units.units, bool), cache(partial(changes.read_unit_set, db))
    for history in histories:
        if (budget := history.budget) is None:
            continue
        # A run with unknown units counts only against the accounts that paid for it.
        own = {(x.run_id, x.plan.site) for x in history.entries}
        counted = [x for x in entries if x.unit_set or (x.run_id, x.plan.site) in own]
        used = _used(budget, counted, sets, units, entry)
        # The plan fits the budget by itself, so a unit that has paid nothing can afford it.
        price = budget.price(_of_side(entry.planned, side))
        admitted &= (used == 0) | (used + price <= budget.capacity)
    return admitted


def at_other_sites(db: sa.Connection, booking: Booking, units: Fingerprints) -> NDArray[np.int64]:
    """For each unit: how many other real sites of this run, which share this ledger, hold it."""
    mine = Lease.mine()
    query = sa.select(reservations.c.unit_set).where(
        reservations.c.run_id == booking.run_id,
        reservations.c.site != booking.plan.site,
        (reservations.c.host != mine.host) | (reservations.c.pid != mine.pid),
        reservations.c.is_open | reservations.c.id.in_(sa.select(tables.charges.c.reservation_id)),
        reservations.c.unit_set.is_not(None),
    )
    sites = np.zeros(units.units, np.int64)
    for digest in () if booking.identity.local_ids else db.scalars(query).all():
        sites += units.among(distinct(*changes.read_unit_set(db, str(digest)).values()))
    return sites if units.is_grouped else sites * (units.copies[:, 0] == 0)


def participations(
    db: sa.Connection, entries: Iterable[LedgerEntry], unit: Fingerprints
) -> list[Participation]:
    """Of one unit, in runs that have released something."""
    sets, found = cache(partial(changes.read_unit_set, db)), []
    for entry in _traceable(list(entries)):
        sides: list[Side | None] = [None]
        if entry.unit_set:
            sides = [side for side in SIDES if unit.having(sets(entry.unit_set)[side]).any()]
        found += [Participation(entry, side) for side in sides]
    return [part for part in found if part.charge.releases]


def _traceable(entries: Sequence[LedgerEntry]) -> Sequence[LedgerEntry]:
    """Once ids have changed, a person has two, so the ledger cannot tell who was in any run."""
    has_changed = any(entry.plan.new_ids for entry in entries)
    return [replace(entry, unit_set=None) for entry in entries] if has_changed else entries


def _used(
    budget: Budget,
    entries: Sequence[LedgerEntry],
    sets: Callable[[str], UnitSet],
    units: Fingerprints,
    entry: LedgerEntry,
) -> NDArray[np.float64]:
    """Of the budget's capacity, in other runs. A unit pays the dearest part of each."""
    runs: dict[str, dict[str, NDArray[np.float64]]] = defaultdict(
        lambda: defaultdict(lambda: np.zeros(units.units))
    )
    for earlier in entries:
        if earlier.run_id != entry.run_id:
            paid = _paid(budget, earlier, sets, units, entry.planned.ledger_unit)
            runs[earlier.run_id][earlier.part] += paid
    return sum((np.max([*parts.values()], 0) for parts in runs.values()), np.zeros(units.units))


def _paid(
    budget: Budget,
    entry: LedgerEntry,
    sets: Callable[[str], UnitSet],
    units: Fingerprints,
    unit: str,
) -> NDArray[np.float64]:
    """Where the ledger cannot tell who was in a run, everyone has paid for it."""

    def price(side: Side) -> float:
        if not (releases := _of_side(budget.counted(entry.committed), side)):
            return 0
        was_whole = budget.price(_of_side(entry.planned, side)) > budget.capacity
        return math.inf if was_whole else budget.price(releases)

    prices = [price(side) for side in SIDES]
    if entry.planned.ledger_unit != unit:
        return np.full(units.units, sum(prices), float)
    paid = np.full(units.units, max(prices), float)
    if entry.unit_set is None:
        return paid
    stored = sets(entry.unit_set)
    sides = (np.where(units.among(stored[s]), p, 0.0) for s, p in zip(SIDES, prices, strict=True))
    is_unknown = unit == "record" and entry.plan.record_key == "text" and units.copies[:, 1] > 0
    return np.where(is_unknown, paid, sum(sides, np.zeros(units.units)))


def _of_side(charge: Charge, side: Side) -> tuple[Release, ...]:
    return tuple(release for release in charge.releases if release.side == side)


def named_units(names: Sequence[str], key: bytes) -> Fingerprints:
    """Each name is a patient's id or a record's text, and is hashed as both."""
    records = record_units([tuple(name.split("\t")) for name in names], np.zeros(len(names)))
    patients = patient_hashes(list(map(canonical, names)), key)
    return replace(Fingerprints.of(records, key, grouped=False), patients=patients)


def exclusions(db: sa.Connection, identity: DataIdentity) -> Hashes:
    """Those that hold for this data. With ids of its own, another site's list does not."""
    query = sa.select(withdrawals.c.hashes)
    if identity.local_ids:
        query = query.where(withdrawals.c.site.in_(["", identity.site]))
    return distinct(no_hashes(), *map(unpack, db.scalars(query)))


def require_ids(db: sa.Connection, index: Index, identity: DataIdentity) -> None:
    """Refuses data in which a withdrawn patient of its accounts could not be found."""
    if identity.records.is_grouped and not identity.new_ids:
        return
    withdrawn, names = exclusions(db, identity), index.paying(identity)
    for (account, _), patients in index.sets["patients"].items():
        if (name := index.names[account]) in names and contained(withdrawn, patients).any():
            fix = _WITHDRAW_AGAIN if identity.new_ids else _NAME_THE_COLUMN
            raise PrivateRefusalError(
                f"A patient of account {name!r} is on the exclusion list, and without their id "
                f"their records cannot be found. {fix}"
            )
