"""What `compare` returns."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Self

from pydantic import Field, model_validator

from fedml_ops.protocol.scores import Estimate
from fedml_ops.reporting.report import Report, Result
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
    epsilon_alone: Epsilon | None = None
    """With shared noise: if all other sites collude."""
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
    site_noise: dict[str, float] = Field(default_factory=dict)
    """By site, as `accuracy_noise`."""
    estimates: dict[str, Estimate] = Field(default_factory=dict)
    """The scores, and each `site/NAME/accuracy`, with intervals from noise and sampling."""
    parts: dict[str, float]
    """Of the composite score, each from 0 to 1."""
    deltas: dict[str, Mean] = Field(default_factory=dict)
    """Its metrics and ε, less the baseline's."""


class Comparison(Schema, Result):
    """Runs side by side, with repeats in one row."""

    rows: tuple[ComparedRuns, ...]
    baseline: str
    """A row's name."""
    weights: ScoreWeights
    left_out: dict[str, str]
    """By run id, why a run of the experiment or study is not compared."""
    notes: tuple[str, ...] = ()
    """Where a difference from the baseline says less than it seems to."""

    def report(self) -> Report:
        from fedml_ops.comparison.presentation import comparison_report

        return comparison_report(self)

    def _rows(self) -> Iterator[dict[str, object]]:
        return map(flat, self.rows)


def flat(row: ComparedRuns) -> dict[str, object]:
    def with_intervals(means: Mapping[str, Mean], pattern: str) -> dict[str, object]:
        cells: dict[str, object] = {}
        for name, mean in means.items():
            cells[pattern.format(name)] = mean.value
            if mean.interval is not None:
                cells[f"{pattern.format(name)}_interval_95"] = mean.interval
        return cells

    searched = {"search_epsilon", "search_is_certified"}
    return {
        "name": row.name,
        "runs": len(row.run_ids),
        **{"experiment" if key == "name" else key: value for key, value in row.settings.items()},
        **row.model_dump(include={"epsilon", "total_epsilon", "total_is_certified", "public_data"}),
        **row.model_dump(include={"epsilon_alone"}, exclude_none=True),
        **(row.model_dump(include=searched) if row.search_epsilon is not None else {}),
        **dict.fromkeys(name for name in row.estimates if not name.startswith("site/")),
        **with_intervals(row.metrics, "{}"),
        "accuracy_noise": row.accuracy_noise,
        **with_intervals(row.sites, "site/{}/accuracy"),
        **{f"site/{name}/accuracy_noise": value for name, value in row.site_noise.items()},
        **{f"{name}_low": estimate.low for name, estimate in row.estimates.items()},
        **{f"{name}_high": estimate.high for name, estimate in row.estimates.items()},
        **{f"composite/{name}": value for name, value in row.parts.items()},
        **with_intervals(row.deltas, "delta/{}"),
        "run_ids": " ".join(row.run_ids),
    }
