"""What a search leaves in MLflow: its charts, page and tables, and the front's tags."""

import json
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import optuna
import yaml
from mlflow.entities import Metric, RunTag

from fedml_ops.reporting import figures, html, markdown
from fedml_ops.reporting.charts import Plot, Point, Series, by_row, curve
from fedml_ops.reporting.png import png
from fedml_ops.reporting.report import Grid, Link, Paragraph, Report, heading
from fedml_ops.reporting.spreadsheet import csv_bytes
from fedml_ops.search import front
from fedml_ops.search.config import COSTS, Measure, Space, title
from fedml_ops.search.results import SearchResult, Trial
from fedml_ops.search.session import Session
from fedml_ops.tracking import budget_page, links
from fedml_ops.tracking.names import PARENT, TAG

_MOST_LINKED = 20

_LEAST_FOR_IMPORTANCE, _TRIALS_A_KEY = 8, 3
_MARKS: dict[str, dict[str, Any]] = {
    "stopped early": {"marker": "x", "colour": "#999999"},
    "breaks a constraint": {"marker": "square", "colour": "#d55e00"},
    "dominated": {"colour": "#b8b8b8"},
    "front": {"colour": "#0072b2"},
    "recommended": {"marker": "star", "colour": "#e69f00"},
}


class Findings:
    """`url` gives the page of a trial's run."""

    def __init__(self, result: SearchResult, space: Space, url: Callable[[str], str]) -> None:
        self.result, self._space, self._url = result, space, url
        feasible = {
            trial.number: trial.ranked_measures for trial in result.history if trial.feasible
        }
        self.hypervolumes: dict[int, float] = {}
        """By the number of each feasible trial: that of the front up to it."""
        if points := list(feasible.values()):
            volumes = front.Normaliser.of(points, result.objectives).hypervolumes(points)
            self.hypervolumes = dict(zip(feasible, volumes, strict=True))

    @property
    def cost_is(self) -> str:
        return "certified" if self.result.spent.certified else "estimate"

    def front_plots(self) -> list[Plot]:
        """The first objective against each other one, or else against the trial's number."""
        y, *others = self.result.objectives
        plots = [self._front_plot(x, y) for x in others] or [self._front_plot(None, y)]
        return [plots[0], *(replace(plot, y="") for plot in plots[1:])]

    def page(self) -> Report:
        result = self.result
        yield from (block for block in result.report() if isinstance(block, tuple))
        yield "Total as of", figures.moment()
        yield heading("Front")
        yield Paragraph(
            "Bars are 95% intervals, from privacy noise and sampling. A trial can be on the front "
            "of all objectives and yet look beaten in a plot of two. Click a point to open its run."
        )
        yield from self.front_plots()
        yield heading("Progress")
        volumes = [curve("", self.hypervolumes.items(), kind="steps")]
        yield Plot(
            "Hypervolume over trials", "trial", "share of the observed ranges", volumes, "whole"
        )
        yield self._budget_plot()
        yield self._importance_plot()
        yield heading("Trials")
        yield self._table()

    def rows(self) -> list[dict[str, Any]]:
        """For a spreadsheet: those of `to_frame`, with the search's cost and progress."""
        rows = []
        for row in self.result._rows():
            so_far, volume = row.pop("epsilon_spent"), self.hypervolumes.get(row["trial"])
            row |= {"search_epsilon_so_far": so_far, "search_epsilon": self.result.spent.epsilon}
            row |= {"search_epsilon_is": self.cost_is, "hypervolume": volume}
            rows.append({key: _cell(value) for key, value in row.items()})
        return rows

    def _mark(self, trial: Trial) -> str:
        if trial in self.result.front:
            return "recommended" if trial == self.result.recommended else "front"
        if trial.state == "stopped":
            return "stopped early"
        return "dominated" if trial.feasible else "breaks a constraint"

    def _front_plot(self, x: Measure | None, y: Measure) -> Plot:
        result, points = self.result, defaultdict(list)
        for trial in (t for t in result.history if t.measures.keys() >= {*result.objectives}):
            details = [f"trial {trial.number}"]
            details += [f"{key}: {_cell(value)}" for key, value in trial.params.items()]
            details += [f"{title(name)}: {trial.text(name)}" for name in trial.values]
            details.append(f"ε of the whole search: {figures.epsilon(result.spent.epsilon)}")
            place = trial.estimate(x) if x else trial.number, trial.estimate(y)
            label = str(trial.number) if trial in result.front else ""
            point = Point(*place, label, details, self._url(trial.run_id or ""))
            points[self._mark(trial)].append(point)
        series = [Series(name, points[name], **style) for name, style in _MARKS.items()]
        if x is None:
            return Plot("", "trial", title(y), series, "whole")
        scale: Any = "bytes" if x == "bytes" else "log" if x in COSTS else "linear"
        return Plot("", title(x), title(y), series, scale)

    def _budget_plot(self) -> Plot:
        spent, trials = self.result.spent, [t for t in self.result.history if t.measures]
        own = [(trial.number, trial.measures["epsilon"]) for trial in trials]
        series = [curve("the model's own", own, kind="bars")]
        series.append(
            curve("the search so far", [(t.number, t.epsilon_spent or 0) for t in trials])
        )
        if spent.limit:
            series.append(curve("budget", [(t.number, spent.limit) for t in trials], kind="dashed"))
        return Plot("Budget spent", "trial", f"ε at δ = {spent.delta:g}", series, "whole")

    def _importance_plot(self) -> Plot | Paragraph:
        finished = [trial for trial in self.result.history if trial.state == "finished"]
        found = {name: _importances(finished, self._space, name) for name in self.result.objectives}
        shares = {name: list(map(own.get, self._space)) for name, own in found.items() if own}
        if not shares:
            return Paragraph(
                "The trials are too few or too alike to tell which settings matter.", "aside"
            )
        return by_row("Parameter importance, by fANOVA", list(self._space), shares, "bars")

    def _table(self) -> Grid:
        """The settings share one cell, so that any space fits the page."""
        measures, rows = list(dict.fromkeys([*self.result.objectives, "epsilon"])), []
        for trial in self.result.history:
            number, spent = str(trial.number), trial.epsilon_spent
            settings = (f"{key.partition('.')[2]}={_cell(v)}" for key, v in trial.params.items())
            state = ": ".join(filter(None, (trial.state, trial.reason)))
            rows.append(
                (
                    Link(number, self._url(trial.run_id)) if trial.run_id else number,
                    *map(trial.text, measures),
                    None if spent is None else figures.epsilon(spent),
                    ", ".join(settings),
                    self._mark(trial) if trial in self.result.front else state,
                )
            )
        best = [at for at, trial in enumerate(self.result.history) if trial in self.result.front]
        return Grid(("trial", *measures, "search ε so far", "settings", "state"), rows, best)


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list) else value


def _importances(trials: Sequence[Trial], space: Space, measure: Measure) -> dict[str, float]:
    """By fANOVA, on the scale on which the sampler sees each key and objective.

    Empty unless there are enough trials, and the best of them is surely ahead of the worst.
    """
    trials = [trial for trial in trials if trial.estimate(measure).is_known]
    varied = {
        key: dimension
        for key, dimension in space.items()
        if any(trial.params[key] != trials[0].params[key] for trial in trials)
    }
    losses = [front.loss(measure, trial.measures[measure]) for trial in trials]
    if not varied or len(trials) < max(_LEAST_FOR_IMPORTANCE, _TRIALS_A_KEY * len(varied)):
        return {}
    lowest, *_, highest = sorted((t.estimate(measure) for t in trials), key=lambda e: e.value)
    if highest.low <= lowest.high:
        return {}
    study = optuna.create_study()
    study.add_trials(
        optuna.create_trial(
            value=loss,
            params={key: d.to_model(trial.params[key]) for key, d in varied.items()},
            distributions={key: dimension.modelled for key, dimension in varied.items()},
        )
        for trial, loss in zip(trials, losses, strict=True)
    )
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=32, seed=0)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {key: float(shares[key]) for key in varied}


def publish(session: Session, result: SearchResult) -> None:
    """Replaces the report of any earlier search on the study."""
    parent = session.parent

    def run_url(run_id: str) -> str:
        return links.url(session.store, links.run(parent.experiment_id, run_id))

    findings = Findings(result, session.definition.space, run_url)
    rows = {row["trial"]: row for row in findings.rows()}
    columns = list(dict.fromkeys(["trial", *(column for row in rows.values() for column in row)]))
    cost = f"The whole search cost {result.cost}."
    files = {
        "trials.csv": csv_bytes(list(rows.values()), columns),
        "front.csv": csv_bytes([rows[trial.number] for trial in result.front], columns),
        "front.png": png(*findings.front_plots(), caption=cost),
        "front.html": html.page(f"Search {result.study}", findings.page()),
    }
    if winner := result.recommended:
        config = session.pipeline(winner.params, final=True).to_log()
        heading = (
            f"# The settings of trial {winner.number}. Running this is charged anew.\n# {cost}\n"
        )
        text = heading + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        files["recommended.yaml"] = text.encode()
        parent.log_tags({"recommended_run_id": winner.run_id})
    if result.final:
        parent.log_tags({"final_run_id": result.final.run_id})
    parent.log_files(files)
    metrics = {
        "search_epsilon": result.spent.epsilon,
        "total_epsilon": result.total.epsilon,
        "trials": result.trials,
        "front_size": len(result.front),
        "hypervolume": max(findings.hypervolumes.values(), default=0),
    }
    parent.log_metrics(metrics, step=len(result.history))
    parent.log_tags({"search_epsilon_is": findings.cost_is})
    parent.log_tags({"total_epsilon_at": figures.moment()})
    parent.describe(_description(session, result))
    _mark_runs(session, findings)


def _description(session: Session, result: SearchResult) -> str:
    parent, winner = session.parent, result.recommended
    trials = links.experiment(
        parent.experiment_id,
        searchFilter=f"tags.`{PARENT}`='{parent.id}'",
        orderByKey=f"metrics.`trial/{result.objectives[0]}`",  # By date, MLflow folds them away.
    )
    pages = [("Front", parent.path("front.html")), ("Trials", trials)]
    for name, run in (("Recommended run", winner), ("Final run", result.final)):
        if run and run.run_id:
            pages.append((name, links.run(parent.experiment_id, run.run_id)))
    if budget := budget_page.page_path(session.store):
        pages.append(("Privacy budget today", budget))
    # MLflow shows front.html in a frame, where no link works.
    on_front = [trial for trial in result.front if trial.run_id][:_MOST_LINKED]
    pages += [
        (f"Front: trial {t.number}", links.run(parent.experiment_id, t.run_id or ""))
        for t in on_front
    ]
    return markdown.description([*result.report(), ("Total as of", figures.moment())], pages)


def _mark_runs(session: Session, findings: Findings) -> None:
    """Brings each nested run up to date, and ends those of lost trials.

    A model is picked from all trials, so even the first one's run carries the whole search's ε.
    """
    client, result = session.store.client, findings.result
    marks = {
        trial.run_id: {
            "trial_state": trial.state,
            "front": str(trial in result.front).lower(),
            "recommended": str(trial == result.recommended).lower(),
        }
        for trial in result.history
        if trial.run_id and trial.state != "running"
    }
    if result.final:
        marks[result.final.run_id] = {}
    total = Metric(
        "search_epsilon", result.spent.epsilon, int(time.time() * 1000), len(result.history)
    )
    with session.store.explaining_faults():
        for run_id, tags in marks.items():
            run = client.get_run(run_id)
            if run.info.lifecycle_stage == "deleted":
                continue
            if run.info.status == "RUNNING":
                client.set_terminated(run_id, "KILLED")
            tags["search_epsilon_is"] = findings.cost_is
            client.log_batch(
                run_id,
                metrics=([total] if run.data.metrics.get(total.key) != total.value else []),
                tags=[RunTag(f"{TAG}{key}", value) for key, value in tags.items()],
            )
