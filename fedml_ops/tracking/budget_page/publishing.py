"""Keeps the page in a run of its own, beside what the sites signed, which outlives their runs."""

from contextlib import suppress
from datetime import timedelta
from typing import Literal

from filelock import FileLock
from mlflow.entities import Run, ViewType

from fedml_ops.errors import FedmlOpsError, InputError
from fedml_ops.reporting import markdown
from fedml_ops.schema import Schema
from fedml_ops.tracking import links
from fedml_ops.tracking.budget_page.drawing import page_html
from fedml_ops.tracking.budget_page.sheets import Attestation, attestations, ended, signed_sheets
from fedml_ops.tracking.context import provenance
from fedml_ops.tracking.lookup import every_run
from fedml_ops.tracking.names import DESCRIPTION, TAG
from fedml_ops.tracking.store import Store
from fedml_ops.tracking.stored_run import StoredRun
from fedml_ops.tracking.writes import Write

_EXPERIMENT, _PAGE, _INDEX = "Privacy budget", "budget.html", "budget.json"
_ABOUT = "What each hospital has spent and has left, from the reports that the sites have signed."
_LATE = timedelta(days=7)
"""A run may reach the store this long after a later one, as after an outage."""


class _Index(Schema):
    format_version: Literal[1] = 1
    signed: tuple[Attestation, ...] = ()


def page_path(store: Store) -> str | None:
    """None if the user has deleted its experiment."""
    run = _holder(store)
    return links.run(run.info.experiment_id, run.info.run_id, _PAGE) if run else None


def about_experiment(store: Store, summary: str) -> str:
    path = page_path(store)
    return f"{markdown.text(summary)}." + f" See the [privacy budget]({path})." * bool(path)


def refresh(store: Store) -> None:
    """Brings MLflow's copy up to date. A fault is a warning, since the next run makes up for it."""
    try:
        if holder := _holder(store):
            with store.explaining_faults(), FileLock(store.settings.home / ".budget.lock"):
                signed = all_signed(store, anew=False)
                index = _Index(signed=tuple(signed)).model_dump_json().encode()
                files = {_INDEX: index, _PAGE: page_html(signed_sheets(signed), store)}
                Write(holder.info.run_id, files=files).make(store.client)
    except FedmlOpsError as error:
        store.warn(f"The budget page in MLflow is not up to date. {error}")


def all_signed(store: Store, *, anew: bool) -> list[Attestation]:
    """`anew` reads every run that the store still has, and believes the index for the others."""
    known: tuple[Attestation, ...] = ()
    if holder := _holder(store):
        with suppress(ValueError):
            known = _Index.model_validate_json(
                StoredRun.of(store, holder).file(_INDEX) or ""
            ).signed
    condition, seen = "metrics.total_epsilon > 0", {}
    if known and not anew:
        seen = {one.run_id: one.ended for one in known}
        since = max(seen.values()) - _LATE
        condition += f" and attributes.end_time > {int(1000 * since.timestamp())}"
    runs = every_run(store, ViewType.ALL, condition)
    read = {r.info.run_id: r for r in runs if seen.get(r.info.run_id) != ended(r)}
    fresh = [one for run in read.values() for one in attestations(store, run)]
    return [*(one for one in known if one.run_id not in read), *fresh]


def _holder(store: Store) -> Run | None:
    try:
        experiment = store.experiment_id(_EXPERIMENT, _ABOUT)
    except InputError:
        return None
    client, tags = store.client, {f"{TAG}kind": "budget"}
    store.settings.home.mkdir(parents=True, exist_ok=True)
    with store.explaining_faults(), FileLock(store.settings.home / ".budget-run.lock"):
        if found := client.search_runs([experiment], f"tags.`{TAG}kind` = 'budget'"):
            return found[-1]
        run = client.create_run(experiment, run_name="budget", tags=tags | provenance())
        id = run.info.run_id
        about = f"{_ABOUT} [Open the page]({links.run(experiment, id, _PAGE)})."
        Write(id, tags={DESCRIPTION: about}, status="FINISHED").make(client)
        return run
