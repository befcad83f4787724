"""What runs have cost: charges, ledger entries and the guarantees that follow from them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pydantic import model_validator

from fedml_ops.common.schema import Epsilon, Probability, Schema
from fedml_ops.protocol.release import Charge, Release, SitePlan, counted_together
from fedml_ops.reporting import figures

LIFETIME = ""
"""The scope of a budget that covers every run on an account."""


_FORMAT_3_VOID = ("published sizes depend on private labels", "repeatable from a logged seed")
"""Reports up to format 3 show a void total only by these words in its reason."""


NO_BUDGET = "no budget was set beforehand"


class Guarantee(Schema):
    """(ε, δ)-differential privacy. Every result that states an ε is one of these."""

    epsilon: Epsilon
    delta: float
    honest_sites: int = 1
    """How many sites `epsilon` assumes to have added their share of the noise."""
    epsilon_alone: Epsilon | None = None
    """ε if all other sites collude. It may be None without shared noise."""

    @property
    def guarantee(self) -> "Guarantee":
        """These four fields alone."""
        return Guarantee(**{name: getattr(self, name) for name in Guarantee.model_fields})

    @property
    def shared_epsilon_alone(self) -> float | None:
        """`epsilon_alone` with shared noise, and None without."""
        return self.epsilon_alone if self.honest_sites > 1 else None

    def accepting(self, honest_sites: int) -> float:
        """An ε that holds with that many honest sites."""
        is_accepted = self.honest_sites <= honest_sites
        return self.epsilon if is_accepted or self.epsilon_alone is None else self.epsilon_alone

    def in_words(self) -> str:
        text = f"ε = {figures.epsilon(self.epsilon)} at δ = {self.delta:g}"
        if self.honest_sites == 1:
            return text
        alone = figures.epsilon(self.accepting(1))
        return f"{text} if {self.honest_sites} sites are honest ({alone} alone)"


def weakest(guarantees: Collection[Guarantee]) -> Guarantee:
    """The guarantee that holds for all of these sites or runs."""
    return Guarantee(
        epsilon=max(one.epsilon for one in guarantees),
        delta=max(one.delta for one in guarantees),
        honest_sites=max(one.honest_sites for one in guarantees),
        epsilon_alone=max(one.accepting(1) for one in guarantees),
    )


class Spending(Guarantee):
    """What all releases from one data set have cost together, for adding or removing a unit."""

    limit: float | None = None
    """The ε of the budget that applies, if there is one."""

    delta: Probability

    certified: bool = False
    """A budget set before the first release guarantees `limit`. If not, this is an estimate."""
    reason: str | None = None
    """Why it is only an estimate, as a clause."""
    search: str | None = None
    """Set if `limit` is the budget of this search, which made every release but binds no other."""
    per_unit: bool = False
    """The runs would not all fit one unit, and the site kept each unit within `limit`."""
    is_void: bool = False
    """A run on the data broke an assumption, so that no ε holds."""

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, stored: Any) -> Any:
        if isinstance(stored, dict) and "is_void" not in stored:
            reason = str(stored.get("reason"))
            return stored | {"is_void": any(words in reason for words in _FORMAT_3_VOID)}
        return stored

    @property
    def doubt(self) -> str:
        """`reason`, which format 1 lacks."""
        return self.reason or NO_BUDGET

    def __str__(self) -> str:
        cost = self.in_words()
        if self.limit is not None:
            cost += f", of a budget of {self.limit:g}"
            if self.search:
                cost += f" for {self.search}"
            if self.per_unit:
                cost += " for each unit"
        return f"{cost} (guaranteed)" if self.certified else f"{cost} (an estimate: {self.doubt})"


@dataclass(frozen=True)
class LedgerEntry:
    """One site's reservation in one run. See `Charge` for `part`."""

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
    def charged(self) -> Charge:
        releases, made = self.plan.releases, {*self.positions}
        unmade = counted_together(r for at, r in enumerate(releases) if at not in made)
        return replace(self._charge(releases[at] for at in self.positions), unmade=unmade)

    @cached_property
    def planned(self) -> Charge:
        return self._charge(self.plan.releases)

    @property
    def committed(self) -> Charge:
        """What is charged, and while the run lasts, all that it has reserved."""
        return self.planned if self.is_open else self.charged

    def summary(self) -> "LedgerEntry":
        """For a coordinator: the same cost in fewer releases, without the run's name or units."""
        releases = self.charged.releases + self.charged.unmade
        return replace(
            self,
            plan=self.plan.model_copy(update={"releases": releases}),
            positions=tuple(range(len(self.charged.releases))),
            run_name="",
            created_at=0,
            unit_set=None,
        )

    @cached_property
    def cost_key(self) -> str:
        """Equal for entries of one run that were charged the same."""
        return repr(replace(self.charged, part=""))

    def _charge(self, releases: Iterable[Release]) -> Charge:
        plan = self.plan
        return Charge(
            self.run_id,
            self.part,
            f"{self.unit or plan.unit}/{plan.validation_share}",
            counted_together(releases),
            keeps_sides=(self.unit is None or plan.keeps_sides) and not self.is_restored,
            scope=self.scope,
            breaches=plan.breaches,
            leaves_out=plan.leaves_out,
            unit=plan.unit,
        )
