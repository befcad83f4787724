"""MLflow's names for what a run logs. Outside scripts rely on them."""

import hashlib
import re

from fedml_ops.coordinator.events import RoundRecord
from fedml_ops.protocol.reports import Scores

FORMAT_VERSION = 1
TAG = "fedml_ops."

_PLAIN = re.compile(r"\w([\w .-]{0,98}\w)?")


def key_part(name: str) -> str:
    """`name` as one part of a key. An awkward name is simplified, and a hash keeps it apart."""
    if _PLAIN.fullmatch(name):
        return name
    simple = re.sub(r"\W+", "_", name).strip("_")[:60]
    return f"{simple}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def round_metrics(record: RoundRecord, labels: tuple[str, ...]) -> dict[str, float]:
    metrics: dict[str, float | None] = {
        "epsilon": record.epsilon,
        "bytes_up": record.bytes_up,
        "bytes_down": record.bytes_down,
        "round_seconds": record.seconds,
        "peak_memory_mb": record.peak_memory_mb,
        "sites_absent": len(record.absent) or None,
    }
    if record.scores:
        metrics |= score_metrics(record.scores, labels)
        metrics["accuracy_noise"] = record.scores.accuracy_noise
    for name, site in record.sites.items():
        values = {
            "accuracy": site.scores.accuracy if site.scores else None,
            "epsilon": site.epsilon,
            "sigma": site.sigma,
            "bytes_up": site.bytes_up,
            "bytes_down": site.bytes_down,
            "train_seconds": site.train_seconds,
            "latency_ms": site.latency_ms,
            "peak_memory_mb": site.peak_memory_mb,
        }
        metrics |= {f"site/{key_part(name)}/{key}": value for key, value in values.items()}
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
