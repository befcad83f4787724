"""Keeps a benchmark's runs out of the user's own stores and ledger."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

_SHARED_STORES = (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_REGISTRY_URI",
    "FEDML_OPS_LEDGER_URL",
    "FEDML_OPS_STUDY_URL",
)


@contextmanager
def scratch_homes(parent: str | None = None) -> Iterator[Path]:
    """A temporary folder that holds both homes, for this process and those that it starts."""
    with tempfile.TemporaryDirectory(dir=parent) as folder, mock.patch.dict(os.environ):
        for name in _SHARED_STORES:
            os.environ.pop(name, None)
        os.environ.update(FEDML_OPS_HOME=f"{folder}/mlruns", FEDML_OPS_SITE_HOME=f"{folder}/site")
        yield Path(folder)
