"""A site's hold on its plan: charge each release before it leaves, and free the rest."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from fedml_ops import process
from fedml_ops.errors import RefusedError
from fedml_ops.privacy.history import LIFETIME
from fedml_ops.protocol.release import Release, Side, SitePlan
from fedml_ops.site.data.identity import UnitIds
from fedml_ops.site.ledger import changes
from fedml_ops.site.ledger.matching import DataIdentity
from fedml_ops.site.ledger.tables import reservations
from fedml_ops.site.ledger.transactions import LedgerDatabase

Presence = Mapping[Side, NDArray[np.bool_]]
"""Which of a booking's units take part. Without a side, all of its units do."""

_SILENT_SECONDS = 24 * 3600
"""A run on another host is taken for dead after this long without a charge."""


@dataclass(frozen=True)
class Booking:
    """A request to reserve one site's plan. See `budget.Entry` for `part`.

    A `scope` names a group of runs, such as a search, that may have a budget of its own.
    """

    identity: DataIdentity
    plan: SitePlan
    run_id: str
    run_name: str
    part: str
    scope: str = LIFETIME
    units: Mapping[Side, UnitIds] = field(default_factory=dict)
    sites_in_part: int = 1


class Reservation:
    """The right to make each release of a plan, once."""

    def __init__(
        self,
        store: LedgerDatabase,
        id: int,
        run_id: str,
        plan: SitePlan,
        present: Presence | None = None,
    ) -> None:
        """Only the units that are `present` may add to a release. That stays at the site."""
        self._store, self._id, self._run_id, self.plan = store, id, run_id, plan
        self.present = present or {}

    @property
    def charged(self) -> tuple[int, ...]:
        """The positions in the plan that have been charged."""
        with self._store.transaction() as db:
            return tuple(sorted(changes.charged_positions(db, self._id)))

    def charge(self, position: int) -> Release:
        """Durably records the plan's release at `position`. Only then may it be made.

        Raises:
            RefusedError: It was charged before, or the reservation has ended.
        """
        release, site = self.plan.releases[position], self.plan.site
        with self._store.transaction() as db:
            if not db.scalar(sa.select(reservations.c.is_open).filter_by(id=self._id)):
                raise RefusedError(f"Site {site!r} has no budget reserved for this run.")
            if not changes.insert_charges(db, self._id, [position]):
                raise RefusedError(
                    f"Site {site!r} has already made its {release.kind} release of "
                    f"round {release.round}, and the plan does not pay for it twice."
                )
            charged = changes.Charged(run_id=self._run_id, site=site, positions=(position,))
            self._store.record(db, charged)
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
        plan = plan.model_copy(update={"inheritance": self.plan.inheritance})
        with self._store.transaction() as db:
            changes.update_reservation(db, self._id, plan=plan.model_dump_json())
            self._store.record(db, changes.Rescheduled(run_id=self._run_id, plan=plan))
        self.plan = plan

    def close(self) -> None:
        """Frees all that was not charged."""
        with self._store.transaction() as db:
            changes.update_reservation(db, self._id, is_open=False)
            self._store.record(db)


def free_dead(store: LedgerDatabase, db: sa.Connection) -> list[str]:
    """Ends the reservations of dead runs, and returns the runs that are going on.

    A mistake here stops a run; it cannot hide spending.
    """
    columns = reservations.c["id", "run_id", "host", "pid", "active_at"]
    host, going = process.host(), []
    for row in db.execute(sa.select(*columns).where(reservations.c.is_open)).all():
        if row.host == host:
            alive = process.has_run_since(row.pid, row.active_at)
        else:
            alive = time.time() - row.active_at < _SILENT_SECONDS
        if alive:
            going.append(row.run_id)
        else:
            changes.update_reservation(db, row.id, is_open=False)
            store.record(db)
    return going
