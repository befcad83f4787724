"""How runs on one data set add up, and the filter that keeps them within a budget.

Later runs are chosen from earlier results, and adding up privacy loss distributions is not valid
then. Two filters are. A budget has one of them from the start:

- Gaussian (Smith and Thakurta 2022): admit plans while their μ² fit. It is exact for full batches.
- Rényi (Feldman and Zrnic 2021): admit plans while their divergences at one order fit. It loses
  a little on full batches, and less than the other on sampled ones.

A budget is for adding or removing a unit. A run that is priced for replacing one is charged that
higher price, so runs of both kinds may share it.

Each also holds with a sum for each unit (Koskela et al. 2023): see `site.ledger.units`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedml_ops.common.errors import InputError
from fedml_ops.common.schema import LEAST_DELTA, LEAST_EPSILON
from fedml_ops.privacy import accounting, renyi
from fedml_ops.protocol.release import SIDES, Charge, Filter, Release, assuming, counted_together

_FILTER_ORDERS = (*(tenths / 10 for tenths in range(11, 1000)), *range(100, 4097, 4))
GAUSSIAN = 0.0
"""In place of a Rényi order."""
_MOST_SAMPLED, SLACK_SHARE = 100, 0.01
"""A sampled run is within a Gaussian bound but for a little δ. The Gaussian filter sets this share
of its δ aside for so many of them, and so each costs at least that part of its capacity."""


@dataclass(frozen=True)
class Budget:
    """A limit of (ε, δ), with the Rényi order at which spending is counted, or `GAUSSIAN`."""

    epsilon: float
    delta: float
    order: float
    honest_sites: int = 1
    """How many sites of a run it trusts to add their share of the noise, its own included."""

    @classmethod
    def of(
        cls, epsilon: float, delta: float, honest_sites: int = 1, filter: Filter = "renyi"
    ) -> "Budget":
        """A Rényi filter gets the order that admits the most full-batch steps."""
        if not (LEAST_EPSILON <= epsilon < math.inf and LEAST_DELTA <= delta < 1):
            raise InputError(
                f"A budget needs ε ≥ {LEAST_EPSILON:g} and {LEAST_DELTA:g} ≤ δ < 1, not "
                f"ε = {epsilon:g} and δ = {delta:g}."
            )
        if honest_sites < 1:
            raise InputError(f"--honest-sites must be 1 or more, not {honest_sites}.")
        if filter == "gaussian":
            return cls(epsilon, delta, GAUSSIAN, honest_sites)
        room = epsilon - renyi.conversion_cost(delta, _FILTER_ORDERS)
        return cls(
            epsilon, delta, _FILTER_ORDERS[int(np.argmax(room / _FILTER_ORDERS))], honest_sites
        )

    @property
    def terms(self) -> tuple[float, float, int]:
        """What it guarantees, by whichever filter."""
        return self.epsilon, self.delta, self.honest_sites

    @property
    def filter(self) -> Filter:
        return "gaussian" if self.is_gaussian else "renyi"

    @property
    def is_gaussian(self) -> bool:
        return self.order == GAUSSIAN

    @cached_property
    def capacity(self) -> float:
        """The μ², or the divergence at `order`, that may be spent in all."""
        if self.is_gaussian:
            return accounting.gaussian_mu_squared(self.epsilon, self.delta - self.slack)
        return self.epsilon - float(renyi.conversion_cost(self.delta, (self.order,))[0])

    @property
    def slack(self) -> float:
        """The δ by which all that a Gaussian filter admits may pass its Gaussian bound."""
        return SLACK_SHARE * self.delta

    def as_mu_squared(self, amount: float) -> float:
        """That of the full-batch run which takes this much of the capacity."""
        return amount if self.is_gaussian else 2 * amount / self.order

    def used(self, charges: Sequence[Charge]) -> float:
        """What `charges` take from `capacity`."""
        counted = [*map(self.counted, charges)]
        return float(_compose(counted, lambda releases: np.array([self.price(releases)]))[0])

    def counted(self, charge: Charge) -> Charge:
        """A Gaussian bound is for all of a plan's sampled steps, so a stop frees none of them."""
        return _whole_if_sampled(charge) if self.is_gaussian else charge

    def price(self, releases: Sequence[Release]) -> float:
        """What a unit pays that takes part in all of `releases`, which are of one run."""
        seen = assuming(self.honest_sites, releases)
        if not self.is_gaussian:
            return float(renyi.divergence(seen, (self.order,))[0])
        if not _is_sampled(seen):
            return accounting.mu_squared(seen)
        # Giving the unit away with a chance s adds s·(1 − δ) to each δ of a Gaussian mechanism.
        for least_added in (1e-1, 1e-3, 1e-5):
            price = max(
                self.capacity / _MOST_SAMPLED,
                _mu_squared(seen, least_added * self.slack / _MOST_SAMPLED),
            )
            if math.erfc(math.sqrt(price / 8)) >= least_added:  # That is 1 − δ at ε = 0.
                return price
        return math.inf

    def epsilon_at(self, delta: float) -> float:
        """What the filter guarantees at another δ. A run that was admitted whole has no such ε."""
        if delta >= self.delta:
            return self.epsilon
        if not self.is_gaussian:
            cost = float(renyi.conversion_cost(delta, (self.order,))[0])
            return accounting.round_up(self.capacity + cost)
        if delta <= self.slack:
            return math.inf
        return accounting.round_up(accounting.gaussian_epsilon(self.capacity, delta - self.slack))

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
        return accounting.gaussian_epsilon(self.as_mu_squared(left), self.delta)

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
    if not (charges := _seen(charges, honest_sites)):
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
        if order == GAUSSIAN:
            slack = SLACK_SHARE * delta
            bound = total_mu_squared([*map(_whole_if_sampled, charges)], slack)
            value = min(value, accounting.gaussian_epsilon(bound, delta - slack))
    return accounting.round_up(value)


def total_mu_squared(charges: Sequence[Charge], slack: float, honest_sites: int = 1) -> float:
    """Of a Gaussian mechanism that bounds `charges` together, but for `slack` in δ."""
    charges = _seen(charges, honest_sites)
    sampled = {charge.run_id for charge in charges if _is_sampled(charge.releases)}
    each = slack / max(1, len(sampled))
    return float(_compose(charges, lambda releases: np.array([_mu_squared(releases, each)]))[0])


def _seen(charges: Sequence[Charge], honest_sites: int) -> list[Charge]:
    def seen(charge: Charge) -> Charge:
        made, rest = (assuming(honest_sites, rs) for rs in (charge.releases, charge.unmade))
        return replace(charge, releases=made, unmade=rest)

    return [seen(charge) for charge in charges if charge.releases]


def _is_sampled(releases: Iterable[Release]) -> bool:
    return any(release.sampler != "full" for release in releases)


def _whole_if_sampled(charge: Charge) -> Charge:
    if not (charge.unmade and _is_sampled(charge.releases)):
        return charge
    rest = (release for release in charge.unmade if release.sampler != "full")
    return replace(charge, releases=counted_together((*charge.releases, *rest)), unmade=())


def _mu_squared(releases: Sequence[Release], slack: float) -> float:
    sampled = tuple(r for r in releases if r.sampler != "full" and r.sigma)
    exact = accounting.mu_squared([r for r in releases if r.sampler == "full" or not r.sigma])
    return exact + (accounting.gaussian_bound(sampled, slack) if sampled else 0)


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
