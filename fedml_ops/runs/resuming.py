"""Finds an unfinished run or evaluation, and how it began."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic

from fedml_ops.config.pipeline import Pipeline, load_pipeline
from fedml_ops.errors import InputError
from fedml_ops.runs.checkpoint import Checkpoint, Plan, Setup, unfinished
from fedml_ops.runs.results import RunPlan
from fedml_ops.tracking.lookup import end_dead_runs, named_run
from fedml_ops.tracking.names import FINAL_OF_TRIAL
from fedml_ops.tracking.store import Store
from fedml_ops.tracking.tracked_run import TrackedRun

_MOVABLE = ("federation.", "data.files", "data.sites", "data.public_")


@dataclass(frozen=True)
class Unfinished(Generic[Plan]):
    store: Store
    checkpoint: Checkpoint
    setup: Setup[Plan]
    pipeline: Pipeline

    def tracked(self) -> TrackedRun:
        if (run := TrackedRun.resume(self.store, self.checkpoint.run_id)) is None:
            raise InputError(
                f"MLflow lacks run {self.checkpoint.run_id}, or has deleted it. Set "
                "MLFLOW_TRACKING_URI as it was when the run began, or restore the run."
            )
        return run


@contextmanager
def reopened(
    store: Store, reference: str, overrides: Mapping[str, Any] | None, kind: type[Setup[Plan]]
) -> Iterator[Unfinished[Plan]]:
    """Holds the checkpoint of the run with this id or name, or whose id begins so."""
    if fixed := [key for key in overrides or () if not key.startswith(_MOVABLE)]:
        raise InputError(
            f"{fixed[0]} cannot change in mid-run. Only `federation` and data files can."
        )
    end_dead_runs(store)
    with suppress(InputError):  # Few runs are unfinished, so a shorter start of an id will do.
        reference = named_run(store, reference).info.run_id
    is_over = reference not in unfinished(store.settings)
    if is_over and (found := store.find_run(reference)) and found.info.status == "FINISHED":
        raise InputError(f"Run {reference} has finished, so there is nothing to resume.")
    checkpoint = Checkpoint.find(store.settings, reference)
    run_id = checkpoint.run_id
    if (found := store.find_run(run_id)) and FINAL_OF_TRIAL in found.data.tags:
        raise InputError(
            f"Run {run_id} is a search's final run. Repeat `fedml-ops search` to go on."
        )
    with checkpoint.held():
        is_evaluation = bool(checkpoint.setup(Setup[Any]).models)
        if is_evaluation == (kind is Setup[RunPlan]):
            command = "evaluate" if is_evaluation else "run"
            raise InputError(f"Go on with {run_id} by `fedml-ops {command} --resume {run_id}`.")
        setup = checkpoint.setup(kind)
        pipeline = load_pipeline(setup.pipeline, overrides)
        if pipeline.federation and not setup.pipeline.get("federation"):
            raise InputError(f"Run {run_id} is a simulation. Leave out `federation`.")
        yield Unfinished(store, checkpoint, setup, pipeline)
