"""What a site makes of a model that it is given: whether it is whole, and who may be in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fedml_ops.errors import RefusedError
from fedml_ops.model.adapter import adapter_digest, adapter_weights, spec_of
from fedml_ops.privacy.history import History, unit_of
from fedml_ops.privacy.inheritance import guarantee_of, model_epsilon
from fedml_ops.protocol.charges import LedgerEntry
from fedml_ops.protocol.lineage import Ancestor, Lineage, ancestors, counted
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.protocol.release import Charge, Inheritance, SitePlan, counted_together
from fedml_ops.site.ledger import Booking, Ledger


@dataclass(frozen=True)
class GivenModel:
    lineage: list[Ancestor]
    spec: ModelSpec
    weights: Weights

    @classmethod
    def checked(cls, site: str, lineage: Lineage, adapter: Mapping[str, bytes]) -> "GivenModel":
        """Raises `RefusedError` unless the sites of its last run signed this very adapter."""
        try:
            found = ancestors(lineage)
            if adapter_digest(adapter) != found[-1].adapter_sha256:
                raise RefusedError("its adapter is not the one that its sites signed")
            return cls(found, spec_of(adapter), adapter_weights(adapter))
        except RefusedError as error:
            raise RefusedError(f"Site {site!r} refuses the model that it got: {error}.") from None


def overlaps(
    ledger: Ledger, booking: Booking, lineage: Sequence[Ancestor], roster: Sequence[str]
) -> list[tuple[LedgerEntry, bool]]:
    """Each part of an ancestor that may have a unit of `booking`, and whether it was charged here.

    The ledger answers for the runs that it knows, by their accounts: a unit of another account
    adds zero here. Of another run, a site of a federation that goes on has only its own part,
    since each site's plan is priced for all of a person's sites. Anything else may hold anyone.
    """
    identity, found = booking.identity, []
    known = ledger.register.known_runs([ancestor.run_id for ancestor in lineage])
    own = {(x.run_id, x.plan.site): x for h in ledger.histories(identity) for x in h.lines}
    for ancestor in lineage:
        if ancestor.is_stand_in != identity.is_cohort:
            continue
        goes_on = bool(identity.site) and not ancestor.reports.keys().isdisjoint(roster)
        for site, report in ancestor.reports.items():
            if line := own.get((ancestor.run_id, site)):
                _require_same(booking, line, report.plan)
                found.append((replace(line, plan=report.covered_plan), True))
            elif identity.is_cohort or (
                ancestor.run_id not in known and (site == booking.plan.site or not goes_on)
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
    parts = overlaps(ledger, booking, lineage, roster)
    unit = unit_of(ledger.histories(booking.identity), plan.unit, new_ids=plan.new_ids)
    for line, _ in parts:
        entry = line.planned
        releases = counted_together((*line.plan.reused, *line.plan.releases))
        name = plan.unit if entry.ledger_unit == unit else entry.ledger_unit
        split = f"{name}/{line.plan.validation_share}"
        # Of a run's parts that cost the same, one stands for all.
        shared[line.run_id, releases] = Charge(
            line.run_id, line.plan.site, split, releases, entry.keeps_sides
        )
    earlier = counted(lineage, is_stand_in=booking.identity.is_cohort)
    plans = [report.covered_plan for one in earlier for report in one.reports.values()]
    is_filtered = plan.leaves_out and all(is_charged for _, is_charged in parts)
    total = ledger.preview(booking).after if is_filtered else None
    cap, assumed = None, [one.honest_sites for one in plans]
    if total and total.certified and not total.search:
        entries = [
            LedgerEntry("", plan.site, plan, unit).planned,
            *(line.planned for line, _ in parts),
        ]
        cap = _cap(ledger.histories(booking.identity), entries, plan.delta)
        assumed.append(total.honest_sites)
    return Inheritance(
        parent=lineage[-1].generation.digest,
        lineage=tuple(ancestor.run_id for ancestor in lineage),
        parent_epsilon=max(map(model_epsilon, plans), default=0),
        parent_delta=max((one.delta for one in plans), default=0),
        parent_epsilon_alone=guarantee_of(plans).accepting(1) if plans else 0,
        honest_sites=max(assumed, default=1),
        shared=tuple(shared.values()),
        cap=cap,
    )


def _cap(histories: Sequence[History], entries: Sequence[Charge], delta: float) -> float | None:
    budgets = [history.budget for history in histories if history.budget]
    for budget in budgets:
        if delta < budget.delta and any(budget.admission([e]) != "filter" for e in entries):
            return None
    return max(budget.epsilon_at(delta) for budget in budgets)


def _require_same(booking: Booking, line: LedgerEntry, signed: SitePlan) -> None:
    if set(counted_together(signed.releases)) != set(line.planned.releases):
        raise RefusedError(
            f"Site {booking.plan.site!r} refuses the model that it got: the ledger has other "
            f"releases for run {line.run_id} than its lineage shows."
        )
