"""Runs a packaged model. A copy of this package travels inside every model, as its MLflow loader.

It therefore imports nothing else of fedml_ops, and only by relative names. The int8 form needs only
numpy, tokenizers and onnxruntime.
"""

from pathlib import Path

from .manifest import read_manifest
from .runtime import Predictor
from .writer import Writer

__all__ = ["Predictor", "Writer", "load"]


def load(folder: Path | str, base_model: str | None = None) -> Predictor | Writer:
    is_causal = read_manifest(Path(folder))["head"] == "causal"
    return (Writer if is_causal else Predictor)(folder, base_model)


def _load_pyfunc(path: str) -> Predictor | Writer:
    return load(path)
