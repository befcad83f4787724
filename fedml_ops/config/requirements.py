"""What a user asks of a run, and whether it was so."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fedml_ops.common.schema import Delta, Positive, Probability, Schema, SiteName, TargetEpsilon


class AttackGoals(Schema):
    """Limits on what an attacker can do."""

    max_advantage: Probability | None = None
    """The most by which a membership attack's true-positive rate may exceed its false one."""
    max_tpr: Probability | None = None
    """The largest share of members that an attack may find, at `at_fpr`."""
    at_fpr: Probability = 0.01
    """The share of non-members that this attack accuses."""
    max_reconstruction: Probability | None = None
    """The largest chance of reconstructing a unit, given `prior`."""
    prior: Probability | None = None
    """The chance that the attacker's best blind guess at a unit is right."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.max_tpr and self.max_tpr <= self.at_fpr:
            raise ValueError("max_tpr must be above at_fpr, which guessing at random achieves")
        if (self.max_reconstruction is None) != (self.prior is None):
            raise ValueError("give max_reconstruction and prior together")
        if self.max_reconstruction and self.prior and self.max_reconstruction <= self.prior:
            raise ValueError("max_reconstruction must be above prior, which a blind guess achieves")
        return self

    @property
    def limits_attacks(self) -> bool:
        return any((self.max_advantage, self.max_tpr, self.max_reconstruction))


class Requirements(AttackGoals):
    """Any number of goals. `plan` meets the strictest; `run` logs whether each was met."""

    epsilon: TargetEpsilon | None = None
    """A stated limit on ε."""
    delta: Delta | None = None
    """A stated limit on δ."""
    source: Annotated[str, Field(max_length=200)] | None = None
    """The regulation or policy from which you took `epsilon`. It is quoted, never checked."""
    target_accuracy: Annotated[float, Field(gt=0, le=1)] | None = None
    """On the public test set if there is one, and otherwise on the validation units."""
    memory_mb: Positive | dict[SiteName, Positive] | None = None
    """The memory of every site, or of each by name."""

    def memory_of(self, site: str) -> float | None:
        return self.memory_mb.get(site) if isinstance(self.memory_mb, dict) else self.memory_mb


class RequirementCheck(Schema):
    """One requirement, by its key, beside what was found."""

    requirement: str
    site: str | None = None
    limit: float
    value: Annotated[float, Field(allow_inf_nan=True)] | None
    met: bool | None
    """None if there is no value to judge by."""

    def __str__(self) -> str:
        where = f" at {self.site}" if self.site else ""
        if self.value is None:
            return f"{self.requirement}{where}: not known, against {self.limit:g}"
        outcome = "met" if self.met else "not met"
        return f"{self.requirement}{where}: {outcome}, {self.value:.4g} against {self.limit:g}"
