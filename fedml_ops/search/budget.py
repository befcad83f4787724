"""A search's budgets, and how much of them the next trial may take.

The ledger's filter is what keeps a search within its budget. Pacing only spreads the budget over
the trials. Its currency is μ² of the full-batch run that takes as much of the filter, since that
adds up over trials, and is the same for budgets that count at different Rényi orders.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedml_ops.common.errors import RefusedError
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.planning.recipes import best_filter
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.losses import gaussian_epsilon, gaussian_mu_squared
from fedml_ops.privacy.totals import History, overall
from fedml_ops.protocol.charges import LIFETIME, Spending
from fedml_ops.runs.preparation import PreparedRun
from fedml_ops.runs.sites import Sites
from fedml_ops.search.config import Choices, Dimension, SearchConfig

_SAMPLING_KEYS = {"model.rank", "model.head", "training.batch_size"}
"""With one of these in its space, a search may have trials that sample their batches."""
BURST = 3.0
"""A trial may take this many times an even share of what is left."""
_HEADROOM = 1.25
"""Sampled batches may cost the filter this much more than full ones with the same ε."""


@dataclass(frozen=True)
class _Limit:
    payer: str
    budget: Budget
    left: float
    """Of the budget's capacity."""
    markup: float
    """How many times its μ² a run costs this budget: see `markup`."""

    def as_asked(self, amount: float) -> float:
        """μ² of the full-batch run that takes this much of the capacity."""
        return self.budget.as_mu_squared(amount) / self.markup


def markup(planned: int, accepted: int) -> float:
    """For a run with shared noise, whose number of honest sites may not be accepted."""
    return planned / min(planned, accepted)


class SearchAccounts:
    """The study's own budget and the data's lifetime budgets. Amounts are μ²; see `pacing`.

    The scope is named after the study alone, so deleting a study does not renew its budget.
    """

    def __init__(self, config: SearchConfig, pipeline: Pipeline, sites: Sites) -> None:
        self.scope = f"the search {config.name}"
        self._config, self._data, self._sites = config, pipeline.data, sites
        self._honest_sites = pipeline.honest_sites
        self._payers = [] if pipeline.data.public else sites.payers
        self.budget = None
        if config.budget.scope == "total" and not pipeline.data.public:
            limit, may_sample = config.budget, config.space.keys() & _SAMPLING_KEYS
            filter = "renyi" if may_sample else best_filter(pipeline)
            new = Budget.of(limit.epsilon, limit.delta, limit.honest_sites, filter)
            begun = (h.budget for h in self._histories(self.scope) if h.has_released)
            self.budget = next((old for old in begun if old and old.terms == new.terms), new)

    @property
    def ledger_id(self) -> str | None:
        """Tells ledgers apart, and says nothing of their key. Public data needs no ledger."""
        return None if self._data.public else self._sites.ledger_id

    def open(self) -> None:
        """Sets the study's budget, which must come before its first release.

        Raises:
            RefusedError: A search of this name has drawn on another budget.
        """
        histories = self._histories(self.scope)
        for history in histories:
            if history.has_released and history.budget != self.budget:
                had = history.budget
                terms = (
                    f"a total of ε = {had.epsilon:g} at δ = {had.delta:g}" if had else "no total"
                )
                raise RefusedError(
                    f"The ledger knows a search {self._config.name!r} on this data, with {terms}. "
                    "Restore its budget, or give this search a new `name`."
                )
        if self.budget is None:
            return
        # A cohort's account lasts as long as the study, so this is its lifetime budget too.
        for scope in (self.scope, LIFETIME) if self._data.synthetic else (self.scope,):
            for payer in self._payers:
                self._sites.set_budget(payer, self.budget, scope)

    def left(self, *, keep: float = 0) -> float:
        """What the tightest budget has left, less the share `keep` of the study's own."""
        left = min((limit.as_asked(limit.left) for limit in self._limits()), default=math.inf)
        own = self.budget and self._limit("", self.budget, keep * self.budget.capacity)
        kept = own.as_asked(own.left) if own else 0
        return max(0.0, left - kept)

    def price(self, prepared: PreparedRun) -> float:
        """The most that a run takes from any budget. At most `left`, it passes every filter."""

        def of(limit: _Limit) -> float:
            charges = [entry.planned for entry in prepared.planned_entries(limit.payer)]
            return limit.as_asked(limit.budget.used(charges))

        return max(map(of, self._limits()), default=0.0)

    def spending(self, scope: str | None = None) -> Spending:
        """What the search, or with `LIFETIME` all runs, have cost."""
        histories = self._histories(self.scope if scope is None else scope)
        if not histories:
            return Spending(epsilon=0, delta=self._config.budget.delta)
        return overall({history.account: history.spent for history in histories}, "account")

    def run_ids(self) -> set[str]:
        return {
            entry.run_id for history in self._histories(self.scope) for entry in history.entries
        }

    def _histories(self, scope: str) -> list[History]:
        return [
            history for payer in self._payers for history in self._sites.histories(payer, scope)
        ]

    def _binding(self, lifetime: History) -> History:
        """Where spent units are left out, the search need only fit a unit that is new to it."""
        is_per_unit = self._data.spent_units == "leave_out"
        if not (is_per_unit or any(entry.plan.leaves_out for entry in lifetime.entries[-1:])):
            return lifetime
        return replace(lifetime, entries=[x for x in lifetime.entries if x.scope == self.scope])

    def _limit(self, payer: str, budget: Budget, left: float) -> _Limit:
        return _Limit(payer, budget, left, markup(self._honest_sites, budget.honest_sites))

    def _limits(self) -> list[_Limit]:
        limits = []
        for payer in self._payers:
            own = self._sites.histories(payer, self.scope)
            if self.budget and not any(history.budget for history in own):
                limits.append(
                    self._limit(payer, self.budget, self.budget.capacity)
                )  # Before `open`.
            for history in (*own, *map(self._binding, self._sites.histories(payer))):
                if budget := history.budget:
                    left = budget.capacity - budget.used(history.committed)
                    limits.append(self._limit(payer, budget, 0 if history.is_closed else left))
        return limits


def epsilon_within(mu_squared: float, delta: float) -> float:
    """An ε whose full-batch run costs under `mu_squared`, even when rounded to four digits."""
    return 0.999 * gaussian_epsilon(mu_squared, delta)


@dataclass(frozen=True)
class Pace:
    left: float
    """For all trials to come; infinite if no budget binds them together."""
    trials: int
    """How many are still to start."""
    epsilons: Dimension
    delta: float
    most_epsilon: float
    """What the file allows any one trial."""

    @property
    def least(self) -> float:
        """The price of a full-batch trial with the space's lowest ε."""
        return gaussian_mu_squared(self.epsilons.low, self.delta)

    @property
    def fits(self) -> bool:
        return self.least <= self.left and self.epsilons.low <= self.most_epsilon

    @property
    def allowance(self) -> float:
        """The next trial's budget: at most three even shares, less the later trials' minimum."""
        trials, cheapest = max(1, self.trials), _HEADROOM * self.least
        paced = min(BURST * self.left / trials, self.left - (trials - 1) * cheapest)
        return min(self.left, max(paced, cheapest))

    @property
    def largest_epsilon(self) -> float:
        if math.isinf(self.left):
            return self.most_epsilon
        return min(self.most_epsilon, epsilon_within(self.allowance, self.delta))

    @property
    def usual_epsilon(self) -> float:
        """The middle of what a trial may take, or less if that would outrun an even share."""
        middle = float(np.median(_spread(self.epsilons.up_to(self.largest_epsilon))))
        if math.isinf(self.left) or not self.fits:
            return middle
        even = epsilon_within(self.left / max(1, self.trials), self.delta)
        return max(self.epsilons.low, min(middle, even))

    @property
    def trials_that_fit(self) -> int:
        """Were each to cost the mean of what it is allowed."""
        pace, count = self, 0
        while pace.trials > 0 and pace.fits:
            epsilons = _spread(self.epsilons.up_to(pace.largest_epsilon))
            price = np.mean([gaussian_mu_squared(value, self.delta) for value in epsilons])
            # Long searches are forecast a tenth at a time.
            step = max(1, int(min(pace.trials, pace.left / price) / 10))
            pace = replace(pace, left=pace.left - step * float(price), trials=pace.trials - step)
            count += step
        return count


def _spread(dimension: Dimension) -> Sequence[float]:
    if isinstance(dimension, Choices):
        return dimension.values
    grid = np.geomspace if dimension.log else np.linspace
    return grid(dimension.low, dimension.high, 11)[1::2].tolist()
