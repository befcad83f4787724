"""One MLflow run, written through an explicit client so that parallel runs cannot mix."""

import json
import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from fedml_ops import process
from fedml_ops.tracking.keys import FORMAT_VERSION, TAG, key_part
from fedml_ops.tracking.store import Store

_LONGEST_PARAM = 6000


class TrackedRun:
    """A context that ends the run as FINISHED, FAILED, or KILLED by an interrupt.

    An error's text may concern a record, so only its type is logged.
    """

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
        own = {"format_version": FORMAT_VERSION, "host": process.host(), "pid": os.getpid()}
        tags = {f"{TAG}{key}": str(value) for key, value in own.items()} | dict(tags or {})
        with store.explaining_faults():
            self._end_dead_runs(experiment_id)
            run = self._client.create_run(experiment_id, run_name=name, tags=tags)
        self.id: str = run.info.run_id

    @classmethod
    def resume(cls, store: Store, run_id: str) -> Self | None:
        """Sets an earlier run going again. None if the store lacks it, or has deleted it."""
        with store.explaining_faults():
            try:
                if store.client.get_run(run_id).info.lifecycle_stage == "deleted":
                    return None
            except MlflowException as error:
                if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                    return None
                raise
            store.client.update_run(run_id, "RUNNING")
        run = cls.__new__(cls)
        run._store, run._client, run.id = store, store.client, run_id
        return run

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        with self._store.explaining_faults():
            if kind is None:
                self._client.set_terminated(self.id, "FINISHED")
            else:
                self._client.set_tag(self.id, f"{TAG}error", kind.__name__)
                status = "FAILED" if isinstance(error, Exception) else "KILLED"
                self._client.set_terminated(self.id, status)

    def log_params(self, params: Mapping[str, Any]) -> None:
        def text(value: Any) -> str:
            plain = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
            return plain[:_LONGEST_PARAM]

        entities = [
            Param(".".join(map(key_part, key.split("."))), text(value))
            for key, value in params.items()
        ]
        with self._store.explaining_faults():
            self._client.log_batch(self.id, params=entities)

    def log_tags(self, tags: Mapping[str, Any]) -> None:
        """Sets tags under our prefix."""
        entities = [RunTag(f"{TAG}{key}", str(value)) for key, value in tags.items()]
        with self._store.explaining_faults():
            self._client.log_batch(self.id, tags=entities)

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        now = int(time.time() * 1000)
        entities = [Metric(key, float(value), now, step) for key, value in metrics.items()]
        with self._store.explaining_faults():
            self._client.log_batch(self.id, metrics=entities)

    def log_files(self, files: Mapping[str, bytes], folder: str | None = None) -> None:
        """Stores artifacts, by their paths within `folder`."""
        with self._store.explaining_faults(), tempfile.TemporaryDirectory() as staging:
            for name, content in files.items():
                path = Path(staging, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            self._client.log_artifacts(self.id, staging, folder)

    def _end_dead_runs(self, experiment_id: str) -> None:
        """A process that is killed outright cannot end its run, so the next on its host does."""
        for run in self._client.search_runs([experiment_id], "attributes.status = 'RUNNING'"):
            host, pid = (run.data.tags.get(f"{TAG}{key}", "") for key in ("host", "pid"))
            is_ours = host == process.host() and pid.isdigit()
            if is_ours and not process.has_run_since(int(pid), run.info.start_time / 1000):
                self._client.set_terminated(run.info.run_id, "KILLED")
