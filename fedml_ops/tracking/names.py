"""MLflow's names for what a run logs. Outside scripts rely on them."""

import hashlib
import re

from fedml_ops.coordinator.events import RoundRecord, round_figures, site_figures
from fedml_ops.protocol.reports import Scores

FORMAT_VERSION = 1
TAG = "fedml_ops."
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
    recalls = zip(labels, scores.recall, strict=True)
    return {
        f"{prefix}accuracy": scores.accuracy,
        f"{prefix}macro_f1": scores.macro_f1,
        **{f"{prefix}recall/{key_part(label)}": recall for label, recall in recalls},
    }


def round_folder(round: int) -> str:
    return f"rounds/{round:03}"
