"""The writes that a run makes to MLflow, as values that can wait on disk."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag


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

    def make(self, client: MlflowClient) -> None:
        if self.metrics or self.params or self.tags:
            client.log_batch(
                self.run_id,
                [Metric(k, value, self.timestamp, self.step) for k, value in self.metrics.items()],
                [Param(*pair) for pair in self.params.items()],
                [RunTag(*pair) for pair in self.tags.items()],
            )
        if self.files:
            with tempfile.TemporaryDirectory() as staging:
                for name, content in self.files.items():
                    path = Path(staging, name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
                client.log_artifacts(self.run_id, staging, self.folder)
        if self.status:
            client.set_terminated(self.run_id, self.status, self.timestamp)
