"""What an audit logs."""

from collections.abc import Sequence

import numpy as np
import yaml

from fedml_ops.auditing.results import AuditResult
from fedml_ops.auditing.secrets import Attempt
from fedml_ops.config.loading import flatten
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.privacy.attacks import TradeOff
from fedml_ops.reporting import markdown
from fedml_ops.reporting.charts import attack_plot, curve
from fedml_ops.reporting.png import png
from fedml_ops.reporting.spreadsheet import csv_bytes
from fedml_ops.tracking.tracked_run import TrackedRun

_METRICS = {"epsilon_lower", "epsilon_claimed", "epsilon_detectable", "correct", "auc"}
_METRICS |= {"extracted", "extracted_without_privacy"}
_PARAMS = {"canaries", "guesses", "runs", "confidence", "delta", "adjacency", "repeats"}


def log_membership(
    run: TrackedRun,
    pipeline: Pipeline,
    result: AuditResult,
    roc: Sequence[tuple[float, float]],
    allowed: TradeOff,
) -> None:
    _log(run, pipeline, result, ("The attack's curve", run.path("plots/roc.png")))
    rates = np.geomspace(2 / result.canaries, 1, 60).tolist()
    limit = curve(
        "most allowed", [(x, allowed.true_positive_rate(x)) for x in rates], kind="dashed"
    )
    title = f"Measured ε ≥ {result.epsilon_lower:.2f}, claimed ε ≤ {result.epsilon_claimed:.2f}"
    rows = [{"false_positive_rate": false, "true_positive_rate": true} for false, true in roc]
    chart = attack_plot(title, limit, curve("this attack", roc))
    run.log_files({"roc.csv": csv_bytes(rows), "plots/roc.png": png(chart)})


def log_extraction(
    run: TrackedRun, pipeline: Pipeline, result: AuditResult, attempts: Sequence[Attempt]
) -> None:
    _log(run, pipeline, result, ("What the model wrote", run.path("secrets.json")))
    run.log_table("secrets.json", [attempt._asdict() for attempt in attempts])


def _log(run: TrackedRun, pipeline: Pipeline, result: AuditResult, link: tuple[str, str]) -> None:
    config, claim = pipeline.to_log(), "refuted" if result.refuted else "not refuted"
    run.log_params(
        flatten(config | {"audit": result.model_dump(include=_PARAMS, exclude_none=True)})
    )
    run.log_metrics(result.model_dump(include=_METRICS, exclude_none=True))
    run.log_tags({"kind": "audit", "claim": claim})
    run.describe(markdown.description(result.report(), [link]))
    run.log_files(
        {
            "pipeline.yaml": yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode(),
            "audit.json": result.model_dump_json(indent=1).encode(),
        }
    )
