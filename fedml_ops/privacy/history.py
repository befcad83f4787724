"""One account's reservations and budgets, and what they have cost."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from fedml_ops.privacy.budget import Budget, Entry
from fedml_ops.privacy.totals import account_total
from fedml_ops.protocol.release import Release, SitePlan, Spending, counted_together

LIFETIME = ""
"""The scope of a budget that covers every run on an account."""


_USUAL_DELTA = 1e-5


@dataclass(frozen=True)
class Line:
    """One site's reservation in one run. See `budget.Entry` for `part`."""

    run_id: str
    part: str
    plan: SitePlan
    unit: str | None
    """The plan's unit, by the name under which the account first knew it. None in format 1."""
    scope: str = LIFETIME
    positions: tuple[int, ...] = ()
    is_open: bool = True
    run_name: str = ""
    created_at: float = 0
    is_restored: bool = False
    """From a report, which does not say by which key the units were split."""
    unit_set: str | None = None
    """Where the site's ledger has the units that took part, if it knows them."""

    @cached_property
    def charged(self) -> Entry:
        return self._entry(self.plan.releases[position] for position in self.positions)

    @cached_property
    def planned(self) -> Entry:
        return self._entry(self.plan.releases)

    @property
    def committed(self) -> Entry:
        """What is charged, and while the run lasts, all that it has reserved."""
        return self.planned if self.is_open else self.charged

    @cached_property
    def cost_key(self) -> str:
        """Equal for lines of one run that were charged the same."""
        return repr(replace(self.charged, part=""))

    def _entry(self, releases: Iterable[Release]) -> Entry:
        plan = self.plan
        return Entry(
            self.run_id,
            self.part,
            f"{self.unit or plan.unit}/{plan.validation_share}",
            counted_together(releases),
            keeps_sides=(self.unit is None or plan.keeps_sides) and not self.is_restored,
            scope=self.scope,
            breaches=plan.breaches,
            leaves_out=plan.leaves_out,
        )


@dataclass(frozen=True)
class History:
    """All that one budget scope of one account has reserved and released."""

    account: str
    lines: Sequence[Line] = ()
    budget: Budget | None = None
    set_beforehand: bool = False
    sole_run_id: str | None = None
    searches: Mapping[str, Budget] = field(default_factory=dict)
    """In a lifetime's history: the budgets that searches set beforehand, by scope."""
    is_cohort: bool = False

    @cached_property
    def charged(self) -> tuple[Entry, ...]:
        return _charged(self.lines)

    @cached_property
    def committed(self) -> tuple[Entry, ...]:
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

    def spending(self, entries: Sequence[Entry], delta: float = 1) -> Spending:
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
    known = (line.planned.unit for history in histories for line in reversed(history.lines))
    is_own = unit == "record" or new_ids
    return unit if is_own else next((name for name in known if name != "record"), unit)


def _charged(lines: Iterable[Line]) -> tuple[Entry, ...]:
    """Only a run's costliest part counts, so of its parts that cost the same, one is kept."""
    parts = defaultdict(list)
    for line in lines:
        parts[line.run_id, line.part].append(line)
    unlike = {tuple(line.cost_key for line in part): part for part in parts.values()}
    return tuple(line.charged for part in unlike.values() for line in part)
