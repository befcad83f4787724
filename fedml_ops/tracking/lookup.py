"""Finds runs by what users call them, and fetches their artifacts. Nothing read is believed yet.

A process that is killed outright cannot end its run, so the next on its host to meet it does.
"""

import difflib
import itertools
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from mlflow.entities import Run, ViewType
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.entities import PagedList

from fedml_ops.common.errors import AmbiguousNameError, InputError
from fedml_ops.common.process import Lease
from fedml_ops.tracking import privacy_record
from fedml_ops.tracking.names import PARENT, TAG
from fedml_ops.tracking.privacy_record import PrivacyRecord
from fedml_ops.tracking.store import Store

Item = TypeVar("Item")

_SHORTEST_PREFIX = 6
_STUDY = f"{TAG}study"
RUNNING = "attributes.status = 'RUNNING'"


def named_run(store: Store, reference: str) -> Run:
    """The run with this id, start of an id, or name.

    Raises:
        InputError: There is none, or more than one.
    """
    id = reference.strip().casefold()
    if re.fullmatch("[0-9a-f]{32}", id) and (run := store.find_run(id)):
        if run.info.lifecycle_stage == "deleted":
            raise InputError(f"Run {id} was deleted: mlflow runs restore --run-id {id}")
        return settled(store, run)
    found = [
        run
        for run in every_run(store)
        if run.info.run_name == reference
        or (len(id) >= _SHORTEST_PREFIX and run.info.run_id.startswith(id))
    ]
    if len(found) != 1:
        if ids := ", ".join(run.info.run_id[:8] for run in found[:10]):
            raise AmbiguousNameError(
                f"{len(found)} runs match {reference!r}: {ids}. Give one of the ids."
            )
        raise InputError(
            f"No run matches {reference!r}. Give a run's name, its id, or the first "
            f"{_SHORTEST_PREFIX} or more characters of its id; `fedml-ops compare` lists some."
        )
    return found[0]


def experiment_runs(store: Store, name: str) -> list[Run]:
    """Oldest first. Raises `InputError` if there is no such experiment."""
    known = _experiments(store, ViewType.ACTIVE_ONLY)
    if name not in known:
        raise InputError(f"There is no experiment {name!r}. {_hint(name, known)}")
    return _search(store, [known[name]], "", ViewType.ACTIVE_ONLY)


def study_runs(store: Store, name: str) -> list[Run]:
    """MLflow's filters cannot quote every name, so the names are compared here."""
    tagged = every_run(store, condition=f"tags.`{_STUDY}` LIKE '%'")
    if name not in (known := {run.data.tags[_STUDY] for run in tagged}):
        raise InputError(f"There is no study {name!r}. {_hint(name, known)}")
    return [run for run in tagged if run.data.tags[_STUDY] == name]


def every_run(store: Store, view: int = ViewType.ACTIVE_ONLY, condition: str = "") -> list[Run]:
    return _search(store, list(_experiments(store, view).values()), condition, view)


def latest_runs(store: Store, count: int) -> list[Run]:
    """Of those that finished training; the oldest first."""
    experiments = list(_experiments(store, ViewType.ACTIVE_ONLY).values())
    trained = "attributes.status = 'FINISHED' and metrics.chosen_round > 0"
    with store.explaining_faults():
        return store.client.search_runs(experiments, trained, max_results=count)[::-1]


def unused_name(store: Store, experiment_id: str, name: str) -> str:
    """`name`, or with the next number if runs of the experiment have it."""
    start = re.split(r"[^\w =.]", name)[0]  # MLflow's filters cannot quote every name.
    alike = _search(store, [experiment_id], f"attributes.run_name LIKE '{start}%'", ViewType.ALL)
    taken = {run.info.run_name for run in alike}
    names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def end_dead_runs(store: Store) -> None:
    every_run(store, condition=RUNNING)


def paged(store: Store, search: Callable[..., PagedList[Item]]) -> Iterator[Item]:
    """All that one of MLflow's searches finds."""
    token = None
    while True:
        with store.explaining_faults():
            page = search(page_token=token)
        yield from page
        if not (token := page.token):
            return


def _experiments(store: Store, view: int) -> dict[str, str]:
    found = paged(store, partial(store.client.search_experiments, view))
    return {experiment.name: experiment.experiment_id for experiment in found}


def _search(store: Store, experiments: list[str], condition: str, view: int) -> list[Run]:
    found = paged(store, partial(store.client.search_runs, experiments, condition, view))
    return sorted((settled(store, run) for run in found), key=lambda run: run.info.start_time or 0)


def _hint(name: str, known: Collection[str]) -> str:
    close = "".join(f"Did you mean {x!r}? " for x in difflib.get_close_matches(name, known, n=1))
    if listed := ", ".join(sorted({*known} - {"Default"})[:20]):
        return f"{close}The store has: {listed}."
    return "Check FEDML_OPS_HOME or MLFLOW_TRACKING_URI."


def this_process() -> dict[str, object]:
    """The tags by which `settled` knows a run's process."""
    lease = Lease.mine()
    return {"host": lease.host, "pid": lease.pid}


def settled(store: Store, run: Run) -> Run:
    """`run`, ended as KILLED if its process has gone and nothing that it left says otherwise."""
    if not _is_orphan(run):
        return run
    client, id = store.client, run.info.run_id
    with store.explaining_faults():
        store.catch_up()
        # A search goes on while any worker does.
        nested = f"{RUNNING} and tags.`{PARENT}` = '{id}'"
        trials = client.search_runs([run.info.experiment_id], nested)
        if _is_orphan(client.get_run(id)) and all(map(_is_orphan, trials)):
            client.set_terminated(id, "KILLED")
        return client.get_run(id)


def _is_orphan(run: Run) -> bool:
    if run.info.status != "RUNNING" or run.info.lifecycle_stage == "deleted":
        return False
    host, pid = (run.data.tags.get(f"{TAG}{key}", "") for key in ("host", "pid"))
    since = float(run.data.tags.get(f"{TAG}resumed_at", run.info.start_time / 1000))
    return pid.isdigit() and Lease(host, int(pid), since).has_ended()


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
