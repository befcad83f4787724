"""Federated LoRA fine-tuning with differential privacy.

The names in `__all__` are the public API; every submodule is internal. They are imported on first
use, so that the command line starts quickly.
"""

import importlib
import os
from typing import TYPE_CHECKING

from fedml_ops.errors import FedmlOpsError, InputError, RefusedError

for _switch in ("MLFLOW_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ.setdefault(_switch, "true")

if TYPE_CHECKING:
    from fedml_ops.privacy.ledger import Statement
    from fedml_ops.schema.listener import RunListener
    from fedml_ops.schema.results import RoundRecord, RunPlan, RunResult
    from fedml_ops.workflows.budgets import budget, set_budget
    from fedml_ops.workflows.examples import init
    from fedml_ops.workflows.run import dry_run, run
    from fedml_ops.workflows.ui import ui

__all__ = [
    "FedmlOpsError",
    "InputError",
    "RefusedError",
    "RoundRecord",
    "RunListener",
    "RunPlan",
    "RunResult",
    "Statement",
    "budget",
    "dry_run",
    "init",
    "run",
    "set_budget",
    "ui",
]

_HOMES = {
    "privacy.ledger": ("Statement",),
    "schema.listener": ("RunListener",),
    "schema.results": ("RoundRecord", "RunPlan", "RunResult"),
    "workflows.budgets": ("budget", "set_budget"),
    "workflows.examples": ("init",),
    "workflows.run": ("dry_run", "run"),
    "workflows.ui": ("ui",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
