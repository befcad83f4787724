"""What an evaluation leaves in MLflow."""

import numpy as np
import yaml
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedml_ops.config.pipeline import Pipeline
from fedml_ops.evaluation import results
from fedml_ops.evaluation.results import PUBLIC_FILE, Evaluation, summary
from fedml_ops.protocol.scores import Estimate
from fedml_ops.tasks import ranking_metrics
from fedml_ops.tracking import markdown, names, plots, privacy_record
from fedml_ops.tracking.spreadsheet import csv_bytes
from fedml_ops.tracking.tracked_run import TrackedRun

_PLOT, _TABLE = "evaluation.png", "evaluation.csv"


def log_start(run: TrackedRun, pipeline: Pipeline, plan: Evaluation) -> None:
    """Comes before any budget is spent, and so also proves that artifacts can be stored."""
    config = yaml.safe_dump(pipeline.to_config(), sort_keys=False, allow_unicode=True)
    run.log_files({"pipeline.yaml": config.encode()})
    params: dict[str, object] = {"metric": plan.metric, "privacy.delta": plan.delta}
    for number, model in enumerate(plan.models, 1):
        params |= {f"model_{number}": model.name, f"model_{number}_run_id": model.run_id}
    run.log_params(params)


def log_scores(run: TrackedRun, evaluation: Evaluation) -> None:
    rows, metrics = (
        results.rows(evaluation),
        evaluation.model_dump(include={"epsilon", "epsilon_alone"}),
    )
    numbers = {model.name: number for number, model in enumerate(evaluation.models, 1)}
    sites = evaluation.models[0].sites
    for row in rows:
        where = f"site/{names.key_part(row['site'])}/" if row["site"] in sites else ""
        where = "public/" if row["site"] == PUBLIC_FILE else where
        figures = {key: value for key, value in row.items() if key not in ("model", "site")}
        metrics |= {f"{where}model_{numbers[row['model']]}/{k}": v for k, v in figures.items()}
    run.log_metrics(metrics)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    run.log_files({_TABLE: csv_bytes(columns, rows), _PLOT: _png(evaluation)})
    scores = [
        (
            f"Model {numbers[model.name]}",
            f"{model.name}: {standing.scores.get(evaluation.metric)}",
        )
        for model in evaluation.models
        for _, standing in model.standings[:1]
    ]
    pages = {"By site": _PLOT, "Table": _TABLE, "Releases": privacy_record.FILE}
    links = [(title, run.path(artifact)) for title, artifact in pages.items()]
    run.describe(markdown.description([*summary(evaluation), *scores], links))


def _png(evaluation: Evaluation) -> bytes:
    first, *others = models = evaluation.models
    places, title = [where for where, _ in first.standings], ranking_metrics()[evaluation.metric]
    height = min(30, 1.4 + 0.22 * len(places) * (1 + len(models) / 2))
    figure = Figure(figsize=(10 if others else 7.2, height), layout="constrained")
    panels = figure.subplots(1, 2 if others else 1, sharey=True, squeeze=False)[0]
    for position, (model, shift) in enumerate(
        zip(models, plots.dodges(len(models), 0.4), strict=True)
    ):
        own = [standing for _, standing in model.standings]
        _bars(panels[0], [s.scores.get(evaluation.metric) for s in own], shift, position)
        _bars(panels[-1], [standing.difference for standing in own], shift, position)
        panels[-1].plot([], [], "o", color=f"C{position}", label=plots.literal(model.name, 28))
    panels[0].set_yticks(range(len(places)), map(plots.literal, places))
    panels[0].set(title=f"{title}, with 95% intervals", ylim=(len(places) - 0.5, -0.5))
    if others:
        panels[1].axvline(0, color="grey", linewidth=0.8)
        panels[1].set(title="gain over the first model, on the same units")
        panels[1].locator_params("x", nbins=5)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return plots.png(panels[-1])


def _bars(axes: Axes, estimates: list[Estimate | None], shift: float, colour: int) -> None:
    if points := [(y + shift, e.figure, *e.interval) for y, e in enumerate(estimates) if e]:
        y, values, *ends = np.array(points).T
        axes.hlines(y, *ends, color=f"C{colour}", linewidth=1)
        axes.plot(values, y, "o", color=f"C{colour}", markersize=4)
        for place in y[np.isnan(values)]:
            middle = axes.get_yaxis_transform()
            axes.text(
                0.5,
                place,
                "unknown",
                transform=middle,
                ha="center",
                va="center",
                size=7,
                backgroundcolor="white",
            )
