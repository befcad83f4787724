"""Federated LoRA fine-tuning with differential privacy.

The names in `__all__` are the public API; every submodule is internal. They are imported on first
use, so that the command line starts quickly.
"""

import importlib
import os
from typing import TYPE_CHECKING

from fedml_ops.errors import FedmlOpsError, InputError, RefusedError

_NO_TELEMETRY = {
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
}
for _switch, _value in _NO_TELEMETRY.items():
    os.environ.setdefault(_switch, _value)
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")

if TYPE_CHECKING:
    from fedml_ops.privacy.ledger import Statement
    from fedml_ops.privacy.ledger.recovery import Repair
    from fedml_ops.registry.exporting import export
    from fedml_ops.registry.keys import site_keys
    from fedml_ops.registry.prediction import Predictions, predict
    from fedml_ops.registry.promotion import rollback
    from fedml_ops.registry.registration import register
    from fedml_ops.registry.verification import verify
    from fedml_ops.schema.audit import AuditResult
    from fedml_ops.schema.certificate import Certificate, Promotion, Registration, Verification
    from fedml_ops.schema.checkup import Checkup
    from fedml_ops.schema.comparison import Comparison, RepeatedRuns
    from fedml_ops.schema.listener import RunListener
    from fedml_ops.schema.proposal import Proposal
    from fedml_ops.schema.reading import Reading
    from fedml_ops.schema.results import RoundRecord, RunPlan, RunResult
    from fedml_ops.schema.search_results import SearchListener, SearchPlan, SearchResult, Trial
    from fedml_ops.search.api import plan_search, run_search
    from fedml_ops.workflows.audit import audit
    from fedml_ops.workflows.budgets import budget, set_budget
    from fedml_ops.workflows.check import check
    from fedml_ops.workflows.compare import compare
    from fedml_ops.workflows.deployment import make_credentials, serve_link, serve_site
    from fedml_ops.workflows.doctor import doctor
    from fedml_ops.workflows.examples import init
    from fedml_ops.workflows.plan import plan
    from fedml_ops.workflows.recovery import back_up_ledger, repair_ledger
    from fedml_ops.workflows.repeats import run_repeats
    from fedml_ops.workflows.run import dry_run, resume, run
    from fedml_ops.workflows.ui import ui

__all__ = [
    "AuditResult",
    "Certificate",
    "Checkup",
    "Comparison",
    "FedmlOpsError",
    "InputError",
    "Predictions",
    "Promotion",
    "Proposal",
    "Reading",
    "RefusedError",
    "Registration",
    "Repair",
    "RepeatedRuns",
    "RoundRecord",
    "RunListener",
    "RunPlan",
    "RunResult",
    "SearchListener",
    "SearchPlan",
    "SearchResult",
    "Statement",
    "Trial",
    "Verification",
    "audit",
    "back_up_ledger",
    "budget",
    "check",
    "compare",
    "doctor",
    "dry_run",
    "export",
    "init",
    "make_credentials",
    "plan",
    "plan_search",
    "predict",
    "register",
    "repair_ledger",
    "resume",
    "rollback",
    "run",
    "run_repeats",
    "run_search",
    "serve_link",
    "serve_site",
    "set_budget",
    "site_keys",
    "ui",
    "verify",
]

_HOMES = {
    "privacy.ledger": ("Statement",),
    "privacy.ledger.recovery": ("Repair",),
    "registry.exporting": ("export",),
    "registry.keys": ("site_keys",),
    "registry.prediction": ("Predictions", "predict"),
    "registry.promotion": ("rollback",),
    "registry.registration": ("register",),
    "registry.verification": ("verify",),
    "schema.certificate": ("Certificate", "Promotion", "Registration", "Verification"),
    "schema.checkup": ("Checkup",),
    "schema.comparison": ("Comparison", "RepeatedRuns"),
    "schema.audit": ("AuditResult",),
    "schema.listener": ("RunListener",),
    "schema.proposal": ("Proposal",),
    "schema.reading": ("Reading",),
    "schema.results": ("RoundRecord", "RunPlan", "RunResult"),
    "schema.search_results": ("SearchListener", "SearchPlan", "SearchResult", "Trial"),
    "search.api": ("plan_search", "run_search"),
    "workflows.audit": ("audit",),
    "workflows.budgets": ("budget", "set_budget"),
    "workflows.check": ("check",),
    "workflows.compare": ("compare",),
    "workflows.deployment": ("make_credentials", "serve_link", "serve_site"),
    "workflows.doctor": ("doctor",),
    "workflows.examples": ("init",),
    "workflows.recovery": ("back_up_ledger", "repair_ledger"),
    "workflows.repeats": ("run_repeats",),
    "workflows.plan": ("plan",),
    "workflows.run": ("dry_run", "resume", "run"),
    "workflows.ui": ("ui",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
