"""Finds runs by what users call them. Every command that takes a run or an experiment asks here."""

import difflib
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TypeVar

from mlflow.entities import Run, ViewType
from mlflow.store.entities import PagedList

from fedml_ops.errors import AmbiguousNameError, InputError
from fedml_ops.tracking.liveness import RUNNING, settled
from fedml_ops.tracking.names import TAG
from fedml_ops.tracking.store import Store

Item = TypeVar("Item")

_SHORTEST_PREFIX = 6
_STUDY = f"{TAG}study"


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
