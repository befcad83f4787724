"""A site's hold on its plan: charge each release before it leaves, and free the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import sqlalchemy as sa

from fedml_ops.common.errors import RefusedError
from fedml_ops.common.process import Lease
from fedml_ops.protocol.charges import LIFETIME
from fedml_ops.protocol.release import Release, Side, SitePlan
from fedml_ops.site.data.identity import Mask
from fedml_ops.site.ledger import changes
from fedml_ops.site.ledger.accounts import DataIdentity
from fedml_ops.site.ledger.database import LedgerDatabase, add_change
from fedml_ops.site.ledger.tables import reservations

Presence = Mapping[Side, Mask]
"""Which of a booking's units take part. Without a side, all of its units do."""

_SILENT_SECONDS = 24 * 3600
"""A run on another host is taken for dead after this long without a charge."""


@dataclass(frozen=True)
class Booking:
    """A request to reserve one site's plan.

    A `scope` names a group of runs, such as a search, that may have a budget of its own.
    """

    identity: DataIdentity
    plan: SitePlan
    run_id: str
    run_name: str
    scope: str = LIFETIME
    units: Mapping[Side, slice] = field(default_factory=dict)
    """Where the site's units are among those of `identity`. Empty for stand-in data."""
    skipped: Mask | bool = False
    """In an evaluation: the validation units that a model was trained on, which do not pay."""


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

        Any earlier release that was skipped is charged with it. A ledger that was restored from
        an old copy cannot tell those from releases that it has forgotten.

        Raises:
            RefusedError: It was charged before, or the reservation has ended.
        """
        release, site = self.plan.releases[position], self.plan.site
        with self._store.transaction() as db:
            if not db.scalar(sa.select(reservations.c.is_open).filter_by(id=self._id)):
                raise RefusedError(f"Site {site!r} has no budget reserved for this run.")
            if position in (earlier := changes.charged_positions(db, self._id)):
                raise RefusedError(
                    f"Site {site!r} has already made its {release.kind} release of "
                    f"round {release.round}, and the plan does not pay for it twice."
                )
            new = tuple(at for at in range(position + 1) if at not in earlier)
            self._store.make(db, changes.Charged(run_id=self._run_id, site=site, positions=new))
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
            self._store.make(db, changes.Rescheduled(run_id=self._run_id, plan=plan))
        self.plan = plan

    def close(self) -> None:
        """Frees all that was not charged."""
        with self._store.transaction() as db:
            changes.update_reservation(db, self._id, is_open=False)
            add_change(db)


def free_dead(db: sa.Connection) -> None:
    """Ends the reservations of dead runs. A mistake here stops a run; it cannot hide spending."""
    columns = reservations.c["id", "host", "pid", "active_at"]
    for row in db.execute(sa.select(*columns).where(reservations.c.is_open)).all():
        if Lease(row.host, row.pid, row.active_at).has_ended(_SILENT_SECONDS):
            changes.update_reservation(db, row.id, is_open=False)
            add_change(db)
