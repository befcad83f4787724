"""What a run yields. All of it is public or was released by a charged mechanism."""

import statistics
from collections.abc import Sequence

from fedml_ops.config.requirements import RequirementCheck
from fedml_ops.coordinator.events import RoundRecord, SiteQuote
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import Spending
from fedml_ops.schema import Epsilon, Schema


class RunPlan(Schema):
    """What a run will do and cost."""

    name: str
    recipe: Recipe
    sites: dict[str, SiteQuote]
    public_data: bool
    trained_parameters: int
    total_parameters: int
    warnings: tuple[str, ...]
    """For the data's owner. They may count private rows, so they are never logged."""
    total: Spending | None = None
    """What all runs on the data will have cost. None in a plan that format 1 stored."""

    @property
    def epsilon(self) -> float:
        return max(site.epsilon for site in self.sites.values())

    @property
    def delta(self) -> float:
        return max(site.plan.delta for site in self.sites.values())


class SiteResult(Schema):
    epsilon: Epsilon
    sigma: float | None
    accuracy: float | None


class RunResult(Schema):
    """A finished run. Accuracy is that of the chosen round; ε covers every round."""

    run_id: str
    epsilon: Epsilon
    delta: float
    total: Spending
    """What all runs so far have cost: see `privacy.totals`."""
    round: int
    """The round whose adapter is the result."""
    accuracy: float | None
    accuracy_noise: float | None
    macro_f1: float | None
    test_accuracy: float | None
    bytes: int
    train_seconds: float
    latency_p50_ms: float
    peak_memory_mb: float
    sites: dict[str, SiteResult]
    requirements: tuple[RequirementCheck, ...] = ()
    unsigned: tuple[str, ...] = ()
    """The sites that were away at the end. The run cannot be registered until it is resumed."""


class RunListener:
    """Override what you need. An exception that a method raises ends the run."""

    def on_plan(self, plan: RunPlan) -> None:
        """The run is checked and priced, and nothing has been spent."""

    def on_start(self, run_id: str) -> None:
        """Every site has reserved its budget."""

    def on_records(self, count: int) -> None:
        """The encoder has read `count` more records. This is private: show it, never log it."""

    def on_round(self, record: RoundRecord) -> None:
        """A round has ended, and is in MLflow."""

    def on_warning(self, warning: str) -> None:
        """A site or the MLflow server is away, or the target accuracy is likely to be missed."""


class Mean(Schema):
    """A mean over repeats, and the half-width of its 95% interval; None for a single value."""

    value: float
    interval: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Mean":
        """By Student's t."""
        if len(values) == 1:
            return cls(value=values[0])
        from scipy.special import stdtrit

        error = statistics.stdev(values) / len(values) ** 0.5
        return cls(value=statistics.mean(values), interval=stdtrit(len(values) - 1, 0.975) * error)

    def minus(self, other: "Mean") -> "Mean":
        """With an interval if both have one. Adding their squares errs on the wide side."""
        if self.interval is None or other.interval is None:
            return Mean(value=self.value - other.value)
        interval = (self.interval**2 + other.interval**2) ** 0.5
        return Mean(value=self.value - other.value, interval=interval)


class RepeatedRuns(Schema):
    """One pipeline, run several times with fresh noise."""

    runs: tuple[RunResult, ...]
    means: dict[str, Mean]
    """By the name of a field of `RunResult`."""
    epsilon: Epsilon
    """Of each run's model."""
    delta: float
    total: Spending
    """What all runs so far have cost the data, every repeat included."""
