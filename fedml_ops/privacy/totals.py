"""What several runs cost together: a model with its ancestors, and all runs on an account.

The plan, the summary, MLflow, `budget` and the gate all show what this module returns.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fedml_ops.privacy.accounting import epsilon, plan_epsilon
from fedml_ops.privacy.budget import Budget, total_epsilon
from fedml_ops.protocol.charges import NO_BUDGET, Guarantee, LedgerEntry, Spending, weakest
from fedml_ops.protocol.release import (
    AS_PLANNED,
    BREACHES,
    SIDES,
    Breach,
    Charge,
    Release,
    SitePlan,
    assuming,
    counted_together,
)

UNPRICED: tuple[Breach, ...] = ("sizes_depend_on_labels", "repeatable_noise")
"""What these release is in no total. The ledger does add the costs of sites that share records."""
_USUAL_DELTA = 1e-5


def model_epsilon(
    plan: SitePlan, through_round: float = math.inf, honest_sites: int = AS_PLANNED
) -> float:
    """Of a site's plan, or of its releases up to a round, with all that it inherits.

    A unit that is not in this run has paid at most the parent's ε.
    """
    own = plan_epsilon(plan, through_round, honest_sites)
    if (inheritance := plan.inheritance) is None:
        return own
    is_accepted = inheritance.honest_sites <= honest_sites
    if inheritance.shared:
        together = total_epsilon(
            lineage_charges(plan, through_round), plan.delta, None, honest_sites
        )
        own = max(own, min(together, (is_accepted and inheritance.cap) or math.inf))
    return max(own, inheritance.parent_epsilon if is_accepted else inheritance.parent_epsilon_alone)


def model_guarantee(plan: SitePlan, through_round: float = math.inf) -> Guarantee:
    """`model_epsilon` as planned, and also if every other site colludes with the coordinator."""
    return Guarantee(
        epsilon=model_epsilon(plan, through_round),
        delta=plan.model_delta,
        honest_sites=plan.honest_sites,
        epsilon_alone=model_epsilon(plan, through_round, honest_sites=1),
    )


def guarantee_of(plans: Iterable[SitePlan]) -> Guarantee:
    """Of the model that these sites train together."""
    return weakest([model_guarantee(plan) for plan in plans])


def dearest_inherited(plan: SitePlan, honest_sites: int) -> list[Release]:
    """Of each ancestor that may share units with the plan, its costliest side of any site."""
    runs: dict[str, list[list[Release]]] = defaultdict(list)
    for part in plan.inheritance.shared if plan.inheritance else ():
        seen = assuming(honest_sites, part.releases)
        runs[part.run_id] += [[r for r in seen if r.side == side] for side in SIDES]
    dearest = (max(sides, key=lambda own: epsilon(own, plan.delta)) for sides in runs.values())
    return [release for releases in dearest for release in releases]


def lineage_charges(plan: SitePlan, through_round: float = math.inf) -> list[Charge]:
    """Its own, and those of its ancestors that may cover the same units."""
    made = (r for r in plan.releases if r.round <= through_round)
    covered = (r for r in made if r.side == "train" or not plan.public)
    releases = counted_together((*plan.reused, *covered))
    own = Charge("", plan.site, plan.split, releases, keeps_sides=plan.keeps_sides)
    shared = plan.inheritance.shared if plan.inheritance else ()
    return [*shared, own]


def account_total(
    charges: Sequence[Charge],
    *,
    delta: float,
    budget: Budget | None,
    set_beforehand: bool,
    searches: Mapping[str, Budget],
) -> Spending:
    """What one account's `charges` cost: at its budget's δ, or without one at `delta`.

    `searches` has the budgets that searches set beforehand, by scope. Such a budget stands in for
    a lifetime one while its search has made every release.
    """
    search = None
    if not (budget and set_beforehand) and (scope := sole_scope(charges)) in searches:
        search, budget, set_beforehand = scope, searches[str(scope)], True
    delta = budget.delta if budget else delta
    reason, per_unit = uncovered(charges), False
    if reason is None and budget is None:
        reason = NO_BUDGET
    elif reason is None and not set_beforehand:
        reason = "releases were made before the budget applied to them"
    elif reason is None and budget and budget.admission(charges) == "refused":
        per_unit = search is None and budget.fits_each_unit(charges)
        reason = None if per_unit else "the releases do not fit the budget"
    order, honest_sites = (budget.order, budget.honest_sites) if budget else (None, 1)
    epsilon = total_epsilon(charges, delta, order, honest_sites)
    return Spending(
        # The most that a unit has really paid would tell who came back, so it is not used.
        epsilon=min(epsilon, budget.epsilon) if budget and per_unit else epsilon,
        honest_sites=honest_sites,
        epsilon_alone=total_epsilon(charges, delta, order) if honest_sites > 1 else None,
        per_unit=per_unit,
        delta=delta,
        limit=budget and budget.epsilon,
        certified=reason is None,
        reason=reason,
        search=search,
        is_void=is_void(charges),
    )


def overall(totals: Mapping[str, Spending], kind: str = "site") -> Spending:
    """The most that a unit of any of these sites or accounts, by name, has paid.

    It is guaranteed only if each of them is, and its `reason` names those that are not.
    """
    costs, limits = list(totals.values()), [total.limit for total in totals.values()]
    lacking = {name: total for name, total in totals.items() if not total.certified}
    reason = None
    if lacking:
        reason = next(iter(lacking.values())).doubt
        names = [repr(name) for name, total in lacking.items() if total.reason in (reason, None)]
        if len(names) < len(totals):
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            reason = f"for {kind}{'s' * (len(names) > 1)} {', '.join(names[:3])}{more}, {reason}"
    worst = weakest(costs)
    return Spending(
        **dict(worst) | {"epsilon_alone": worst.shared_epsilon_alone},
        limit=None if None in limits else max(limit or 0 for limit in limits),
        certified=not lacking,
        reason=reason,
        search=next((total.search for total in costs if total.search), None),
        is_void=any(total.is_void for total in costs),
        per_unit=not lacking and any(total.per_unit for total in costs),
    )


def is_void(charges: Sequence[Charge]) -> bool:
    return any(b in UNPRICED for charge in charges if charge.releases for b in charge.breaches)


def uncovered(charges: Sequence[Charge]) -> str | None:
    """Why no ε holds for all of `charges` together, whatever the budget."""
    charges = [charge for charge in charges if charge.releases]
    for charge in charges:
        if breach := next((b for b in charge.breaches if b in UNPRICED), None):
            return f"a run on the data has no guarantee, since {BREACHES[breach]}"
    if len(units := sorted({charge.ledger_unit for charge in charges})) > 1:
        return f"runs on the data protect different units ({', '.join(units)})"
    return None


def sole_scope(charges: Sequence[Charge]) -> str | None:
    scopes = {charge.scope for charge in charges if charge.releases}
    return scopes.pop() if len(scopes) == 1 else None


@dataclass(frozen=True)
class History:
    """All that one budget scope of one account has reserved and released."""

    account: str
    entries: Sequence[LedgerEntry] = ()
    budget: Budget | None = None
    set_beforehand: bool = False
    sole_run_id: str | None = None
    searches: Mapping[str, Budget] = field(default_factory=dict)
    """In a lifetime's history: the budgets that searches set beforehand, by scope."""
    is_cohort: bool = False

    @cached_property
    def charged(self) -> tuple[Charge, ...]:
        return _charged(self.entries)

    @cached_property
    def committed(self) -> tuple[Charge, ...]:
        going = {entry.run_id for entry in self.entries if entry.is_open}
        ended = _charged(entry for entry in self.entries if entry.run_id not in going)
        return (*ended, *(entry.committed for entry in self.entries if entry.run_id in going))

    @property
    def has_released(self) -> bool:
        return any(charge.releases for charge in self.charged)

    @property
    def is_closed(self) -> bool:
        """A run that was admitted whole has released something, or still may."""
        return any(e.run_id == self.sole_run_id and e.releases for e in self.committed)

    @cached_property
    def spent(self) -> Spending:
        return self.spending(self.charged)

    @property
    def room(self) -> float | None:
        """Under a budget: the ε of the largest full-batch run that still fits."""
        if self.budget is None:
            return None
        if self.is_closed:
            return 0.0
        if not any(charge.releases for charge in self.committed):
            return self.budget.epsilon
        return int(self.budget.room(self.committed) * 1e4) / 1e4

    def spending(self, charges: Sequence[Charge], delta: float = 1) -> Spending:
        """What `charges` cost. Without a budget: at the smallest δ of a run, or at `delta`."""
        smallest = min(self._smallest_delta, delta)
        return account_total(
            charges,
            delta=_USUAL_DELTA if smallest == 1 else smallest,
            budget=self.budget,
            set_beforehand=self.set_beforehand,
            searches=self.searches,
        )

    @cached_property
    def _smallest_delta(self) -> float:
        return min((entry.plan.delta for entry in self.entries), default=1)


def unit_of(histories: Iterable[History], unit: str, *, new_ids: bool) -> str:
    """`unit` by the name that these accounts know. A renamed id column is no new unit."""
    known = (
        entry.planned.ledger_unit for history in histories for entry in reversed(history.entries)
    )
    is_own = unit == "record" or new_ids
    return unit if is_own else next((name for name in known if name != "record"), unit)


def _charged(entries: Iterable[LedgerEntry]) -> tuple[Charge, ...]:
    """Only a run's costliest part counts, so of its parts that cost the same, one is kept."""
    parts = defaultdict(list)
    for entry in entries:
        parts[entry.run_id, entry.part].append(entry)
    unlike = {tuple(entry.cost_key for entry in part): part for part in parts.values()}
    return tuple(entry.charged for part in unlike.values() for entry in part)
