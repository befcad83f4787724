"""What a packaged model says of itself, and the check that it answers as it did in training."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .networks import MANIFEST, ModelError

FORMAT_VERSION, CLASSIFIER_FORMAT = 4, 3
"""Programs import a loader by its format, so a classifier keeps the earliest that can hold it."""

_EARLIER_PROBLEM_TYPES = {
    "classify": "single_label_classification",
    "multilabel": "multi_label_classification",
    "generate": "text_generation",
}
"""Before release 0.4.0, a manifest named only its task."""


class OtherOutputsError(ModelError):
    """It loads, but does not answer as it did in training."""


def read_manifest(folder: Path, base_model: str | None = None) -> dict[str, Any]:
    """`base_model` says where the adapter form's base model is, if it has moved."""
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
    if manifest["format_version"] > FORMAT_VERSION:
        raise ModelError("The model was packaged by a later release. Upgrade fedml-ops.")
    manifest.setdefault("task", "classify")
    if "problem_type" not in manifest:
        manifest["problem_type"] = _EARLIER_PROBLEM_TYPES[manifest["task"]]
    manifest["base_model"]["name"] = base_model or manifest["base_model"]["name"]
    return manifest


def agree(logits: Any, others: Any) -> bool:
    """To well within what rounding on other hardware explains."""
    is_alike = np.shape(logits) == np.shape(others)
    return is_alike and bool(np.allclose(logits, others, rtol=0.01, atol=0.01))


def check_probe(manifest: dict[str, Any], logits: Callable[[Any], Any]) -> None:
    # int8 rounds on purpose. The network that it was made from was checked.
    probe = manifest.get("probe") if manifest["form"] != "int8" else None
    if probe and not agree(logits(probe["texts"]), probe["logits"]):
        raise OtherOutputsError(
            "The model does not give the outputs that its sites recorded in training. Install "
            "the versions in its requirements.txt, and restore its base model."
        )
