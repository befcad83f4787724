"""What `compare` returns."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fedml_ops.runs.results import Mean
from fedml_ops.schema import Epsilon, Schema

Weight = Annotated[float, Field(ge=0)]


class ScoreWeights(Schema):
    """The weight of each part of the composite score. Only their proportions matter."""

    utility: Weight = 0.30
    privacy: Weight = 0.20
    parameters: Weight = 0.15
    communication: Weight = 0.15
    latency: Weight = 0.10
    memory: Weight = 0.10

    @model_validator(mode="after")
    def _weighs_something(self) -> Self:
        if not any(weight for _, weight in self):
            raise ValueError("give at least one part a weight above 0")
        return self


class ComparedRuns(Schema):
    """One row of a comparison: a run, or all the runs that have the same settings."""

    name: str
    run_ids: tuple[str, ...]
    settings: dict[str, str | None]
    """Those that differ within the comparison."""
    epsilon: Epsilon
    """The largest of its models' own."""
    total_epsilon: Epsilon | None
    """Of all runs on the data, when the last of these ended."""
    total_is_certified: bool
    search_epsilon: Epsilon | None
    """Of the whole search that these runs belong to."""
    search_is_certified: bool
    public_data: bool
    metrics: dict[str, Mean]
    """`composite` is one of them."""
    accuracy_noise: float | None
    """The standard deviation that privacy noise adds to one run's validation accuracy."""
    sites: dict[str, Mean]
    """Validation accuracy by site."""
    parts: dict[str, float]
    """Of the composite score, each from 0 to 1."""
    deltas: dict[str, Mean] = Field(default_factory=dict)
    """Its metrics and ε, less the baseline's."""


class Comparison(Schema):
    """Runs side by side, with repeats in one row."""

    rows: tuple[ComparedRuns, ...]
    baseline: str
    """A row's name."""
    weights: ScoreWeights
    left_out: dict[str, str]
    """By run id, why a run of the experiment or study is not compared."""
