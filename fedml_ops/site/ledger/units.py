"""What each unit has paid, and so which can afford a run: an individual Rényi filter.

Whether a unit takes part follows from the public plans and from its own past alone, so it says
nothing of any other unit (Feldman and Zrnic 2021). Nothing that is computed here leaves the site.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from fedml_ops import process
from fedml_ops.errors import RefusedError
from fedml_ops.privacy.budget import Budget, Entry
from fedml_ops.privacy.history import History, Line
from fedml_ops.protocol.release import SIDES, Release, Side
from fedml_ops.site.data.identity import UnitIds, distinct, no_hashes, overlap_largely
from fedml_ops.site.ledger import changes, withdrawals
from fedml_ops.site.ledger.changes import UnitSet
from fedml_ops.site.ledger.reservation import Booking, Presence
from fedml_ops.site.ledger.tables import charges, reservations


@dataclass(frozen=True)
class Attendance:
    present: Presence
    notes: tuple[str, ...]
    """Exact counts of private units, for the site's eyes only."""


@dataclass(frozen=True)
class Participation:
    """A unit's part in one run."""

    line: Line
    side: Side | None
    """None if the ledger does not know who was in that run."""

    @property
    def entry(self) -> Entry:
        charged = self.line.charged
        return replace(charged, releases=_of_side(charged, self.side)) if self.side else charged


class UnitSets:
    """Reads each set once. A digest never changes its set."""

    def __init__(self, db: sa.Connection) -> None:
        self._db = db
        self._sets: dict[str, UnitSet] = {}

    def __getitem__(self, digest: str) -> UnitSet:
        if digest not in self._sets:
            self._sets[digest] = changes.read_unit_set(self._db, digest)
        return self._sets[digest]


def attendance(
    db: sa.Connection, booking: Booking, histories: Sequence[History], line: Line
) -> Attendance:
    """Who takes part in the run of `line`: all but the withdrawn, and those who cannot pay."""
    withdrawn, sets = withdrawals.read(db, booking.identity), UnitSets(db)
    budgets = {history.budget for history in histories if history.budget}
    lines = list({(x.run_id, x.plan.site): x for h in histories for x in h.lines}.values())
    present, spent = {}, 0
    for side, units in booking.units.items():
        present[side] = can_pay = np.ones(len(units), bool)
        for budget in budgets if booking.plan.leaves_out else ():
            can_pay &= _can_pay(budget, lines, sets, units, line, side)
        spent += int((~can_pay).sum())
        if len(withdrawn):
            present[side] = can_pay & ~units.touching(withdrawn)
    everyone = sum(map(len, present.values()))
    note = (
        f"Site {booking.plan.site!r} leaves out {spent:,} of {everyone:,} units, which cannot "
        "afford this run."
    )
    advice = " Its sums will be mostly noise: lower privacy.epsilon, or give it new units."
    return Attendance(present, (note + advice * (2 * spent > everyone),) * bool(spent))


def unit_set(booking: Booking, present: Presence) -> UnitSet:
    kept = {side: units.stored(present[side]) for side, units in booking.units.items()}
    return UnitSet(*(kept.get(side, no_hashes()) for side in SIDES))


def resumed(booking: Booking, stored: UnitSet, present: Presence) -> Presence | None:
    """Of those `present` now, the ones that the run was reserved for; None if any has gone."""
    known = {side: units.among(stored.arrays[side]) for side, units in booking.units.items()}
    for side, units in booking.units.items():
        if not np.isin(stored.arrays[side], units.stored()).all():
            return None
    return {side: present[side] & known[side] for side in known}


def require_own(db: sa.Connection, booking: Booking) -> None:
    """Real sites that share a ledger can notice what a simulation does when it reads the files."""
    query = sa.select(*reservations.c["site", "unit_set"]).where(
        reservations.c.run_id == booking.run_id,
        (reservations.c.host != process.host()) | (reservations.c.pid != os.getpid()),
        reservations.c.is_open | reservations.c.id.in_(sa.select(charges.c.reservation_id)),
        reservations.c.unit_set.is_not(None),
    )
    own = booking.units.values()
    for site, digest in db.execute(query).all():
        theirs = distinct(*changes.read_unit_set(db, digest).arrays.values())
        if booking.plan.unit == "record":
            is_shared = overlap_largely(distinct(no_hashes(), *(u.first for u in own)), theirs)
        else:
            is_shared = not booking.identity.local_ids and any(u.among(theirs).any() for u in own)
        if is_shared:
            raise RefusedError(
                f"Site {booking.plan.site!r} holds units that site {site!r} holds too, who would "
                "pay at both. Keep each at one site, or set data.local_ids if ids only coincide."
            )


def participations(db: sa.Connection, lines: Iterable[Line], unit: UnitIds) -> list[Participation]:
    """Of one unit, in runs that have released something."""
    sets, found = UnitSets(db), []
    for line in lines:
        sides: list[Side | None] = [None]
        if line.unit_set:
            stored = sets[line.unit_set].arrays
            sides = [side for side in SIDES if unit.touching(stored[side]).any()]
        found += [Participation(line, side) for side in sides]
    return [part for part in found if part.entry.releases]


def _can_pay(
    budget: Budget, lines: Sequence[Line], sets: UnitSets, units: UnitIds, line: Line, side: Side
) -> NDArray[np.bool_]:
    """The plan fits the budget by itself, so a unit that has paid nothing can always afford it."""
    runs: dict[str, dict[str, list[Line]]] = defaultdict(lambda: defaultdict(list))
    for earlier in lines:
        if earlier.run_id != line.run_id or earlier.part == line.part:
            runs[earlier.run_id][earlier.part].append(earlier)
    used, nothing = np.zeros(len(units)), np.zeros(len(units))
    for run_id, parts in runs.items():
        costs = (
            sum(
                (
                    _paid(budget, earlier, sets, units, line.planned.unit)
                    for earlier in part
                    if (run_id, earlier.plan.site) != (line.run_id, line.plan.site)
                ),
                nothing,
            )
            for part in parts.values()
        )
        used += np.max(list(costs), axis=0)
    return (used == 0) | (used + budget.price(_of_side(line.planned, side)) <= budget.capacity)


def _paid(
    budget: Budget, line: Line, sets: UnitSets, units: UnitIds, unit: str
) -> NDArray[np.float64]:
    """Where the ledger cannot tell who was in a run, everyone has paid for it."""

    def price(side: Side) -> float:
        if not (releases := _of_side(line.committed, side)):
            return 0
        was_whole = budget.price(_of_side(line.planned, side)) > budget.capacity
        return math.inf if was_whole else budget.price(releases)

    prices = [price(side) for side in SIDES]
    if line.planned.unit != unit:
        return np.full(len(units), sum(prices), float)
    if line.unit_set is None:
        return np.full(len(units), max(prices), float)
    stored = sets[line.unit_set].arrays
    paid = (np.where(units.among(stored[s]), p, 0.0) for s, p in zip(SIDES, prices, strict=True))
    return sum(paid, np.zeros(len(units)))


def _of_side(entry: Entry, side: Side) -> tuple[Release, ...]:
    return tuple(release for release in entry.releases if release.side == side)
