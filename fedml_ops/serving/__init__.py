"""Runs a packaged model. A copy of this package travels inside every model, as its MLflow loader.

It therefore imports nothing else of fedml_ops, and only by relative names. The int8 form needs only
numpy, tokenizers and onnxruntime.
"""

from .runtime import Predictor, _load_pyfunc

__all__ = ["Predictor", "_load_pyfunc"]
