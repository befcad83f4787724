"""A search file."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedml_ops.schema import Count, Delta, Keyword, Name, OneOrMany, Positive, Schema, TargetEpsilon
from fedml_ops.spelling import suggestion
from fedml_ops.tasks import all_metrics
from fedml_ops.tasks.base import Metric

Measure = str
"""What is known of a trial: one of `COSTS`, or a validation score. Never a test score."""

COSTS = {
    "epsilon": "ε of the model",
    "bytes": "bytes sent and received",
    "train_seconds": "training time (s)",
    "latency_ms": "latency (ms)",
    "memory_mb": "peak memory (MB)",
}
WORST_SITE = Metric("worst_site_accuracy", "accuracy at the worst site")


def score_measures() -> dict[Measure, Metric]:
    """The measures that come from validation records, and so have an interval."""
    metrics = (*all_metrics().values(), WORST_SITE)
    return {metric.name: metric for metric in metrics if not metric.public_only}


def is_maximised(measure: Measure) -> bool:
    return measure not in COSTS and not score_measures()[measure].lower_is_better


def title(measure: Measure) -> str:
    return COSTS.get(measure) or f"validation {score_measures()[measure].title}"


class Bound(Schema):
    """A limit that a trial must meet to be on the front."""

    min: Annotated[float, Field(gt=0, le=1)] | None = None
    """The lowest score to accept."""
    max: Positive | None = None
    """The highest loss or cost to accept."""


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
    objectives: Annotated[tuple[Keyword, ...], OneOrMany, Field(min_length=1)] = (
        "accuracy",
        "epsilon",
    )
    """The first decides which member of the front is recommended."""
    constraints: dict[Keyword, Bound] = Field(default_factory=dict)
    """By measure: `{min: …}` for a score, and `{max: …}` for a loss or a cost."""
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

    @property
    def bounds(self) -> dict[Measure, float]:
        return {name: bound.min or bound.max or 0 for name, bound in self.constraints.items()}

    @field_validator("objectives", "constraints")
    @classmethod
    def _names_measures(cls, given: Any) -> Any:
        known = [*score_measures(), *COSTS]
        for name in given:
            if name not in known:
                choices = suggestion(name, known) or f" Choose from {', '.join(known)}."
                raise ValueError(f"{name!r} is no measure.{choices.removesuffix('.')}")
            key = "min" if is_maximised(name) else "max"
            if isinstance(given, dict) and given[name].model_fields_set != {key}:
                raise ValueError(f"write {name}: {{{key}: …}}")
        return given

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
