"""MLflow's names for what a run logs. Outside scripts rely on them."""

import hashlib
import re

from fedml_ops.coordinator.events import RoundRecord, round_figures, site_figures
from fedml_ops.protocol.scores import METRIC_TITLES, Estimate, Scores

FORMAT_VERSION = 1
TAG = "fedml_ops."
LINEAGE, REVOKED, KIND = f"{TAG}lineage", f"{TAG}revoked", f"{TAG}kind"
FINAL_OF_TRIAL = f"{TAG}final_of_trial"
DESCRIPTION, PARENT = "mlflow.note.content", "mlflow.parentRunId"

_PLAIN = re.compile(r"\w([\w .-]{0,98}\w)?")


def key_part(name: str) -> str:
    """`name` as one part of a key. An awkward name is simplified, and a hash keeps it apart."""
    if _PLAIN.fullmatch(name):
        return name
    simple = re.sub(r"\W+", "_", name).strip("_")[:60]
    return f"{simple}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def round_metrics(record: RoundRecord, labels: tuple[str, ...]) -> dict[str, float]:
    metrics = round_figures(record)
    if record.scores:
        metrics |= score_metrics(record.scores, labels)
    for name, site in record.sites.items():
        metrics |= {f"site/{key_part(name)}/{k}": value for k, value in site_figures(site).items()}
    return {key: value for key, value in metrics.items() if value is not None}


def score_metrics(scores: Scores, labels: tuple[str, ...], prefix: str = "") -> dict[str, float]:
    """Each with the ends of its interval. One that is unknown is NaN, except for accuracy."""
    named: dict[str, Estimate | None] = {
        metric: scores.estimate(metric) for metric in METRIC_TITLES
    }
    named["loss"] = scores.loss_estimate
    for kind in ("recall", "precision"):
        by_label = zip(labels, scores.by_class(kind), strict=False)
        named |= {f"{kind}/{key_part(label)}": estimate for label, estimate in by_label}
    written = scores.model_dump(include={"bleu", "rouge_l"}, exclude_none=True)
    metrics = {prefix + name: value for name, value in written.items()}
    for name, estimate in named.items():
        if estimate:
            score, slash, label = name.partition("/")
            value = estimate.value if name == "accuracy" else estimate.figure
            for end, figure in (("", value), ("_low", estimate.low), ("_high", estimate.high)):
                metrics[f"{prefix}{score}{end}{slash}{label}"] = figure
    return metrics


def round_folder(round: int) -> str:
    return f"rounds/{round:03}"
