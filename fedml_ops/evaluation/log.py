"""What an evaluation leaves in MLflow."""

import yaml

from fedml_ops.config.pipeline import Pipeline
from fedml_ops.evaluation.results import PUBLIC_FILE, Evaluation
from fedml_ops.reporting import markdown
from fedml_ops.reporting.png import png
from fedml_ops.reporting.spreadsheet import csv_bytes
from fedml_ops.tracking import names, privacy_record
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
        list(evaluation._rows()),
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
    run.log_files({_TABLE: csv_bytes(rows), _PLOT: png(*evaluation.charts())})
    scores = [
        (
            f"Model {numbers[model.name]}",
            f"{model.name}: {scored.scores.get(evaluation.metric)}",
        )
        for model in evaluation.models
        for _, scored in model.by_place[:1]
    ]
    pages = {"By site": _PLOT, "Table": _TABLE, "Releases": privacy_record.FILE}
    links = [(title, run.path(artifact)) for title, artifact in pages.items()]
    run.describe(markdown.description([*evaluation.report(), *scores], links))
