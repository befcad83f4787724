"""Fetches a tracked run's artifacts. Nothing that is read here is believed yet."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mlflow.entities import Run
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from fedml_ops.tracking import privacy_record
from fedml_ops.tracking.privacy_record import PrivacyRecord
from fedml_ops.tracking.store import Store


@dataclass(frozen=True)
class StoredRun:
    store: Store
    id: str
    name: str
    status: str
    artifact_uri: str
    experiment_id: str

    @classmethod
    def of(cls, store: Store, run: Run) -> "StoredRun":
        info = run.info
        return cls(
            store,
            info.run_id,
            info.run_name or "",
            info.status,
            info.artifact_uri,
            info.experiment_id,
        )

    @cached_property
    def _artifacts(self) -> ArtifactRepository:
        """The client's methods would read the whole run again, twice for every file."""
        return get_artifact_repository(self.artifact_uri, tracking_uri=self.store.uri)

    def listing(self, folder: str | None = None) -> set[str]:
        with self.store.explaining_faults():
            return {entry.path for entry in self._artifacts.list_artifacts(folder)}

    def file(self, path: str) -> bytes | None:
        with self._fetched(path) as local:
            return local.read_bytes() if local.is_file() else None

    def adapter(self, path: str) -> dict[str, bytes]:
        with self._fetched(path) as local:
            paths = sorted(path for path in local.rglob("*") if path.is_file())
            return {path.relative_to(local).as_posix(): path.read_bytes() for path in paths}

    def privacy_record(self) -> PrivacyRecord | None:
        """None if it is damaged, or the run died before it had one."""
        try:
            return PrivacyRecord.model_validate_json(self.file(privacy_record.FILE) or b"")
        except ValueError:
            return None

    @contextmanager
    def _fetched(self, path: str) -> Iterator[Path]:
        """A copy of a file or folder; an empty folder if there is none."""
        with tempfile.TemporaryDirectory() as scratch, self.store.explaining_faults():
            local = scratch
            if path in self.listing(path.rpartition("/")[0] or None):
                local = self._artifacts.download_artifacts(path, scratch)
            yield Path(local)
