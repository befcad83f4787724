"""The total ε of all runs on some data, and whether a budget guarantees it.

The plan, the summary, MLflow, `budget` and the gate all show what these two functions return.
"""

from collections.abc import Mapping, Sequence

from fedml_ops.privacy.budget import Budget, total_epsilon
from fedml_ops.protocol.charges import NO_BUDGET, Spending, weakest
from fedml_ops.protocol.release import BREACHES, Breach, Charge

UNPRICED: tuple[Breach, ...] = ("sizes_depend_on_labels", "repeatable_noise")
"""What these release is in no total. The ledger does add the costs of sites that share records."""


def account_total(
    entries: Sequence[Charge],
    *,
    delta: float,
    budget: Budget | None,
    set_beforehand: bool,
    searches: Mapping[str, Budget],
) -> Spending:
    """What one account's `entries` cost: at its budget's δ, or without one at `delta`.

    `searches` has the budgets that searches set beforehand, by scope. Such a budget stands in for
    a lifetime one while its search has made every release.
    """
    search = None
    if not (budget and set_beforehand) and (scope := sole_scope(entries)) in searches:
        search, budget, set_beforehand = scope, searches[str(scope)], True
    delta = budget.delta if budget else delta
    reason, per_unit = uncovered(entries), False
    if reason is None and budget is None:
        reason = NO_BUDGET
    elif reason is None and not set_beforehand:
        reason = "releases were made before the budget applied to them"
    elif reason is None and budget and budget.admission(entries) == "refused":
        per_unit = search is None and budget.fits_each_unit(entries)
        reason = None if per_unit else "the releases do not fit the budget"
    order, honest_sites = (budget.order, budget.honest_sites) if budget else (None, 1)
    epsilon = total_epsilon(entries, delta, order, honest_sites)
    return Spending(
        # The most that a unit has really paid would tell who came back, so it is not used.
        epsilon=min(epsilon, budget.epsilon) if budget and per_unit else epsilon,
        honest_sites=honest_sites,
        epsilon_alone=total_epsilon(entries, delta, order) if honest_sites > 1 else None,
        per_unit=per_unit,
        delta=delta,
        limit=budget and budget.epsilon,
        certified=reason is None,
        reason=reason,
        search=search,
        is_void=is_void(entries),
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
            more = f" and {len(names) - 3} more" * (len(names) > 3)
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


def is_void(entries: Sequence[Charge]) -> bool:
    return any(b in UNPRICED for entry in entries if entry.releases for b in entry.breaches)


def uncovered(entries: Sequence[Charge]) -> str | None:
    """Why no ε holds for all of `entries` together, whatever the budget."""
    entries = [entry for entry in entries if entry.releases]
    for entry in entries:
        if breach := next((b for b in entry.breaches if b in UNPRICED), None):
            return f"a run on the data has no guarantee, since {BREACHES[breach]}"
    if len(units := sorted({entry.ledger_unit for entry in entries})) > 1:
        return f"runs on the data protect different units ({', '.join(units)})"
    return None


def sole_scope(entries: Sequence[Charge]) -> str | None:
    scopes = {entry.scope for entry in entries if entry.releases}
    return scopes.pop() if len(scopes) == 1 else None
