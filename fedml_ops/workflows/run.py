"""One federated run."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedml_ops.schema.listener import RunListener
from fedml_ops.schema.pipeline import Pipeline, PipelineSource, load_pipeline
from fedml_ops.schema.results import RunPlan, RunResult
from fedml_ops.schema.settings import Settings
from fedml_ops.workflows.workspace import Workspace

if TYPE_CHECKING:
    from fedml_ops.workflows.preparation import PreparedRun


def run(
    pipeline: PipelineSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    allow_non_private: bool = False,
    listener: RunListener | None = None,
) -> RunResult:
    """Trains one model across the pipeline's sites, and tracks the run in MLflow.

    Args:
        pipeline: A YAML file, or a mapping with the same keys.
        overrides: Values by dotted key, such as `{"training.rounds": 3}`.
        data_folder: Where the pipeline's data paths start, if not beside its file.
        allow_non_private: Accept that `privacy: off` charges private files ε = ∞ for good.
        listener: Told of the plan, and of each round as it ends.

    Raises:
        InputError: A key, a file or the model is wrong. Nothing has been spent.
        RefusedError: A budget cannot pay for the run. Nothing has been spent.
    """
    listener = listener or RunListener()
    prepared = _prepare(load_pipeline(pipeline, overrides, data_folder), allow_non_private)
    listener.on_plan(prepared.plan)

    from fedml_ops.tracking.store import Store
    from fedml_ops.tracking.tracked_run import TrackedRun
    from fedml_ops.workflows.execution import execute

    with TrackedRun(Store(prepared.workspace.settings), prepared.pipeline.name) as tracked:
        return execute(prepared, tracked, listener)


def dry_run(
    pipeline: PipelineSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    allow_non_private: bool = False,
) -> RunPlan:
    """What `run` would do and cost. It makes the same checks, and spends and logs nothing."""
    return _prepare(load_pipeline(pipeline, overrides, data_folder), allow_non_private).plan


def _prepare(pipeline: Pipeline, allow_non_private: bool) -> "PreparedRun":
    workspace = Workspace(pipeline, Settings.load())
    # torch takes seconds to import, so a mistake in the files is reported first.
    from fedml_ops.workflows.preparation import prepare

    return prepare(pipeline, workspace, allow_non_private=allow_non_private)
