"""Builds reservations with what they inherit from earlier models, and signs reports."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from fedml_ops.common.errors import RefusedError
from fedml_ops.model.adapter import adapter_digest, adapter_weights, spec_of
from fedml_ops.model.engines.base import Engine
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.releases import site_plan
from fedml_ops.privacy.totals import guarantee_of, overall, unit_of
from fedml_ops.protocol import messages
from fedml_ops.protocol.charges import Guarantee, LedgerEntry, Spending, weakest
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.recipe import ModelSpec, PrivacyTarget, Recipe
from fedml_ops.protocol.release import Charge, Inheritance, Release, SitePlan, counted_together
from fedml_ops.protocol.reports import (
    Ancestor,
    Lineage,
    SignedReport,
    SiteReport,
    ancestors,
    counted,
)
from fedml_ops.site.declaring import SiteData
from fedml_ops.site.journal import Journal
from fedml_ops.site.keys import PinnedKeys, SigningKey
from fedml_ops.site.ledger import Booking, DataIdentity, Ledger, Reservation
from fedml_ops.site.ledger.ledger import changed_records

EngineFactory = Callable[[Recipe], Engine]
"""It may refuse a recipe."""

_RELEASED = (
    "counts",
    "summed_counts",
    "histogram",
    "evaluation",
    "summed_evaluation",
    "adapters",
    "logits",
    "traffic",
    "missing",
)
"""The fields that a report takes from the journal."""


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

    def sign(
        self, journal: Journal, reservation: Reservation, *, pledge: bool = False
    ) -> SignedReport:
        """The report of a run that has ended; or the `pledge` for one that begins."""
        data, plan, request = self.data, reservation.plan, journal.request
        run_id, prior = request.run_id, isinstance(request, messages.Open) and request.recipe.prior
        paying = () if data.config.public else self.ledger.paying(run_id, data.name)
        costs = {h.account: h.spending(h.committed) if pledge else h.spent for h in paying}
        report = SiteReport(
            run_id=run_id,
            plan=plan,
            charged=tuple(range(len(plan.releases))) if pledge else reservation.charged,
            is_pledge=pledge,
            has_gaussian_budget=any(h.budget and h.budget.is_gaussian for h in paying),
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


@dataclass(frozen=True)
class GivenModel:
    lineage: list[Ancestor]
    spec: ModelSpec
    weights: Weights
    digest: str

    @classmethod
    def checked(cls, site: str, lineage: Lineage, adapter: Mapping[str, bytes]) -> "GivenModel":
        """Raises `RefusedError` unless the sites of its last run signed this very adapter.

        A base model has no run, so its adapter must be all zeros.
        """
        try:
            found, digest = ancestors(lineage) if lineage else [], adapter_digest(adapter)
            if found and digest != found[-1].adapter_sha256:
                raise RefusedError("its adapter is not the one that its sites signed")
            weights = adapter_weights(adapter)
            if not found and any(weight.any() for weight in weights.values()):
                raise RefusedError("it was trained, and comes without its sites' signatures")
            return cls(found, spec_of(adapter), weights, digest)
        except RefusedError as error:
            raise RefusedError(f"Site {site!r} refuses the model that it got: {error}.") from None


def overlaps(
    ledger: Ledger,
    identity: DataIdentity,
    name: str,
    lineage: Sequence[Ancestor],
    roster: Sequence[str],
) -> list[tuple[LedgerEntry, bool]]:
    """Each part of an ancestor that may have a unit of the site, and whether it was charged here.

    The ledger answers for the runs that it knows, by their accounts: a unit of another account
    adds zero here. Of another run, a site of a federation that goes on has only its own part,
    since each site's plan is priced for all of a person's sites. Anything else may hold anyone.
    """
    found = []
    known = ledger.register.known_runs([ancestor.run_id for ancestor in lineage])
    own = {(x.run_id, x.plan.site): x for h in ledger.histories(identity) for x in h.entries}
    for ancestor in lineage:
        if ancestor.is_stand_in != identity.is_cohort:
            continue
        goes_on = bool(identity.site) and not ancestor.reports.keys().isdisjoint(roster)
        for site, report in ancestor.reports.items():
            if entry := own.get((ancestor.run_id, site)):
                _require_same(name, entry, report.plan)
                found.append((replace(entry, plan=report.covered_plan), True))
            elif identity.is_cohort or (
                ancestor.run_id not in known and (site == name or not goes_on)
            ):
                plan = report.covered_plan
                found.append(
                    (LedgerEntry(ancestor.run_id, site, plan, plan.unit, is_restored=True), False)
                )
    return found


def inheritance(
    ledger: Ledger, booking: Booking, lineage: Sequence[Ancestor], roster: Sequence[str]
) -> Inheritance:
    plan, shared = booking.plan, {}
    parts = overlaps(ledger, booking.identity, plan.site, lineage, roster)
    unit = unit_of(ledger.histories(booking.identity), plan.unit, new_ids=plan.new_ids)
    for entry, _ in parts:
        charge = entry.planned
        releases = counted_together((*entry.plan.reused, *entry.plan.releases))
        name = plan.unit if charge.ledger_unit == unit else charge.ledger_unit
        split = f"{name}/{entry.plan.validation_share}"
        # Of a run's parts that cost the same, one stands for all.
        shared[entry.run_id, releases] = Charge(
            entry.run_id, entry.plan.site, split, releases, charge.keeps_sides
        )
    earlier = counted(lineage, is_stand_in=booking.identity.is_cohort)
    before = weakest([Guarantee(epsilon=0, delta=0), *map(_guarantee_of, earlier)])
    is_filtered = plan.leaves_out and all(is_charged for _, is_charged in parts)
    total = ledger.preview(booking).after if is_filtered else None
    cap, cap_mu_squared, assumed = None, None, [before.honest_sites]
    if total and total.certified and not total.search:
        charges = [
            LedgerEntry("", plan.site, plan, unit).planned,
            *(entry.planned for entry, _ in parts),
        ]
        budgets = [h.budget for h in ledger.histories(booking.identity) if h.budget]
        cap, cap_mu_squared = _caps(budgets, charges, plan.delta)
        assumed.append(total.honest_sites)
    return Inheritance(
        parent=lineage[-1].model.digest,
        lineage=tuple(ancestor.run_id for ancestor in lineage),
        parent_epsilon=before.epsilon,
        parent_delta=before.delta,
        parent_epsilon_alone=before.accepting(1),
        honest_sites=max(assumed),
        shared=tuple(shared.values()),
        cap=cap,
        cap_mu_squared=cap_mu_squared,
    )


@lru_cache(maxsize=256)
def _guarantee_of(ancestor: Ancestor) -> Guarantee:
    """Simulated sites all ask for the same."""
    return guarantee_of(report.covered_plan for report in ancestor.reports.values())


def _caps(
    budgets: Sequence[Budget], charges: Sequence[Charge], delta: float
) -> tuple[float | None, float | None]:
    """`cap` and `cap_mu_squared`. Of a run that was admitted whole, only its (ε, δ) is known."""
    whole = [b for b in budgets if any(b.admission([one]) != "filter" for one in charges)]
    epsilon = max(budget.epsilon_at(delta) for budget in budgets)
    if math.isinf(epsilon) or any(delta < budget.delta for budget in whole):
        return None, None
    is_gaussian = not whole and all(b.is_gaussian and b.delta <= delta for b in budgets)
    return epsilon, max(budget.capacity for budget in budgets) if is_gaussian else None


def _require_same(site: str, entry: LedgerEntry, signed: SitePlan) -> None:
    if set(counted_together(signed.releases)) != set(entry.planned.releases):
        raise RefusedError(
            f"Site {site!r} refuses the model that it got: the ledger has other "
            f"releases for run {entry.run_id} than its lineage shows."
        )
