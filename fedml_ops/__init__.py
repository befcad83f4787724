"""Federated LoRA fine-tuning with differential privacy.

`__init__.pyi` lists the public API, and every submodule is internal. The names are imported on
first use, so that the command line starts quickly.
"""

import os

import lazy_loader

_LIBRARY_DEFAULTS = {
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # Each micro-batch has its own shape. oneDNN's usual 1,024 kept kernels would take 500 MB.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32",
    "LRU_CACHE_CAPACITY": "32",
}
for _variable, _value in _LIBRARY_DEFAULTS.items():
    os.environ.setdefault(_variable, _value)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
