"""One MLflow run, written through an explicit client so that parallel runs cannot mix."""

import json
import os
import time
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Self

from mlflow.exceptions import MlflowException

from fedml_ops import process
from fedml_ops.errors import FedmlOpsError
from fedml_ops.tracking.names import FORMAT_VERSION, TAG, key_part
from fedml_ops.tracking.outbox import Outbox, deliver_leftovers
from fedml_ops.tracking.store import Store, without_password
from fedml_ops.tracking.writes import Write

_LONGEST_PARAM = 6000


class TrackedRun:
    """A context that ends the run as FINISHED, FAILED, or KILLED by an interrupt.

    An error's text may concern a record, so only its type is logged.
    """

    _outbox: Outbox | None = None

    def __init__(
        self,
        store: Store,
        experiment: str,
        *,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._store, self._client = store, store.client
        experiment_id = store.experiment_id(experiment)
        own = {"format_version": FORMAT_VERSION, **_this_process()}
        tags = {f"{TAG}{key}": str(value) for key, value in own.items()} | dict(tags or {})
        with store.explaining_faults():
            _catch_up(store)
            self._end_dead_runs(experiment_id)
            run = self._client.create_run(experiment_id, run_name=name, tags=tags)
        self.id: str = run.info.run_id

    @classmethod
    def resume(cls, store: Store, run_id: str) -> Self | None:
        """Sets an earlier run going again. None if the store lacks it, or has deleted it."""
        with store.explaining_faults():
            _catch_up(store)
            try:
                found = store.client.get_run(run_id)
            except MlflowException as error:
                if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                    return None
                raise
            if found.info.lifecycle_stage == "deleted":
                return None
            run = cls.__new__(cls)
            run._store, run._client, run.id = store, store.client, run_id
            if found.data.tags.get(f"{TAG}host"):
                run.log_tags(_this_process() | {"resumed_at": time.time()})
            if f"{TAG}error" in found.data.tags:
                store.client.delete_tag(run_id, f"{TAG}error")
            store.client.update_run(run_id, "RUNNING")
        return run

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
            self._write(Write(self.id, tags=tags, status=status, timestamp=_milliseconds()))
        finally:
            outbox, self._outbox = self._outbox, None
            is_delivered = outbox is None or outbox.close(0 if kind else self._store.patience)
        if outbox and not is_delivered and kind is None:
            raise FedmlOpsError(
                f"Training is over, but the MLflow store {without_password(self._store.uri)} is "
                f"still down. What it lacks of run {self.id} waits in {outbox.folder}, and the "
                "next run that reaches it from here delivers that."
            )

    def outlast_outages(self, warn: Callable[[str], None]) -> None:
        """From now on, what the server cannot take waits on disk until it can."""
        warning = "The MLflow server does not answer. What it misses is kept, and sent later."
        if self._store.outboxes and not self._outbox:
            with self._store.explaining_faults():
                self._outbox = Outbox(self._client, self._store.outboxes, lambda: warn(warning))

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
        self._write(Write(self.id, metrics=values, step=step, timestamp=_milliseconds(at)))

    def log_files(self, files: Mapping[str, bytes], folder: str | None = None) -> None:
        """Stores artifacts, by their paths within `folder`."""
        self._write(Write(self.id, files=dict(files), folder=folder))

    def _write(self, write: Write) -> None:
        with self._store.explaining_faults():
            if self._outbox:
                self._outbox.post(write)
            else:
                write.make(self._client)

    def _end_dead_runs(self, experiment_id: str) -> None:
        """A process that is killed outright cannot end its run, so the next on its host does."""
        for run in self._client.search_runs([experiment_id], "attributes.status = 'RUNNING'"):
            host, pid = (run.data.tags.get(f"{TAG}{key}", "") for key in ("host", "pid"))
            is_ours = host == process.host() and pid.isdigit()
            since = float(run.data.tags.get(f"{TAG}resumed_at", run.info.start_time / 1000))
            if is_ours and not process.has_run_since(int(pid), since):
                self._client.set_terminated(run.info.run_id, "KILLED")


def _this_process() -> dict[str, object]:
    return {"host": process.host(), "pid": os.getpid()}


def _milliseconds(at: float | None = None) -> int:
    return int(1000 * (at or time.time()))


def _catch_up(store: Store) -> None:
    if store.outboxes:
        deliver_leftovers(store.client, store.outboxes)
