"""The MLflow store: SQLite under `FEDML_OPS_HOME`, unless `MLFLOW_TRACKING_URI` names another."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from fedml_ops.config.settings import Settings
from fedml_ops.errors import FedmlOpsError, InputError, cause_of


def tracking_uri(settings: Settings) -> str:
    database = settings.home / "mlflow.db"
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{quote(database.as_posix(), '/: ')}"


def exists(settings: Settings) -> bool:
    """Whether there is a store to read, which opening one would create."""
    is_named = bool(os.environ.get("MLFLOW_TRACKING_URI"))
    return is_named or (settings.home / "mlflow.db").exists()


def without_password(text: str) -> str:
    return re.sub(r"(://[^:/@\s]*):[^@\s]*@", r"\1:***@", text)


class Store:
    """Any number of processes may open one store at once, even a new one."""

    def __init__(self, settings: Settings) -> None:
        self.uri = tracking_uri(settings)
        self._home = settings.home
        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.WARNING)
        # It would print a traceback for each fault that `explaining_faults` explains.
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
        self.patience = settings.tracking_patience
        # By default MLflow takes four minutes to find that a server is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        with self.explaining_faults(), self._lock():
            self.client = MlflowClient(self.uri)

    @property
    def outboxes(self) -> Path | None:
        """Where writes wait while the store is down. A SQLite file never is."""
        if self.uri.startswith("sqlite:"):
            return None
        name = hashlib.sha256(without_password(self.uri).encode()).hexdigest()[:16]
        return self._home / "outbox" / name

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http", "databricks"))

    def experiment_id(self, name: str) -> str:
        """The experiment of that name, created if need be."""
        with self.explaining_faults(), self._lock():
            experiment = self.client.get_experiment_by_name(name)
            if experiment is None:
                artifacts = None if self.is_server else (self._home / "artifacts").as_uri()
                try:
                    return self.client.create_experiment(name, artifacts)
                except MlflowException:  # Another machine may have been quicker.
                    if (experiment := self.client.get_experiment_by_name(name)) is None:
                        raise
        if experiment.lifecycle_stage == "deleted":
            raise InputError(
                f"The MLflow experiment {name!r} was deleted. Choose another `name`, or restore "
                f"it: mlflow experiments restore --experiment-id {experiment.experiment_id}"
            )
        return str(experiment.experiment_id)

    @contextmanager
    def explaining_faults(self) -> Iterator[None]:
        """Turns the many errors of MLflow's databases, servers and artifact stores into ours."""
        try:
            yield
        except FedmlOpsError:
            raise
        except Exception as error:
            raise FedmlOpsError(
                without_password(
                    f"The MLflow store {self.uri} cannot be used: {cause_of(error)}. Check "
                    "FEDML_OPS_HOME or MLFLOW_TRACKING_URI, and free space; for artifacts on S3, "
                    "also MLFLOW_S3_ENDPOINT_URL and the AWS_ credentials on this machine."
                )
            ) from error

    def _lock(self) -> FileLock:
        """Two processes that create MLflow's tables together corrupt them."""
        is_file = self.uri.startswith("sqlite:///") and "MLFLOW_TRACKING_URI" in os.environ
        folder = Path(self.uri.removeprefix("sqlite:///")).parent if is_file else self._home
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / ".mlflow.lock")
