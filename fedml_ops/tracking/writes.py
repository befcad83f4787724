"""The writes that a run makes to MLflow, as values that can wait on disk."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from fedml_ops.tracking import logged_models


@dataclass(frozen=True)
class Write:
    """Making one twice leaves the same run as making it once."""

    run_id: str
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    step: int = 0
    timestamp: int = 0
    """In milliseconds."""
    files: dict[str, bytes] = field(default_factory=dict)
    folder: str | None = None
    status: str | None = None
    """Ends the run."""
    is_adapter: bool = False
    """`files` are the run's result, of round `step`, and become a logged model."""

    def make(self, client: MlflowClient) -> None:
        if self.metrics or self.params or self.tags:
            client.log_batch(
                self.run_id,
                [Metric(k, value, self.timestamp, self.step) for k, value in self.metrics.items()],
                [Param(*pair) for pair in self.params.items()],
                [RunTag(*pair) for pair in self.tags.items()],
            )
        if self.files:
            with _staged(self.files, self.timestamp) as folder:
                if self.is_adapter:
                    logged_models.log_adapter(client, self.run_id, folder, self.step)
                else:
                    client.log_artifacts(self.run_id, folder, self.folder)
        if self.status in ("FAILED", "KILLED"):
            logged_models.drop_unfinished(client, self.run_id)
        if self.status:
            client.set_terminated(self.run_id, self.status, self.timestamp or None)

    def __str__(self) -> str:
        largest = max(self.files, key=lambda name: len(self.files[name]), default=None)
        what = Path(self.folder or "", largest).as_posix() if largest else "a batch of metrics"
        return f"{what} of run {self.run_id}"


def is_too_large(error: BaseException) -> bool:
    """MLflow passes a proxy's status on in words alone, and S3 has a name for it."""
    return bool(re.search(r"413 Client Error|error code 413|\(413\)|EntityTooLarge", str(error)))


@contextmanager
def _staged(files: Mapping[str, bytes], timestamp: int) -> Iterator[str]:
    """A local store keeps each file's time, so that is set to the write's."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            if timestamp:
                os.utime(path, (timestamp / 1000,) * 2)
        yield folder
