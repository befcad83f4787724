"""One federated run, begun or resumed."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedml_ops.config.pipeline import Pipeline, PipelineSource, load_pipeline
from fedml_ops.config.policy import PolicySource, load_policy
from fedml_ops.config.settings import Settings
from fedml_ops.runs.checkpoint import (
    Checkpoint,
    Setup,
    remove_abandoned,
    run_setup,
    simulated_journals,
)
from fedml_ops.runs.naming import Labelling, load_for_run
from fedml_ops.runs.results import RunListener, RunPlan, RunResult
from fedml_ops.runs.sites import open_sites

if TYPE_CHECKING:
    from fedml_ops.runs.preparation import PreparedRun
    from fedml_ops.tracking.tracked_run import TrackedRun


def run(
    pipeline: PipelineSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    allow_non_private: bool = False,
    policy: PolicySource | None = None,
    listener: RunListener | None = None,
    run_name: str | None = None,
    tags: Mapping[str, Any] | None = None,
) -> RunResult:
    """Trains one model across the pipeline's sites, and tracks the run in MLflow.

    A pipeline without a `name` goes to the experiment of `mlflow.set_experiment`, or under the
    active run.

    Args:
        pipeline: A YAML file, or a mapping with the same keys. A pandas DataFrame or a Hugging
            Face Dataset may stand for any data file, and is never stored.
        overrides: Values by dotted key, such as `{"training.rounds": 3}`.
        data_folder: Where the pipeline's data paths start, if not beside its file.
        allow_non_private: Accept that `privacy: off` charges private files ε = ∞ for good.
        policy: A policy file or mapping. The run is refused if `register` is sure to refuse it.
        listener: Told of the plan, and of each round as it ends.
        run_name: In MLflow. By default its ε, rank and rounds, and its overrides.
        tags: To set on the run in MLflow.

    Raises:
        InputError: A key, a file or the model is wrong. Nothing has been spent.
        RefusedError: A budget or the policy forbids the run. Nothing has been spent.
    """
    listener, labelling = (
        listener or RunListener(),
        Labelling(run_name, tags or {}, overrides or {}),
    )
    loaded = load_for_run(pipeline, overrides, data_folder)
    prepared = _vetted(loaded, allow_non_private, policy)
    listener.on_plan(prepared.plan)

    from fedml_ops.tracking.store import Store

    store = Store(prepared.sites.settings, listener.on_warning)
    remove_abandoned(store)
    setup = run_setup(prepared, store, allow_non_private)
    tracked = labelling.start(store, loaded, prepared.plan.recipe)
    checkpoint = Checkpoint(store.settings, tracked.id)
    with checkpoint.held():
        checkpoint.begin(setup)
        return carry_out(prepared, tracked, checkpoint, listener)


def resume(
    run_id: str, *, overrides: Mapping[str, Any] | None = None, listener: RunListener | None = None
) -> RunResult:
    """Continues a `run` that was interrupted or killed, in the same MLflow run.

    Nothing is charged twice, and nothing is trained twice for one charge: a site that was cut off
    in mid-round sits that round out.

    Args:
        run_id: The MLflow run's id, the start of its id, or its name.
        overrides: Keys of `federation`, such as `{"federation.deadline": 3600}`, and those that
            say where the same data is now. A table that was in memory must be given again.
        listener: As for `run`.

    Raises:
        InputError: `FEDML_OPS_HOME` has no such unfinished run, or it is still going on.
        RefusedError: A site's records or ledger have changed, or its budget is now used up.
    """
    from fedml_ops.runs.resuming import reopened
    from fedml_ops.tracking.store import Store

    listener = listener or RunListener()
    store = Store(Settings.load(), listener.on_warning)
    with reopened(store, run_id, overrides, Setup[RunPlan]) as found:
        prepared = _prepare(found.pipeline, found.setup.allow_non_private, found.setup)
        listener.on_plan(prepared.plan)
        return carry_out(prepared, found.tracked(), found.checkpoint, listener)


def dry_run(
    pipeline: PipelineSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    allow_non_private: bool = False,
    policy: PolicySource | None = None,
) -> RunPlan:
    """What `run` would do and cost. It makes the same checks, and spends and logs nothing."""
    return _vetted(load_pipeline(pipeline, overrides, data_folder), allow_non_private, policy).plan


def _vetted(
    pipeline: Pipeline, allow_non_private: bool, policy: PolicySource | None
) -> "PreparedRun":
    limits = None if policy is None else load_policy(policy)
    prepared = _prepare(pipeline, allow_non_private)
    if limits:
        from fedml_ops.runs.preflight import require_policy

        require_policy(limits, prepared)
    return prepared


def _prepare(
    pipeline: Pipeline, allow_non_private: bool, setup: Setup[RunPlan] | None = None
) -> "PreparedRun":
    settings, account = Settings.load(), setup.cohort_account if setup else None
    sizes = {n: site.plan.size for n, site in setup.plan.sites.items()} if setup else None
    sites = open_sites(pipeline, settings, cohort_account=account, sizes=sizes)
    # torch takes seconds to import, so a mistake in the files is reported first.
    from fedml_ops.runs.preparation import prepare

    return prepare(
        pipeline,
        sites,
        allow_non_private=allow_non_private,
        journals=simulated_journals(settings),
        earlier=setup.plan if setup else None,
    )


def carry_out(
    prepared: "PreparedRun",
    tracked: "TrackedRun",
    checkpoint: Checkpoint,
    listener: RunListener,
    *,
    metric: str | None = None,
    command: str | None = None,
    keep: Callable[[RunResult], None] = lambda result: None,
) -> RunResult:
    """Executes a run whose checkpoint is held, and removes that once nothing is left to do.

    `keep` gets the result before then. `command` resumes the run, if `run --resume` does not.
    """
    from fedml_ops.runs.execution import execute
    from fedml_ops.tracking import budget_page

    call = command or f"fedml-ops run --resume {tracked.id}"
    again = call
    if prepared.pipeline.data.frames and not command:
        again = f"fedml_ops.resume({tracked.id!r}, overrides=…), with its tables again"
    try:
        with checkpoint.kept_on_failure(
            lambda: listener.on_warning(f"To go on with this run: {again}")
        ):
            with tracked:
                result = execute(prepared, tracked, listener, checkpoint=checkpoint, metric=metric)
            keep(result)
    finally:
        budget_page.refresh(tracked.store)
    if result.unsigned:
        listener.on_warning(
            f"The run cannot be registered without the signature of {', '.join(result.unsigned)}. "
            f"Once it is back: {call}"
        )
    else:
        checkpoint.remove()
    return result
