"""How runs on one data set add up, and the filter that keeps them within a budget.

Later runs are chosen from earlier results, and adding up privacy loss distributions is not valid
then. A Rényi filter is (Feldman and Zrnic 2021): fix an order beforehand, and admit plans while
their divergences at that order fit. A budget is for adding or removing a unit. A run that is priced
for replacing one is charged that higher price, so runs of both kinds may share it.

The same paper's individual filter keeps that sum for each unit: see `site.ledger.units`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedml_ops.common.errors import InputError
from fedml_ops.common.schema import LEAST_DELTA, LEAST_EPSILON
from fedml_ops.privacy import accounting, renyi
from fedml_ops.protocol.release import SIDES, Charge, Release, assuming

_FILTER_ORDERS = (*(tenths / 10 for tenths in range(11, 1000)), *range(100, 4097, 4))


@dataclass(frozen=True)
class Budget:
    """A limit of (ε, δ), with the Rényi order at which spending is counted."""

    epsilon: float
    delta: float
    order: float
    honest_sites: int = 1
    """How many sites of a run it trusts to add their share of the noise, its own included."""

    @classmethod
    def of(cls, epsilon: float, delta: float, honest_sites: int = 1) -> "Budget":
        """The budget whose order admits the most full-batch steps."""
        if not (LEAST_EPSILON <= epsilon < math.inf and LEAST_DELTA <= delta < 1):
            raise InputError(
                f"A budget needs ε ≥ {LEAST_EPSILON:g} and {LEAST_DELTA:g} ≤ δ < 1, not "
                f"ε = {epsilon:g} and δ = {delta:g}."
            )
        if honest_sites < 1:
            raise InputError(f"--honest-sites must be 1 or more, not {honest_sites}.")
        room = epsilon - renyi.conversion_cost(delta, _FILTER_ORDERS)
        return cls(
            epsilon, delta, _FILTER_ORDERS[int(np.argmax(room / _FILTER_ORDERS))], honest_sites
        )

    @property
    def capacity(self) -> float:
        """The divergence at `order` that may be spent in all."""
        return self.epsilon - float(renyi.conversion_cost(self.delta, (self.order,))[0])

    def used(self, charges: Sequence[Charge]) -> float:
        """The divergence at `order` that `charges` take from `capacity`."""
        return float(_compose(charges, lambda releases: np.array([self.price(releases)]))[0])

    def price(self, releases: Sequence[Release]) -> float:
        """The same, for a unit that takes part in all of `releases`."""
        return float(renyi.divergence(assuming(self.honest_sites, releases), (self.order,))[0])

    def epsilon_at(self, delta: float) -> float:
        """What the filter guarantees at another δ. A run that was admitted whole has no such ε."""
        if delta >= self.delta:
            return self.epsilon
        cost = float(renyi.conversion_cost(delta, (self.order,))[0])
        return accounting.round_up(self.capacity + cost)

    def fits_each_unit(self, charges: Sequence[Charge]) -> bool:
        """Whether the runs that took every unit fit together, and each of the others fits alone.

        A site admits a unit to one of those others only if its own past leaves room for it.
        """
        groups: dict[str | None, list[Charge]] = defaultdict(list)
        for charge in charges:
            groups[charge.run_id if charge.leaves_out else None].append(charge)
        return all(self.admission(group) != "refused" for group in groups.values())

    def room(self, charges: Sequence[Charge]) -> float:
        """The ε of the largest full-batch run that the filter still admits after `charges`."""
        left = max(0.0, self.capacity - self.used(charges))
        return accounting.gaussian_epsilon(2 * left / self.order, self.delta)

    def admission(self, charges: Sequence[Charge]) -> Literal["filter", "whole", "refused"]:
        """Whether `charges` fit together, and by which rule.

        `whole` is a single run that fits only by its privacy loss distribution. That is valid
        for a first plan, which depends on no release, provided that nothing else follows it.
        """
        if self.used(charges) <= self.capacity:
            return "filter"
        if _is_one_run(charges) and (
            total_epsilon(charges, self.delta, None, self.honest_sites) <= self.epsilon
        ):
            return "whole"
        return "refused"


def total_epsilon(
    charges: Sequence[Charge], delta: float, order: float | None = None, honest_sites: int = 1
) -> float:
    """What `charges` cost together had they been planned in advance, rounded up.

    For several runs this is an estimate: only a budget's own ε is guaranteed. Pass that budget's
    `order`, so that the estimate never lies above it.
    """
    charges = [
        replace(e, releases=assuming(honest_sites, e.releases)) for e in charges if e.releases
    ]
    if not charges:
        return 0.0
    if _is_one_run(charges):
        parts = _by_run_and_part(charges)[charges[0].run_id].values()
        value = max(accounting.site_epsilon(releases, delta, "pld") for releases in parts)
    elif all(release.sampler == "full" for charge in charges for release in charge.releases):
        mu_squared = _compose(charges, lambda rs: np.array([accounting.mu_squared(rs)]))[0]
        value = accounting.gaussian_epsilon(float(mu_squared), delta)
    else:
        orders = (*renyi.ORDERS, order) if order else renyi.ORDERS
        rho = _compose(charges, lambda rs: renyi.divergence(rs, orders))
        value = renyi.to_epsilon(rho, delta, orders)
    return accounting.round_up(value)


def _is_one_run(charges: Sequence[Charge]) -> bool:
    return len({(charge.run_id, charge.split) for charge in charges if charge.releases}) <= 1


def _by_run_and_part(charges: Sequence[Charge]) -> dict[str, dict[str, list[Release]]]:
    runs: dict[str, dict[str, list[Release]]] = defaultdict(lambda: defaultdict(list))
    for charge in charges:
        runs[charge.run_id][charge.part] += charge.releases
    return runs


def _compose(
    charges: Sequence[Charge], price: Callable[[Sequence[Release]], NDArray[np.float64]]
) -> NDArray[np.float64]:
    """The most that any one unit pays, for a `price` that adds up over releases.

    While no unit changes side, it pays one side of all runs. Otherwise it pays the dearer side of
    each run; and if the unit itself changes, both.
    """
    charges = [charge for charge in charges if charge.releases]
    units_differ = len({charge.ledger_unit for charge in charges}) > 1
    keep_sides = len({e.split for e in charges}) <= 1 and all(e.keeps_sides for e in charges)
    payers = [SIDES] if units_differ else [(side,) for side in SIDES]
    totals = np.zeros((len(payers), len(price([]))))
    for parts in _by_run_and_part(charges).values():
        costs = [
            [price([r for r in part if r.side in sides]) for sides in payers]
            for part in parts.values()
        ]
        totals += np.max(costs, axis=0 if keep_sides else (0, 1))
    worst: NDArray[np.float64] = totals.max(axis=0)
    return worst
