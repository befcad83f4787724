"""Builds reservations, prices them and signs reports."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fedml_ops.errors import RefusedError
from fedml_ops.model.engines.base import Engine
from fedml_ops.privacy.releases import site_plan
from fedml_ops.privacy.totals import overall
from fedml_ops.protocol import messages
from fedml_ops.protocol.charges import Spending
from fedml_ops.protocol.recipe import PrivacyTarget, Recipe
from fedml_ops.protocol.release import Release
from fedml_ops.protocol.reports import SignedReport, SiteReport
from fedml_ops.site.journal import Journal
from fedml_ops.site.ledger import Booking, Ledger, Reservation
from fedml_ops.site.ledger.ledger import changed_records
from fedml_ops.site.masks import PinnedKeys
from fedml_ops.site.signing import SigningKey
from fedml_ops.site.site_data import SiteData

EngineFactory = Callable[[Recipe], Engine]
"""It may refuse a recipe."""

_RELEASED: tuple[str, ...] = (
    "counts",
    "summed_counts",
    "histogram",
    "evaluation",
    "summed_evaluation",
)
_RELEASED += ("adapters", "logits", "traffic")


@dataclass(frozen=True)
class Bookkeeper:
    data: SiteData
    ledger: Ledger
    key: SigningKey
    allow_non_private: bool
    tell: Callable[[str], None]
    """Speaks to the data's owner alone."""
    pinned: PinnedKeys

    def booking(
        self,
        request: messages.Opening,
        guarantee: PrivacyTarget,
        releases: tuple[Release, ...],
        **more: Any,
    ) -> Booking:
        """`more` has further fields of the plan."""
        data, breaches = self.data, self.data.breaches
        if guarantee.repeatable_seed is not None:
            breaches += ("repeatable_noise",)
        plan = site_plan(
            data.name,
            data.size,
            data.config,
            guarantee,
            releases,
            public=data.config.public,
            breaches=breaches,
            leaves_out=data.config.spent_units == "leave_out" and not data.identity.is_cohort,
            new_ids=data.config.new_ids,
            record_key="numbered_text_and_target"
            if data.split.train.has_targets
            else "numbered_text",
            **more,
        )
        return Booking(
            data.identity, plan, request.run_id, request.run_name, request.scope, data.units
        )

    def require_privacy(self, guarantee: PrivacyTarget, booking: Booking) -> None:
        if guarantee.epsilon is None and not self.allow_non_private:
            self.ledger.preview(booking)  # A budget's refusal comes first: no flag lifts it.
            raise RefusedError(
                "privacy is off, so this run would charge the data ε = ∞ for good. Pass "
                "--allow-non-private to accept that, or set data.public: true for stand-in data."
            )

    def quote(self, booking: Booking, notes: Sequence[str]) -> messages.Opened:
        before = after = Spending(epsilon=0, delta=booking.plan.delta)
        if not self.data.config.public:
            preview = self.ledger.preview(booking)
            before, after, notes = preview.before, preview.after, (*notes, *preview.notes)
        for note in notes:
            self.tell(note)
        return messages.Opened(plan=booking.plan, cost=(before, after), booked=self.booked())

    def reserve_again(self, journal: Journal, booking: Booking) -> Reservation:
        """Sets aside what a run that is only in its journal has left."""
        if journal.size not in (None, self.data.size):
            raise changed_records(self.data.name)
        if not self.data.config.public or self.ledger.reservation(booking.run_id, self.data.name):
            return self.ledger.reopen(booking, list(journal.answered))
        # Public data's ledger lives in memory, so its journal is all that is left of the charges.
        reservation = self.ledger.reserve(booking)
        if journal.answered:
            reservation.charge(max(journal.answered))
        return reservation

    def booked(self) -> messages.Booked | None:
        data = self.data
        if data.identity.is_cohort:
            return None
        accounts = tuple(self.ledger.account_names(data.identity))
        return messages.Booked(ledger=self.ledger.id, accounts=accounts, part=data.name)

    def sign(self, journal: Journal, reservation: Reservation) -> SignedReport:
        """The report of a run that has ended."""
        data, plan, request = self.data, reservation.plan, journal.request
        run_id, prior = request.run_id, isinstance(request, messages.Open) and request.recipe.prior
        paying = () if data.config.public else self.ledger.paying(run_id, data.name)
        costs = {history.account: history.spent for history in paying}
        report = SiteReport(
            run_id=run_id,
            plan=plan,
            charged=reservation.charged,
            public_data=data.config.public,
            accounts=tuple(costs),
            spent=overall(costs, "account") if costs else Spending(epsilon=0, delta=plan.delta),
            room=min((h.room for h in paying if h.room is not None), default=None),
            synthetic=data.config.synthetic is not None,
            ledger=None if data.config.public else self.ledger.id,
            part=data.name,
            roster=request.roster,
            scope=request.scope,
            repeatable_noise=request.guarantee.repeatable_seed is not None,
            threshold_shift=prior.at_end if prior else 0,
            **{name: getattr(journal, name) for name in _RELEASED},
        )
        document = json.loads(report.model_dump_json())
        signature = self.key.sign(document)
        return SignedReport(report=document, public_key=self.key.public_key, signature=signature)
