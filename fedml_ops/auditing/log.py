"""What an audit logs."""

import numpy as np
import yaml

from fedml_ops.auditing.results import AuditResult
from fedml_ops.config.loading import flatten
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.privacy.attacks import TradeOff
from fedml_ops.tracking import markdown
from fedml_ops.tracking.attack_plots import Curve, roc_plot
from fedml_ops.tracking.tracked_run import TrackedRun

_METRICS = {"epsilon_lower", "epsilon_claimed", "epsilon_detectable", "correct", "auc"}
_PARAMS = {"canaries", "guesses", "runs", "confidence", "delta", "adjacency"}


def log_audit(
    run: TrackedRun, pipeline: Pipeline, result: AuditResult, roc: Curve, allowed: TradeOff
) -> None:
    config = pipeline.to_config()
    run.log_params(flatten(config | {"audit": result.model_dump(include=_PARAMS)}))
    run.log_metrics(result.model_dump(include=_METRICS))
    run.log_tags({"kind": "audit", "claim": "refuted" if result.refuted else "not refuted"})
    rates = np.geomspace(2 / result.canaries, 1, 60).tolist()
    title = (
        f"Audit: ε ≥ {result.epsilon_lower:.2f} with {result.confidence:.0%} confidence, "
        f"against a claim of {result.epsilon_claimed:.2f}"
    )
    facts = [("Result", title), ("Claim", "refuted" if result.refuted else "not refuted")]
    run.describe(markdown.description(facts, [("The attack's curve", run.path("plots/roc.png"))]))
    limit = [(rate, allowed.true_positive_rate(rate)) for rate in rates]
    rows = "".join(f"{false:.6g},{true:.6g}\n" for false, true in roc)
    run.log_files(
        {
            "pipeline.yaml": yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode(),
            "audit.json": result.model_dump_json(indent=1).encode(),
            "roc.csv": f"false_positive_rate,true_positive_rate\n{rows}".encode(),
            "plots/roc.png": roc_plot(roc, limit, title),
        }
    )
