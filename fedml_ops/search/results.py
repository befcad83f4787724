"""What a search yields and stores. All of it is public or was released by a charged mechanism."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from fedml_ops.common.schema import Schema
from fedml_ops.planning.widths import Widths
from fedml_ops.protocol.charges import Spending
from fedml_ops.protocol.scores import Z_95, Estimate, Interval
from fedml_ops.reporting import figures
from fedml_ops.reporting.report import Grid, Paragraph, Report, Result, as_warnings, heading
from fedml_ops.runs.results import RunResult
from fedml_ops.search.config import COSTS, Measure, is_maximised, score_measures, title
from fedml_ops.tasks.scores import INTERVALS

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
        noise = (self.accuracy_noise or 0) if measure == "accuracy" else 0
        low, high = self.intervals.get(measure, (value - Z_95 * noise, value + Z_95 * noise))
        span = score_measures()[measure].span if measure in score_measures() else 1
        return Estimate(value=value, low=low, high=high, noise=noise, span=span)

    @property
    def shown_measures(self) -> list[Measure]:
        """The objectives, and always the model's ε."""
        return [name for name in dict.fromkeys([*self.values, "epsilon"]) if name in self.measures]

    def text(self, measure: Measure) -> str | None:
        if (value := self.measures.get(measure)) is None:
            return None
        if measure not in COSTS:
            return str(self.estimate(measure))
        if measure == "epsilon" and (alone := self.epsilon_alone or value) > value:
            return f"{figures.epsilon(value)} ({figures.epsilon(alone)} alone)"
        return {"epsilon": figures.epsilon, "bytes": figures.size}.get(measure, "{:g}".format)(
            value
        )

    @property
    def known_measures(self) -> dict[str, float]:
        """`measures`, with NaN for a score that noise has drowned."""
        return {name: self.estimate(name).figure for name in self.measures}

    @property
    def ranked_measures(self) -> dict[Measure, float]:
        """`measures`, with the worst value of its range for a score that noise has drowned."""
        drowned = (name for name in self.measures if not self.estimate(name).is_known)
        return self.measures | {m: 0 if is_maximised(m) else self.estimate(m).span for m in drowned}


class SearchPlan(Schema, Result):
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
    usual_epsilon: float
    widths: Widths | None
    """Of the intervals of a trial with the `usual_epsilon`."""

    def report(self) -> Report:
        budget = f"ε = {self.epsilon:g} at δ = {self.delta:g}"
        promise = {
            "total": f"All trials together stay within {budget}.",
            "per_trial": f"Each trial stays within {budget}. Together they cost more.",
            "public": "The trials run on public data, and cost nothing.",
        }
        yield heading(f"Search {self.study}")
        yield Paragraph(promise[self.scope])
        if self.trials_done:
            yield Paragraph(f"Resuming after {self.trials_done} of {self.trials} trials.")
        if (wanted := self.trials - self.trials_done) > 0:
            fit = f"About {self.trials_that_fit} of the {wanted} trials to run will fit."
            most = f"The next may take up to ε = {self.largest_epsilon:.3g}."
            yield Paragraph(f"{fit} {most}" if self.trials_that_fit else fit)
        if self.widths:
            yield Paragraph(f"A usual trial has ε = {self.usual_epsilon:.2g}.")
            yield from self.widths.report()
        yield from as_warnings(self.warnings)

    def _rows(self) -> list[dict[str, Any]]:
        return [self.model_dump(exclude={"warnings", "widths"})]


class SearchResult(Schema, Result):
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
    """None if no member of the front has a known score."""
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
        """If noise has drowned an objective of every trial on the front."""
        if self.recommended or not self.front:
            return None
        drowned = [
            m for m in self.objectives if not all(t.estimate(m).is_known for t in self.front)
        ]
        return (
            f"Noise has drowned {' and '.join(drowned)}, so no trial is recommended, and nothing "
            "was spent on a final run. Give data.public_validation or stand_in, more validation "
            "units, or a larger ε a trial."
        )

    @property
    def tally(self) -> str:
        states = Counter(trial.state for trial in self.history)
        return ", ".join(f"{count} {state}" for state, count in states.most_common()) or "0 trials"

    @property
    def cost(self) -> str:
        """Of the whole search, in words."""
        if self.scope != "public":
            return str(self.spent)
        after = f", and the private run cost {self.spent}" if self.final else ""
        return f"nothing for the trials, which ran on public data{after}"

    def report(self) -> Report:
        winner = self.recommended
        if self.front:
            names, params = self.front[0].shown_measures, self.front[0].params
            varied = [
                key for key in params if any(t.params[key] != params[key] for t in self.history)
            ]
            rows = [
                (
                    f"{trial.number} *" if trial == winner else trial.number,
                    *(trial.params[key] for key in varied),
                    *map(trial.text, names),
                    (trial.run_id or "")[:8],
                )
                for trial in self.front
            ]
            keys = [key.partition(".")[2].replace("epsilon", "ε asked") for key in varied]
            yield Grid(("front", *keys, *names, "run"), rows)
        if winner:
            values = ", ".join(f"{title(name)} {winner.text(name)}" for name in winner.values)
            yield "Recommended", f"trial {winner.number}: {values}"
        yield "Trials", f"{self.tally}, and {len(self.front)} on the front; {self.ended}"
        if final := self.final:
            scores = [f"accuracy {final.scores['accuracy']}"] if final.scores else []
            scores += [f"test {figures.score(final.test_accuracy)}"] if final.test_scores else []
            yield "Final run", f"{final.run_id}: {', '.join([*scores, final.in_words()])}"
        yield "The whole search", self.cost
        yield "All runs on the data", self.total.epsilon and self.total
        yield "Warning", self.warning
        if self.front:
            yield INTERVALS

    def _rows(self) -> Iterator[dict[str, Any]]:
        for trial in self.history:
            row: dict[str, Any] = {"trial": trial.number, "state": trial.state}
            row |= {"front": trial in self.front, "recommended": trial == self.recommended}
            row |= trial.params | trial.known_measures
            for name in trial.intervals:
                row |= trial.estimate(name).columns(name)
            facts = {"accuracy_noise", "epsilon_alone", "epsilon_spent", "run_id", "reason"}
            yield row | trial.model_dump(include=facts)


class SearchListener:
    """Override what you need. An exception that a method raises ends the search."""

    def on_plan(self, plan: SearchPlan) -> None:
        """The search is checked, and its next trial has not begun."""

    def on_trial(self, trial: Trial) -> None:
        """A trial of any worker has ended."""


class TrialRecord(Trial):
    """A trial, with what the workers need to learn from it."""

    format_version: Literal[1, 2] = 2
    price: float | None = None
    """See `SearchAccounts.price`. None if the setting could not be priced."""
    curve: tuple[float, ...] = ()
    """Its accuracy after each round."""
    planned_costs: dict[Measure, float] = Field(default_factory=dict)
    """For a stopped trial: what all its rounds would have cost."""
    host: str = ""
    pid: int = 0
    started_at: float = 0

    @property
    def counts(self) -> bool:
        """Whether it is one of the trials that the file asks for."""
        return self.state not in ("rejected", "lost")

    @property
    def outlook(self) -> dict[Measure, float]:
        """For a sampler. A stopped trial has no counts by class, and is taken to have scored 0."""
        unscored = dict.fromkeys(filter(is_maximised, score_measures()), 0.0)
        return unscored | self.measures | self.planned_costs

    def public(self) -> Trial:
        return Trial(**self.model_dump(include=set(Trial.model_fields)))


class StudyManifest(Schema):
    """What every worker of a study must agree on."""

    format_version: Literal[1] = 1
    identity: dict[str, object]
    ledger_id: str | None
    cohort_account: str
    run_id: str
    """The parent run."""
    validation_shares: tuple[float, float] | None = None
    """Of the pipeline and of its trials. If missing, they are each one's `validation_share`."""
