"""What a search yields. All of it is public or was released by a charged mechanism."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from fedml_ops.display import Facts, Tabular
from fedml_ops.protocol.charges import Spending
from fedml_ops.protocol.scores import Z_95, Estimate, Interval
from fedml_ops.runs.results import RunResult
from fedml_ops.schema import Schema
from fedml_ops.search.config import Measure, score_measures

if TYPE_CHECKING:
    import pandas as pd

TrialState = Literal["running", "finished", "stopped", "rejected", "failed", "lost"]


class Trial(Schema):
    """One setting that the sampler proposed."""

    number: int
    state: TrialState
    """`stopped` early; `rejected` before it cost anything; `lost` with its worker."""
    params: dict[str, Any]
    run_id: str | None = None
    values: dict[Measure, float] = Field(default_factory=dict)
    """The objectives."""
    measures: dict[Measure, float] = Field(default_factory=dict)
    """All that was measured. Its `epsilon` is this model's own."""
    accuracy_noise: float | None = None
    """The standard deviation that privacy noise adds to its accuracy."""
    feasible: bool = False
    """It finished, and meets every constraint."""
    epsilon_spent: float | None = None
    """What the whole search had cost when this trial ended."""
    epsilon_alone: float | None = None
    """Of its model, if all other sites collude."""
    reason: str | None = None
    """Why it did not finish."""
    intervals: dict[Measure, Interval] = Field(default_factory=dict)
    """Of its scores, at 95%."""

    def estimate(self, measure: Measure) -> Estimate:
        """A cost has an interval of no width. Format 1 stored only accuracy's noise."""
        value = self.measures[measure]
        noise = Z_95 * (self.accuracy_noise or 0) if measure == "accuracy" else 0
        low, high = self.intervals.get(measure, (value - noise, value + noise))
        span = score_measures()[measure].span if measure in score_measures() else 1
        return Estimate(value=value, low=low, high=high, span=span)

    @property
    def known_measures(self) -> dict[str, float]:
        """`measures`, with NaN for a score that noise has drowned."""
        return {
            name: self.estimate(name).figure if name != "accuracy" else value
            for name, value in self.measures.items()
        }


class SearchPlan(Schema):
    """Where a study stands before more trials run."""

    study: str
    trials: int
    """As many as the file asks for."""
    trials_done: int
    trials_that_fit: int
    """About how many more will run, given the budget that is left."""
    largest_epsilon: float
    """The most that the next trial may take."""
    scope: Literal["total", "per_trial", "public"]
    epsilon: float
    delta: float
    warnings: tuple[str, ...]
    """For the data's owner. They may count private rows, so they are never logged."""


class SearchResult(Schema, Tabular):
    """A study, as it stands when a search ends. `to_frame` has a row for each trial."""

    study: str
    run_id: str
    """The parent run in MLflow."""
    scope: Literal["total", "per_trial", "public"]
    objectives: tuple[Measure, ...]
    trials: int
    """How many were trained, to the end or not."""
    spent: Spending
    """By this search, at its costliest site."""
    total: Spending
    """By all runs on the data."""
    front: tuple[Trial, ...]
    """The feasible trials that no other beats in every objective. Empty if none is feasible."""
    recommended: Trial | None
    final: RunResult | None
    """The run that followed the trials, with `final_share` or `stand_in`."""
    history: tuple[Trial, ...]
    ended: str
    """Why no more trials ran."""
    url: str | None = None
    """Of the parent run's page in MLflow."""

    @property
    def epsilon_spent(self) -> float:
        return self.spent.epsilon

    @property
    def warning(self) -> str | None:
        """If noise has drowned an objective of the recommended trial."""
        winner = self.recommended
        drowned = [m for m in self.objectives if winner and not winner.estimate(m).is_known]
        if not drowned:
            return None
        return (
            f"Noise has drowned {' and '.join(drowned)}, so the front cannot tell the trials apart "
            "by it. Give data.public_validation, more validation units, or a larger ε a trial."
        )

    def _facts(self) -> Facts:
        yield "Warning", self.warning
        yield "Search", f"{self.study}: {self.trials} trials; {self.ended}"
        yield "Recommended", self.recommended and f"trial {self.recommended.number}"
        yield "The whole search", self.spent.epsilon and self.spent
        yield "All runs on the data", self.total.epsilon and self.total

    def _rows(self) -> Iterator[dict[str, Any]]:
        for trial in self.history:
            yield {
                "trial": trial.number,
                "state": trial.state,
                "front": trial in self.front,
                "recommended": trial == self.recommended,
                **trial.params,
                **trial.known_measures,
                **{f"{name}_low": low for name, (low, _) in trial.intervals.items()},
                **{f"{name}_high": high for name, (_, high) in trial.intervals.items()},
                **trial.model_dump(
                    include={"accuracy_noise", "epsilon_alone", "epsilon_spent", "run_id", "reason"}
                ),
            }

    def _shown_frame(self) -> "pd.DataFrame":
        params = self.history[0].params if self.history else ()
        scores = (f"{name}{end}" for name in self.objectives for end in ("", "_low", "_high"))
        return self.to_frame().filter(["trial", "state", "front", *params, *scores])


class SearchListener:
    """Override what you need. An exception that a method raises ends the search."""

    def on_plan(self, plan: SearchPlan) -> None:
        """The search is checked, and its next trial has not begun."""

    def on_trial(self, trial: Trial) -> None:
        """A trial of any worker has ended."""
