"""MLflow's names for what a run logs. Outside scripts rely on them."""

import hashlib
import re

from fedml_ops.coordinator.events import RoundRecord, round_figures, site_figures
from fedml_ops.protocol.scores import Scores
from fedml_ops.tasks import all_metrics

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
    metrics: dict[str, float] = {}
    for name, metric in all_metrics().items():
        if estimate := scores.get(name):
            metrics |= {name: estimate.value} if metric.public_only else estimate.columns(name)
    for kind in scores.by_class:
        for label, estimate in scores.of_classes(kind, labels).items():
            metrics |= estimate.columns(f"{kind}/{key_part(label)}")
    return {prefix + name: value for name, value in metrics.items()}


def round_folder(round: int) -> str:
    return f"rounds/{round:03}"
