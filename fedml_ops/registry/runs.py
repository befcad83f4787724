"""Finds tracked runs and fetches their artifacts. Nothing that is read here is believed yet."""

import difflib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from fedml_ops.errors import InputError
from fedml_ops.registry.files import read_adapter
from fedml_ops.tracking.keys import TAG
from fedml_ops.tracking.store import Store

_STUDY = f"{TAG}study"


@dataclass(frozen=True)
class StoredRun:
    store: Store
    id: str
    name: str
    status: str
    artifact_uri: str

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
            return read_adapter(local)

    @contextmanager
    def _fetched(self, path: str) -> Iterator[Path]:
        """A copy of a file or folder; an empty folder if there is none."""
        with tempfile.TemporaryDirectory() as scratch, self.store.explaining_faults():
            local = scratch
            if path in self.listing(path.rpartition("/")[0] or None):
                local = self._artifacts.download_artifacts(path, scratch)
            yield Path(local)


def find_runs(
    store: Store,
    *,
    experiment: str | None = None,
    study: str | None = None,
    run_id: str | None = None,
) -> list[StoredRun]:
    """The runs of whichever is given, oldest first. Deleted runs are left out.

    Raises:
        InputError: There are none.
    """
    with store.explaining_faults():
        if run_id is not None:
            runs = [_run(store, run_id)]
        elif study is not None:
            runs = _study(store, study)
        else:
            runs = _experiment(store, str(experiment))
    return _stored(store, runs)


def every_run(store: Store) -> list[StoredRun]:
    """Oldest first, the deleted ones too."""
    with store.explaining_faults():
        experiments = list(_experiments(store, ViewType.ALL).values())
        return _stored(store, _search(store, experiments, "", ViewType.ALL))


def _stored(store: Store, runs: list[Run]) -> list[StoredRun]:
    return [
        StoredRun(store, info.run_id, info.run_name or "", info.status, info.artifact_uri)
        for info in sorted((run.info for run in runs), key=lambda info: info.start_time or 0)
    ]


def _run(store: Store, run_id: str) -> Run:
    try:
        run = store.client.get_run(run_id)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        raise InputError(f"There is no run {run_id!r}. Give all 32 characters of its id.") from None
    if run.info.lifecycle_stage == "deleted":
        raise InputError(f"Run {run_id} was deleted: mlflow runs restore --run-id {run_id}")
    return run


def _experiment(store: Store, name: str) -> list[Run]:
    experiments = _experiments(store)
    if name not in experiments:
        raise InputError(f"There is no experiment {name!r}. {_hint(name, set(experiments))}")
    if not (runs := _search(store, [experiments[name]], "")):
        raise InputError(f"The experiment {name!r} has no runs. Start one with `fedml-ops run`.")
    return runs


def _study(store: Store, name: str) -> list[Run]:
    # MLflow's filters cannot quote every name, so the names are compared here.
    tagged = _search(store, list(_experiments(store).values()), f"tags.`{_STUDY}` LIKE '%'")
    if runs := [run for run in tagged if run.data.tags[_STUDY] == name]:
        return runs
    studies = {run.data.tags[_STUDY] for run in tagged}
    raise InputError(f"There are no runs of a study {name!r}. {_hint(name, studies)}")


def _experiments(store: Store, view: int = ViewType.ACTIVE_ONLY) -> dict[str, str]:
    found: dict[str, str] = {}
    token = None
    while True:
        page = store.client.search_experiments(view, page_token=token)
        found |= {experiment.name: experiment.experiment_id for experiment in page}
        if not (token := page.token):
            return found


def _search(
    store: Store, experiment_ids: list[str], condition: str, view: int = ViewType.ACTIVE_ONLY
) -> list[Run]:
    runs: list[Run] = []
    token = None
    while True:
        page = store.client.search_runs(experiment_ids, condition, view, page_token=token)
        runs += page
        if not (token := page.token):
            return runs


def _hint(name: str, known: set[str]) -> str:
    if close := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return "`fedml-ops ui` shows the store; check FEDML_OPS_HOME or MLFLOW_TRACKING_URI."
