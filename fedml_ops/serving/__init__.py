"""Runs a packaged model. A copy of this package travels inside every model, as its MLflow loader.

It therefore imports nothing else of fedml_ops, and only by relative names. The int8 form needs only
numpy, tokenizers and onnxruntime.
"""

from pathlib import Path

from .generator import TextGenerator
from .manifest import read_manifest
from .placement import ANYWHERE, Placement
from .runtime import Predictor
from .tagger import Tagger

__all__ = ["Predictor", "Tagger", "TextGenerator", "load"]


def load(
    folder: Path | str, base_model: str | None = None, placement: Placement = ANYWHERE
) -> Predictor | TextGenerator:
    manifest = read_manifest(Path(folder))
    if manifest["head"] == "causal":
        return TextGenerator(folder, base_model, placement)
    kind = Tagger if manifest["long_text"] == "windows" else Predictor
    return kind(folder, base_model, placement)


def _load_pyfunc(path: str) -> Predictor | TextGenerator:
    return load(path)
