"""One federated run, begun or resumed."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedml_ops.config.pipeline import Pipeline, PipelineSource, load_pipeline
from fedml_ops.config.policy import PolicySource, load_policy
from fedml_ops.config.settings import Settings
from fedml_ops.errors import InputError
from fedml_ops.runs.checkpoint import Checkpoint, RunSetup, simulated_journals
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
) -> RunResult:
    """Trains one model across the pipeline's sites, and tracks the run in MLflow.

    Args:
        pipeline: A YAML file, or a mapping with the same keys.
        overrides: Values by dotted key, such as `{"training.rounds": 3}`.
        data_folder: Where the pipeline's data paths start, if not beside its file.
        allow_non_private: Accept that `privacy: off` charges private files ε = ∞ for good.
        policy: A policy file or mapping. The run is refused if `register` is sure to refuse it.
        listener: Told of the plan, and of each round as it ends.

    Raises:
        InputError: A key, a file or the model is wrong. Nothing has been spent.
        RefusedError: A budget or the policy forbids the run. Nothing has been spent.
    """
    listener = listener or RunListener()
    prepared = _vetted(load_pipeline(pipeline, overrides, data_folder), allow_non_private, policy)
    listener.on_plan(prepared.plan)

    from fedml_ops.tracking.store import Store
    from fedml_ops.tracking.tracked_run import TrackedRun

    settings = prepared.sites.settings
    setup = RunSetup(
        pipeline=prepared.pipeline.to_config(),
        plan=prepared.plan.model_copy(update={"warnings": ()}),
        cohort_account=prepared.sites.cohort_account,
        allow_non_private=allow_non_private,
    )
    tracked = TrackedRun(Store(settings), prepared.pipeline.name)
    checkpoint = Checkpoint(settings, tracked.id)
    with checkpoint.held():
        checkpoint.begin(setup)
        return _carry_out(prepared, tracked, checkpoint, listener)


def resume(
    run_id: str, *, overrides: Mapping[str, Any] | None = None, listener: RunListener | None = None
) -> RunResult:
    """Continues a `run` that was interrupted or killed, in the same MLflow run.

    Nothing is charged twice, and nothing is trained twice for one charge: a site that was cut off
    in mid-round sits that round out.

    Args:
        run_id: The MLflow run's id, the start of its id, or its name.
        overrides: Keys of `federation`, such as `{"federation.deadline": 3600}`, and no others.
        listener: As for `run`.

    Raises:
        InputError: `FEDML_OPS_HOME` has no such unfinished run, or it is still going on.
        RefusedError: A site's records or ledger have changed, or its budget is now used up.
    """
    settings, listener = Settings.load(), listener or RunListener()
    if fixed := [key for key in overrides or () if not key.startswith("federation.")]:
        raise InputError(f"{fixed[0]} cannot change in mid-run. Only keys of `federation` can.")
    checkpoint = Checkpoint.find(settings, _id_of(settings, run_id))
    with checkpoint.held():
        setup = checkpoint.setup()
        pipeline = load_pipeline(setup.pipeline, overrides)
        if pipeline.federation and not setup.pipeline.get("federation"):
            raise InputError(f"Run {checkpoint.run_id} is a simulation. Leave out `federation`.")
        prepared = _prepare(pipeline, setup.allow_non_private, setup)
        listener.on_plan(prepared.plan)

        from fedml_ops.tracking.store import Store
        from fedml_ops.tracking.tracked_run import TrackedRun

        if (tracked := TrackedRun.resume(Store(settings), checkpoint.run_id)) is None:
            raise InputError(
                f"MLflow lacks run {checkpoint.run_id}, or has deleted it. Set MLFLOW_TRACKING_URI "
                "as it was when the run began, or restore the run."
            )
        return _carry_out(prepared, tracked, checkpoint, listener)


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


def _id_of(settings: Settings, reference: str) -> str:
    """An id, or the start of one, needs no MLflow."""
    if re.fullmatch(r"\s*[0-9a-fA-F]*\s*", reference):
        return reference
    from fedml_ops.tracking import lookup, store

    with suppress(InputError):
        if store.exists(settings):
            return str(lookup.named_run(store.Store(settings), reference).info.run_id)
    return reference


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
    pipeline: Pipeline, allow_non_private: bool, setup: RunSetup | None = None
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


def _carry_out(
    prepared: "PreparedRun", tracked: "TrackedRun", checkpoint: Checkpoint, listener: RunListener
) -> RunResult:
    from fedml_ops.runs.execution import execute

    try:
        with tracked:
            result = execute(prepared, tracked, listener, checkpoint=checkpoint)
    except BaseException:
        if checkpoint.progress.exists():
            listener.on_warning(f"To go on with this run: fedml-ops run --resume {tracked.id}")
        else:
            checkpoint.remove()
        raise
    if result.unsigned:
        listener.on_warning(
            f"The run cannot be registered without the signature of {', '.join(result.unsigned)}. "
            f"Once it is back: fedml-ops run --resume {tracked.id}"
        )
    else:
        checkpoint.remove()
    return result
