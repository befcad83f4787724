"""One account's reservations and budgets, and what they have cost."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.totals import account_total
from fedml_ops.protocol.charges import LedgerEntry, Spending
from fedml_ops.protocol.release import Charge

_USUAL_DELTA = 1e-5


@dataclass(frozen=True)
class History:
    """All that one budget scope of one account has reserved and released."""

    account: str
    lines: Sequence[LedgerEntry] = ()
    budget: Budget | None = None
    set_beforehand: bool = False
    sole_run_id: str | None = None
    searches: Mapping[str, Budget] = field(default_factory=dict)
    """In a lifetime's history: the budgets that searches set beforehand, by scope."""
    is_cohort: bool = False

    @cached_property
    def charged(self) -> tuple[Charge, ...]:
        return _charged(self.lines)

    @cached_property
    def committed(self) -> tuple[Charge, ...]:
        going = {line.run_id for line in self.lines if line.is_open}
        ended = _charged(line for line in self.lines if line.run_id not in going)
        return (*ended, *(line.committed for line in self.lines if line.run_id in going))

    @property
    def has_released(self) -> bool:
        return any(entry.releases for entry in self.charged)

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
        if not any(entry.releases for entry in self.committed):
            return self.budget.epsilon
        return int(self.budget.room(self.committed) * 1e4) / 1e4

    def spending(self, entries: Sequence[Charge], delta: float = 1) -> Spending:
        """What `entries` cost. Without a budget: at the smallest δ of a run, or at `delta`."""
        smallest = min(self._smallest_delta, delta)
        return account_total(
            entries,
            delta=_USUAL_DELTA if smallest == 1 else smallest,
            budget=self.budget,
            set_beforehand=self.set_beforehand,
            searches=self.searches,
        )

    @cached_property
    def _smallest_delta(self) -> float:
        return min((line.plan.delta for line in self.lines), default=1)


def unit_of(histories: Iterable[History], unit: str, *, new_ids: bool) -> str:
    """`unit` by the name that these accounts know. A renamed id column is no new unit."""
    known = (line.planned.ledger_unit for history in histories for line in reversed(history.lines))
    is_own = unit == "record" or new_ids
    return unit if is_own else next((name for name in known if name != "record"), unit)


def _charged(lines: Iterable[LedgerEntry]) -> tuple[Charge, ...]:
    """Only a run's costliest part counts, so of its parts that cost the same, one is kept."""
    parts = defaultdict(list)
    for line in lines:
        parts[line.run_id, line.part].append(line)
    unlike = {tuple(line.cost_key for line in part): part for part in parts.values()}
    return tuple(line.charged for part in unlike.values() for line in part)
