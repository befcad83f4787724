"""What a run yields. All of it is public or was released by a charged mechanism."""

import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field, model_validator

from fedml_ops import figures
from fedml_ops.config.requirements import RequirementCheck
from fedml_ops.coordinator.events import RoundRecord, SiteQuote, round_figures, site_figures
from fedml_ops.display import Facts, Tabular
from fedml_ops.privacy.accounting import plan_epsilon
from fedml_ops.protocol.charges import Guarantee, Spending, weakest
from fedml_ops.protocol.recipe import DEFAULT_TASK, Recipe
from fedml_ops.protocol.scores import Scored, Scores
from fedml_ops.schema import Epsilon, Schema
from fedml_ops.tasks import all_metrics, task_named, wording

if TYPE_CHECKING:
    import pandas as pd

ALL_SITES = "all sites"


class RunPlan(Guarantee, Tabular):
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
    parent: str | None = None
    """The model that it continues."""

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, stored: Any) -> Any:
        """A checkpoint of format 3 or earlier has only each site's guarantee."""
        if isinstance(stored, dict) and "epsilon" not in stored:
            return stored | dict(
                weakest(list(map(SiteQuote.model_validate, stored["sites"].values())))
            )
        return stored

    @property
    def run_epsilon(self) -> float:
        """What this run adds. `epsilon` is its model's, with the ancestors'."""
        return max(plan_epsilon(site.plan) for site in self.sites.values())

    def _facts(self) -> Facts:
        yield "Model", f"{self.recipe.model.name}, rank {self.recipe.model.rank}"
        yield "This model", self.in_words()
        yield "Continues", continuing(self.parent, self.run_epsilon)
        yield "All runs on the data", None if self.public_data else self.total
        yield from (("Warning", warning) for warning in self.warnings)

    def _rows(self) -> Iterator[dict[str, Any]]:
        for name, site in self.sites.items():
            costs = {"epsilon": site.epsilon, "sigma": site.plan.last_sigma, "steps": site.steps}
            totals = {"total_before": site.before.epsilon, "total_after": site.after.epsilon}
            yield {"site": name, **site.plan.size.model_dump(), **costs, **totals}


class SiteResult(Scored):
    epsilon: Epsilon
    sigma: float | None


class RunResult(Guarantee, Scored, Tabular):
    """A finished run. Its scores are those of the chosen round; ε covers every round.

    Each score is an attribute too, such as `macro_f1` or `test_accuracy`.
    `to_frame` has a row for each round, for all sites together and for each.
    """

    run_id: str
    total: Spending
    """What all runs so far have cost: see `privacy.totals`."""
    round: int
    """The round whose adapter is the result."""
    bytes: int
    train_seconds: float
    latency_p50_ms: float
    peak_memory_mb: float
    sites: dict[str, SiteResult]
    requirements: tuple[RequirementCheck, ...] = ()
    unsigned: tuple[str, ...] = ()
    """The sites that were away at the end. The run cannot be registered until it is resumed."""
    name: str = ""
    url: str | None = None
    """Of its page in MLflow."""
    task: str = DEFAULT_TASK
    labels: tuple[str, ...] = ()
    test_scores: Scores | None = None
    parent: str | None = None
    """The model that it continues. `epsilon` includes that model's releases."""
    run_epsilon: Epsilon = 0
    """Of this run's own releases."""
    rounds: tuple[RoundRecord, ...] = Field(default=(), exclude=True, repr=False)

    @property
    def figures(self) -> dict[str, Any]:
        figures = super().figures
        for prefix, scores in (("", self.scores), ("test_", self.test_scores)):
            for name in all_metrics():
                estimate = scores and scores.get(name)
                figures[prefix + name] = estimate and estimate.value
        return figures

    def _facts(self) -> Facts:
        yield "Run", f"{self.name} ({self.run_id}), with the adapter of round {self.round}"
        yield from summary(self)

    def _rows(self) -> Iterator[dict[str, Any]]:
        for record in self.rounds:
            yield {"round": record.round, "site": ALL_SITES} | round_figures(record)
            for name, site in record.sites.items():
                yield {"round": record.round, "site": name} | site_figures(site)

    def _shown_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {"site": n} | s.model_dump(exclude={"scores"}) for n, s in self.sites.items()
        )


def continuing(parent: str | None, run_epsilon: float) -> str | None:
    own = figures.epsilon(run_epsilon)
    return parent and f"{parent}, whose releases are in the model's ε. This run's own ε is {own}"


def summary(result: RunResult, total_taken: str = "") -> Facts:
    """What the terminal, MLflow and a notebook all say of a finished run."""
    task, finest = task_named(result.task), result.test_scores or result.scores
    yield from wording.score_facts("Validation", result.scores, task)
    yield from wording.score_facts("Test", result.test_scores, task)
    yield "Lowest recall", wording.weakest_classes(finest, result.labels)
    yield "This model", result.in_words()
    yield "Continues", continuing(result.parent, result.run_epsilon)
    if result.total.epsilon:
        yield "All runs on the data", f"{result.total}{total_taken}"
    yield "Traffic", figures.size(result.bytes)
    yield from (("Requirement", check) for check in result.requirements)
    yield "Warning", wording.missed_classes(finest, result.labels)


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


class RepeatedRuns(Guarantee, Tabular):
    """One pipeline, run several times with fresh noise. Its ε is that of each model."""

    runs: tuple[RunResult, ...]
    means: dict[str, Mean]
    """By the name of a field of `RunResult`."""
    total: Spending
    """What all runs so far have cost the data, every repeat included."""

    def _facts(self) -> Facts:
        yield "Each model", self.in_words()
        yield "All runs on the data", self.total.epsilon and self.total

    def _rows(self) -> Iterator[dict[str, Any]]:
        return (
            {k: getattr(run, k) for k in ("run_id", "epsilon", *self.means)} for run in self.runs
        )
