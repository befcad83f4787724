"""A search's side of the ledger: what its budgets have left, and what a run would take."""

import math
from dataclasses import dataclass, replace

from fedml_ops.config.pipeline import Pipeline
from fedml_ops.errors import RefusedError
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.history import History
from fedml_ops.privacy.totals import overall
from fedml_ops.protocol.charges import LIFETIME, Spending
from fedml_ops.runs.preparation import PreparedRun
from fedml_ops.runs.sites import Sites
from fedml_ops.search.config import SearchConfig


@dataclass(frozen=True)
class _Limit:
    payer: str
    budget: Budget
    left: float
    """Of the budget's capacity."""
    markup: float
    """How many times its μ² a run costs this budget: see `markup`."""

    def as_asked(self, divergence: float) -> float:
        """μ² of the full-batch run that takes this much of the capacity."""
        return 2 * divergence / self.budget.order / self.markup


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
            self.budget = Budget.of(
                config.budget.epsilon, config.budget.delta, config.budget.honest_sites
            )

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
            entries = [line.planned for line in prepared.planned_lines(limit.payer)]
            return limit.as_asked(limit.budget.used(entries))

        return max(map(of, self._limits()), default=0.0)

    def spending(self, scope: str | None = None) -> Spending:
        """What the search, or with `LIFETIME` all runs, have cost."""
        histories = self._histories(self.scope if scope is None else scope)
        if not histories:
            return Spending(epsilon=0, delta=self._config.budget.delta)
        return overall({history.account: history.spent for history in histories}, "account")

    def run_ids(self) -> set[str]:
        return {line.run_id for history in self._histories(self.scope) for line in history.lines}

    def _histories(self, scope: str) -> list[History]:
        return [
            history for payer in self._payers for history in self._sites.histories(payer, scope)
        ]

    def _binding(self, lifetime: History) -> History:
        """Where spent units are left out, the search need only fit a unit that is new to it."""
        is_per_unit = self._data.spent_units == "leave_out"
        if not (is_per_unit or any(line.plan.leaves_out for line in lifetime.lines[-1:])):
            return lifetime
        return replace(lifetime, lines=[x for x in lifetime.lines if x.scope == self.scope])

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
