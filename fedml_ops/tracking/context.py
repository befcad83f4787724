"""Who starts a run and from where, and the experiment and parent that they set in MLflow."""

import getpass
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

import mlflow

from fedml_ops.config.settings import Settings
from fedml_ops.errors import InputError
from fedml_ops.tracking.names import PARENT
from fedml_ops.tracking.store import Store, database_file, tracking_uri


def provenance() -> dict[str, str]:
    is_notebook = "ipykernel" in sys.modules
    program = os.environ.get("JPY_SESSION_NAME", "notebook") if is_notebook else sys.argv[0]
    tags = {
        "mlflow.source.name": Path(program).name.replace("__main__.py", "fedml-ops"),
        "mlflow.source.type": "NOTEBOOK" if is_notebook else "LOCAL",
    }
    with suppress(KeyError, OSError):  # A container's user may have no name.
        tags["mlflow.user"] = os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    return tags


def active_experiment(settings: Settings) -> str | None:
    """That of the active run, or of `mlflow.set_experiment` or its environment variables.

    Unless told otherwise, MLflow keeps those in a store of its own, and this process moves to it.
    """
    parent = mlflow.active_run()
    id = parent.info.experiment_id if parent else os.environ.get("MLFLOW_EXPERIMENT_ID")
    if not id:
        return os.environ.get("MLFLOW_EXPERIMENT_NAME")
    theirs = (
        None if "MLFLOW_TRACKING_URI" in os.environ else database_file(mlflow.get_tracking_uri())
    )
    if theirs and theirs.exists() and theirs != database_file(tracking_uri(settings)):
        os.environ["MLFLOW_TRACKING_URI"] = uri = mlflow.get_tracking_uri()
        logging.getLogger(__name__).warning(
            f"Your active MLflow experiment is in {uri}, so this process now tracks there. Other "
            "processes find its runs with MLFLOW_TRACKING_URI set to that."
        )
    try:
        return str(Store(settings).client.get_experiment(id).name)
    except mlflow.MlflowException:
        raise InputError(
            f"The store has no experiment {id}, which is the active one. Call "
            "mlflow.set_experiment again, unset MLFLOW_EXPERIMENT_ID, or give the pipeline a "
            "`name`."
        ) from None


def parent_tags(store: Store, experiment_id: str) -> dict[str, str]:
    """Those that nest a run under the active one, if that is in the same store and experiment."""
    active = mlflow.active_run()
    parent = store.find_run(active.info.run_id) if active else None
    is_here = parent is not None and parent.info.experiment_id == experiment_id
    return {PARENT: parent.info.run_id} if parent and is_here else {}
