"""One MLflow run, written through an explicit client so that parallel runs cannot mix."""

import getpass
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import mlflow
from mlflow.entities import DatasetInput, Run
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_ARTIFACTS

from fedml_ops.common import process
from fedml_ops.common.errors import FedmlOpsError, InputError, without_secrets
from fedml_ops.config.settings import Settings
from fedml_ops.reporting import figures
from fedml_ops.tracking import links, logged_models, privacy_record
from fedml_ops.tracking.lookup import end_dead_runs, this_process
from fedml_ops.tracking.names import DESCRIPTION, FORMAT_VERSION, PARENT, TAG, key_part
from fedml_ops.tracking.outbox import Outbox, Write
from fedml_ops.tracking.privacy_record import PrivacyRecord
from fedml_ops.tracking.store import Store, database_file, tracking_uri

_LONGEST_PARAM = 6000
_TRIAL_UPLOAD = "upload-test.bin"


class TrackedRun:
    """A context that ends the run as FINISHED, FAILED, or KILLED by an interrupt.

    An error's text may concern a record, so only its type is logged.
    """

    _outbox: Outbox | None = None
    clock: float | None = None
    """If set, the time that every write carries. The real one would show how long records are."""

    def __init__(self, store: Store, run: Run) -> None:
        self.store, self._client = store, store.client
        self.id: str = run.info.run_id
        self.experiment_id: str = run.info.experiment_id
        self.name: str = run.info.run_name or self.id[:8]

    @classmethod
    def start(
        cls,
        store: Store,
        experiment: str,
        *,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
        description: str | None = None,
    ) -> Self:
        """A new run. `description` is for its experiment."""
        store.require_usable()
        experiment_id = store.experiment_id(experiment, description)
        own = {"format_version": FORMAT_VERSION, **this_process()}
        tags = {f"{TAG}{key}": str(value) for key, value in own.items()} | dict(tags or {})
        store.catch_up()
        end_dead_runs(store)
        with store.explaining_faults():
            run = store.client.create_run(experiment_id, run_name=name, tags=provenance() | tags)
        return cls(store, run)

    @classmethod
    def resume(cls, store: Store, run_id: str) -> Self | None:
        """Sets an earlier run going again. None if the store lacks it, or has deleted it."""
        store.catch_up()
        if (found := store.find_run(run_id)) is None or found.info.lifecycle_stage == "deleted":
            return None
        run = cls(store, found)
        run.log_tags(this_process() | {"resumed_at": time.time()})
        with store.explaining_faults():
            if f"{TAG}error" in found.data.tags:
                store.client.delete_tag(run_id, f"{TAG}error")
            store.client.update_run(run_id, "RUNNING")
        return run

    def path(self, artifact: str = "") -> str:
        """Of its page in MLflow's UI, or of an artifact's."""
        return links.run(self.experiment_id, self.id, artifact)

    @property
    def url(self) -> str:
        return links.url(self.store, self.path())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        tags, status = {}, "FINISHED"
        if kind is not None:
            tags[f"{TAG}error"] = kind.__name__
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
        try:
            self._write(Write(self.id, tags=tags, status=status))
        finally:
            outbox, self._outbox = self._outbox, None
            is_delivered = outbox is None or outbox.close(
                0 if kind else self.store.settings.tracking_patience
            )
        if outbox and not is_delivered and kind is None:
            raise FedmlOpsError(
                f"Training is over, but the MLflow store {without_secrets(self.store.uri)} is "
                f"still down. What it lacks of run {self.id} waits in {outbox.folder}, and the "
                "next run that reaches it from here delivers that."
            )

    def try_upload(self, size: int) -> None:
        """Raises `FedmlOpsError` unless the store takes a file of `size` bytes."""
        if not self.store.outboxes:
            return
        self.log_files({_TRIAL_UPLOAD: bytes(size)})
        with suppress(Exception):  # This user may not be allowed to delete.
            uri = self._client.get_run(self.id).info.artifact_uri
            get_artifact_repository(uri, self.store.uri).delete_artifacts(_TRIAL_UPLOAD)

    def outlast_outages(self, warn: Callable[[str], None]) -> None:
        """From now on, what the server cannot take waits on disk until it can."""
        if self.store.outboxes and not self._outbox:
            with self.store.explaining_faults():
                self._outbox = Outbox(self._client, self.store.outboxes, warn)

    def describe(self, description: str) -> None:
        self._write(Write(self.id, tags={DESCRIPTION: description}))

    def log_inputs(self, inputs: Sequence[DatasetInput]) -> None:
        """It does not outlast an outage."""
        self.store.write_shared(lambda: self._client.log_inputs(self.id, inputs))

    def log_params(self, params: Mapping[str, Any]) -> None:
        def text(value: Any) -> str:
            plain = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
            return plain[:_LONGEST_PARAM]

        named = {".".join(map(key_part, k.split("."))): text(v) for k, v in params.items()}
        self._write(Write(self.id, params=named))

    def log_tags(self, tags: Mapping[str, Any]) -> None:
        """Sets tags under our prefix."""
        self._write(Write(self.id, tags={f"{TAG}{key}": str(v) for key, v in tags.items()}))

    def log_metrics(
        self, metrics: Mapping[str, float], step: int = 0, at: float | None = None
    ) -> None:
        """Metrics that are logged again with the same time `at` are stored once."""
        values = {key: float(value) for key, value in metrics.items()}
        self._write(Write(self.id, metrics=values, step=step), at)

    def log_files(self, files: Mapping[str, bytes], folder: str | None = None) -> None:
        """Stores artifacts, by their paths within `folder`."""
        self._write(Write(self.id, files=dict(files), folder=folder))

    def log_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """As `mlflow.log_table`, so that the UI shows it as one. A run can have only one."""
        table = {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]}
        listed = {MLFLOW_LOGGED_ARTIFACTS: json.dumps([{"path": name, "type": "table"}])}
        self._write(Write(self.id, tags=listed, files={name: json.dumps(table).encode()}))

    def log_spending(self, record: PrivacyRecord) -> None:
        """Records what was charged, whether or not the run finished."""
        self.log_files({privacy_record.FILE: record.model_dump_json(indent=1).encode()})
        if record.sites:
            self.log_metrics({"total_epsilon": record.total.epsilon})
            kind = "certified" if record.total.certified else "estimate"
            self.log_tags({"total_epsilon_is": kind, "total_epsilon_at": self.moment})

    def begin_adapter(self) -> None:
        """It does not outlast an outage."""
        with self.store.explaining_faults():
            logged_models.begin_adapter(self._client, self.id)

    def log_adapter(self, files: Mapping[str, bytes], round: int) -> None:
        """Makes a logged model of the result, with the metrics that the run has by now."""
        self._write(Write(self.id, files=dict(files), step=round, is_adapter=True))

    @property
    def moment(self) -> str:
        return figures.moment(datetime.fromtimestamp(self.clock or time.time(), UTC))

    def _write(self, write: Write, at: float | None = None) -> None:
        write = replace(write, timestamp=int(1000 * (at or self.clock or time.time())))
        with self.store.explaining_faults():
            if self._outbox:
                self._outbox.post(write)
            else:
                with process.uninterrupted():
                    write.make(self._client)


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
