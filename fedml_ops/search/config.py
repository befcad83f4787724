"""A search file."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedml_ops.protocol.scores import METRIC_TITLES
from fedml_ops.schema import Count, Delta, Name, OneOrMany, Positive, Schema, TargetEpsilon

Measure = Literal[
    "accuracy",
    "macro_f1",
    "micro_f1",
    "worst_recall",
    "worst_site_accuracy",
    "loss",
    "epsilon",
    "bytes",
    "train_seconds",
    "latency_ms",
    "memory_mb",
]
"""What is known of a trial. The scores are validation scores: the test set is never one of them."""

SCORES: tuple[Measure, ...] = (*METRIC_TITLES, "worst_site_accuracy")
"""The measures of which more is better. The others are costs."""
ESTIMATED: tuple[Measure, ...] = (*SCORES, "loss")
"""Those that come from validation records, with an interval."""


class AtLeast(Schema):
    min: Annotated[float, Field(gt=0, le=1)]
    """The lowest score to accept."""


class AtMost(Schema):
    max: Positive
    """The highest cost to accept."""


class Constraints(Schema):
    """Bounds that a trial must meet to be on the front."""

    accuracy: AtLeast | None = None
    macro_f1: AtLeast | None = None
    micro_f1: AtLeast | None = None
    worst_recall: AtLeast | None = None
    worst_site_accuracy: AtLeast | None = None
    loss: AtMost | None = None
    epsilon: AtMost | None = None
    bytes: AtMost | None = None
    train_seconds: AtMost | None = None
    latency_ms: AtMost | None = None
    memory_mb: AtMost | None = None

    def bounds(self) -> dict[Any, float]:
        """By measure: the least for a score, and the most for a cost."""
        return {name: b.min if isinstance(b, AtLeast) else b.max for name, b in self if b}


class SearchBudget(Schema):
    """What the search may cost the data."""

    epsilon: TargetEpsilon
    """For any one unit."""
    delta: Delta = 1e-5
    """At which `epsilon` holds."""
    scope: Literal["total", "per_trial"] = "total"
    """Whether all trials together stay within the budget, or each one does."""
    final_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of a total budget that is kept for one more run of the recommended settings."""
    honest_sites: Count = 1
    """How many sites are trusted to add their share of noise. With 1, a trial's ε alone counts."""


class Range(Schema):
    """Numbers from `low` to `high`, both included; whole numbers if the key takes no others."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high; for one value, write it alone")
        if self.log and self.low <= 0:
            raise ValueError("a log range needs low above 0")
        return self


class SearchConfig(Schema):
    """A study of one pipeline."""

    name: Name = "search"
    """The study, and its MLflow experiment. Default: the file's name."""
    pipeline: Any
    """A pipeline file, or its keys."""
    trials: Annotated[int, Field(ge=1, le=10_000)] = 20
    """How many trials to train, if the budget lasts. Raise it to continue a study."""
    budget: SearchBudget
    objectives: Annotated[tuple[Measure, ...], OneOrMany, Field(min_length=1)] = (
        "accuracy",
        "epsilon",
    )
    """The first decides which member of the front is recommended."""
    constraints: Constraints = Constraints()
    space: Annotated[dict[str, Any], Field(min_length=1)]
    """By the pipeline's dotted key: `{low: …, high: …, log: …}`, or a list of choices."""
    stand_in: dict[str, Any] | None = None
    """A `data` section of public records for the trials. One run on the pipeline's own follows."""
    sampler: Literal["gp", "tpe", "nsga2", "random"] = "gp"
    """How trials are chosen: by a Gaussian process, by Optuna's TPE or NSGA-II, or at random."""
    stop_early: bool = True
    """Stop a trial that can no longer reach the front."""
    seed: Annotated[int, Field(ge=0)] = 0
    """For the sampler. Never noise."""

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if len(set(self.objectives)) < len(self.objectives):
            raise ValueError("an objective appears twice; keep one")
        if self.budget.final_share and (self.budget.scope != "total" or self.stand_in):
            raise ValueError(
                "budget.final_share needs scope: total and no stand_in, since only then do the "
                "trials share a budget with the final run; remove it"
            )
        return self
