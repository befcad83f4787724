"""A site's dealings with its ledger: what it plans, what that costs, and what it signs."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedml_ops.errors import RefusedError
from fedml_ops.privacy.totals import overall
from fedml_ops.protocol import messages
from fedml_ops.protocol.recipe import Guarantee
from fedml_ops.protocol.release import Release, SitePlan, Spending
from fedml_ops.protocol.reports import SignedReport, SiteReport
from fedml_ops.site.ledger import Booking, Ledger, Reservation
from fedml_ops.site.masks import PinnedKeys
from fedml_ops.site.signing import SigningKey
from fedml_ops.site.site_data import SiteData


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
        run_id: str,
        run_name: str,
        guarantee: Guarantee,
        releases: tuple[Release, ...],
        *,
        scope: str = "",
        **more: Any,
    ) -> Booking:
        """`more` has further fields of the plan."""
        data, breaches = self.data, self.data.breaches
        if guarantee.repeatable_seed is not None:
            breaches += ("repeatable_noise",)
        plan = SitePlan(
            site=data.name,
            size=data.size,
            unit=data.config.unit,
            validation_share=data.config.validation_share,
            delta=guarantee.delta,
            accountant=guarantee.accountant,
            releases=releases,
            public=data.config.public,
            breaches=breaches,
            leaves_out=data.config.spent_units == "leave_out" and not data.identity.is_cohort,
            **more,
        )
        return Booking(
            data.identity, plan, run_id, run_name, data.part, scope, data.units, data.sites_in_part
        )

    def require_privacy(self, guarantee: Guarantee, booking: Booking) -> None:
        if guarantee.epsilon is None and not self.allow_non_private:
            self.ledger.preview(booking)  # A budget's refusal comes first: no flag lifts it.
            raise RefusedError(
                "privacy is off, so this run would charge the data ε = ∞ for good. Pass "
                "--allow-non-private to accept that, or set data.public: true for stand-in data."
            )

    def quote(self, booking: Booking, warnings: tuple[str, ...] = ()) -> messages.Opened:
        if self.data.config.public:
            free = Spending(epsilon=0, delta=booking.plan.delta)
            return messages.Opened(plan=booking.plan, cost=(free, free), warnings=warnings)
        preview = self.ledger.preview(booking)
        for note in preview.private_notes:
            self.tell(note)
        return messages.Opened(
            plan=booking.plan,
            cost=(preview.before, preview.after),
            booked=self.booked(),
            warnings=(*preview.warnings, *warnings),
        )

    def booked(self) -> messages.Booked | None:
        data = self.data
        if data.identity.is_cohort:
            return None
        accounts = tuple(self.ledger.account_names(data.identity))
        return messages.Booked(ledger=self.ledger.id, accounts=accounts, part=data.part)

    def sign(self, run_id: str, reservation: Reservation, **facts: Any) -> SignedReport:
        """The report of a run that has ended. `facts` are what the ledger does not know of it."""
        data, plan = self.data, reservation.plan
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
            part=data.part,
            **facts,
        )
        document = json.loads(report.model_dump_json())
        signature = self.key.sign(document)
        return SignedReport(report=document, public_key=self.key.public_key, signature=signature)
