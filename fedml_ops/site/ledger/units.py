"""What each unit has paid, and so which can afford a run: an individual Rényi filter.

Whether a unit takes part follows from the public plans and from its own past alone, so it says
nothing of any other unit (Feldman and Zrnic 2021). Nothing that is computed here leaves the site.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.history import History
from fedml_ops.process import Lease
from fedml_ops.protocol.charges import LedgerEntry
from fedml_ops.protocol.release import SIDES, Charge, Release, Side
from fedml_ops.site.data.identity import Fingerprints, Mask, distinct
from fedml_ops.site.ledger import changes
from fedml_ops.site.ledger.changes import UnitSet
from fedml_ops.site.ledger.reservation import Booking
from fedml_ops.site.ledger.tables import charges, reservations


@dataclass(frozen=True)
class Participation:
    """A unit's part in one run."""

    line: LedgerEntry
    side: Side | None
    """None if the ledger does not know who was in that run."""

    @property
    def entry(self) -> Charge:
        charged = self.line.charged
        return replace(charged, releases=_of_side(charged, self.side)) if self.side else charged


def can_pay(
    db: sa.Connection,
    histories: Sequence[History],
    units: Fingerprints,
    line: LedgerEntry,
    side: Side,
) -> Mask:
    """Which of `units` every budget of these accounts admits to one side of the run of `line`."""
    by_site = {(x.run_id, x.plan.site): x for history in histories for x in history.lines}
    *lines, _ = _traceable([*by_site.values(), line])
    admitted, sets = np.ones(units.units, bool), cache(partial(changes.read_unit_set, db))
    for history in histories:
        if (budget := history.budget) is None:
            continue
        # A run with unknown units counts only against the accounts that paid for it.
        own = {(x.run_id, x.plan.site) for x in history.lines}
        counted = [x for x in lines if x.unit_set or (x.run_id, x.plan.site) in own]
        used = _used(budget, counted, sets, units, line)
        # The plan fits the budget by itself, so a unit that has paid nothing can afford it.
        price = budget.price(_of_side(line.planned, side))
        admitted &= (used == 0) | (used + price <= budget.capacity)
    return admitted


def at_other_sites(db: sa.Connection, booking: Booking, units: Fingerprints) -> NDArray[np.int64]:
    """For each unit: how many other real sites of this run, which share this ledger, hold it."""
    mine = Lease.mine()
    query = sa.select(reservations.c.unit_set).where(
        reservations.c.run_id == booking.run_id,
        reservations.c.site != booking.plan.site,
        (reservations.c.host != mine.host) | (reservations.c.pid != mine.pid),
        reservations.c.is_open | reservations.c.id.in_(sa.select(charges.c.reservation_id)),
        reservations.c.unit_set.is_not(None),
    )
    sites = np.zeros(units.units, np.int64)
    for digest in () if booking.identity.local_ids else db.scalars(query).all():
        sites += units.among(distinct(*changes.read_unit_set(db, str(digest)).values()))
    return sites if units.is_grouped else sites * (units.copies[:, 0] == 0)


def participations(
    db: sa.Connection, lines: Iterable[LedgerEntry], unit: Fingerprints
) -> list[Participation]:
    """Of one unit, in runs that have released something."""
    sets, found = cache(partial(changes.read_unit_set, db)), []
    for line in _traceable(list(lines)):
        sides: list[Side | None] = [None]
        if line.unit_set:
            sides = [side for side in SIDES if unit.having(sets(line.unit_set)[side]).any()]
        found += [Participation(line, side) for side in sides]
    return [part for part in found if part.entry.releases]


def _traceable(lines: Sequence[LedgerEntry]) -> Sequence[LedgerEntry]:
    """Once ids have changed, a person has two, so the ledger cannot tell who was in any run."""
    has_changed = any(line.plan.new_ids for line in lines)
    return [replace(line, unit_set=None) for line in lines] if has_changed else lines


def _used(
    budget: Budget,
    lines: Sequence[LedgerEntry],
    sets: Callable[[str], UnitSet],
    units: Fingerprints,
    line: LedgerEntry,
) -> NDArray[np.float64]:
    """Of the budget's capacity, in other runs. A unit pays the dearest part of each."""
    runs: dict[str, dict[str, NDArray[np.float64]]] = defaultdict(
        lambda: defaultdict(lambda: np.zeros(units.units))
    )
    for earlier in lines:
        if earlier.run_id != line.run_id:
            paid = _paid(budget, earlier, sets, units, line.planned.ledger_unit)
            runs[earlier.run_id][earlier.part] += paid
    return sum((np.max([*parts.values()], 0) for parts in runs.values()), np.zeros(units.units))


def _paid(
    budget: Budget,
    line: LedgerEntry,
    sets: Callable[[str], UnitSet],
    units: Fingerprints,
    unit: str,
) -> NDArray[np.float64]:
    """Where the ledger cannot tell who was in a run, everyone has paid for it."""

    def price(side: Side) -> float:
        if not (releases := _of_side(line.committed, side)):
            return 0
        was_whole = budget.price(_of_side(line.planned, side)) > budget.capacity
        return math.inf if was_whole else budget.price(releases)

    prices = [price(side) for side in SIDES]
    if line.planned.ledger_unit != unit:
        return np.full(units.units, sum(prices), float)
    paid = np.full(units.units, max(prices), float)
    if line.unit_set is None:
        return paid
    stored = sets(line.unit_set)
    sides = (np.where(units.among(stored[s]), p, 0.0) for s, p in zip(SIDES, prices, strict=True))
    is_unknown = unit == "record" and line.plan.record_key == "text" and units.copies[:, 1] > 0
    return np.where(is_unknown, paid, sum(sides, np.zeros(units.units)))


def _of_side(entry: Charge, side: Side) -> tuple[Release, ...]:
    return tuple(release for release in entry.releases if release.side == side)
