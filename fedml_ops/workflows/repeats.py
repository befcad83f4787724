"""One pipeline, run several times."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedml_ops.errors import InputError, RefusedError
from fedml_ops.schema.comparison import Mean, RepeatedRuns
from fedml_ops.schema.listener import RunListener
from fedml_ops.schema.pipeline import PipelineSource, load_pipeline
from fedml_ops.schema.policy import PolicySource, load_policy
from fedml_ops.schema.results import RunResult
from fedml_ops.schema.settings import Settings
from fedml_ops.workflows.remote import open_workspace

if TYPE_CHECKING:
    from fedml_ops.workflows.preparation import PreparedRun

MOST_REPEATS = 1000
_AVERAGED = ("accuracy", "macro_f1", "test_accuracy", "bytes", "train_seconds", "latency_p50_ms")


def run_repeats(
    pipeline: PipelineSource,
    repeats: int,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    allow_non_private: bool = False,
    policy: PolicySource | None = None,
    listener: RunListener | None = None,
) -> RepeatedRuns:
    """Makes `repeats` runs on the same data and sites, with fresh noise. Each one is charged.

    The other arguments are those of `run`.

    Raises:
        InputError: A key, a file or the model is wrong. Nothing has been spent.
        RefusedError: A budget cannot pay for all the repeats. Nothing has been spent, unless
            another process drew on that budget meanwhile.
    """
    if not 1 <= repeats <= MOST_REPEATS:
        raise InputError(f"--repeats must be from 1 to {MOST_REPEATS}, not {repeats}.")
    loaded = load_pipeline(pipeline, overrides, data_folder)
    limits = None if policy is None else load_policy(policy)
    if repeats > 1 and loaded.privacy and loaded.privacy.repeatable_noise:
        raise InputError("With privacy.repeatable_noise, all repeats are the same. Turn it off.")
    workspace, listener = open_workspace(loaded, Settings.load()), listener or RunListener()

    from fedml_ops.tracking.keys import TAG
    from fedml_ops.tracking.store import Store
    from fedml_ops.tracking.tracked_run import TrackedRun
    from fedml_ops.workflows.execution import execute
    from fedml_ops.workflows.preflight import require_policy
    from fedml_ops.workflows.preparation import prepare

    runs: list[RunResult] = []
    for number in range(1, repeats + 1):
        prepared = prepare(loaded, workspace, allow_non_private=allow_non_private)
        if number == 1 and repeats > 1:
            _require_room(prepared, repeats)
        if number == 1 and limits:
            require_policy(limits, prepared, repeats=repeats)
        listener.on_plan(prepared.plan)
        tags = {f"{TAG}repeat": f"{number}/{repeats}"}
        with TrackedRun(Store(workspace.settings), loaded.name, tags=tags) as tracked:
            runs.append(execute(prepared, tracked, listener))
    columns = {name: [getattr(run, name) for run in runs] for name in _AVERAGED}
    return RepeatedRuns(
        runs=tuple(runs),
        means={name: Mean.of(values) for name, values in columns.items() if None not in values},
        epsilon=max(run.epsilon for run in runs),
        delta=runs[-1].delta,
        total=runs[-1].total,
    )


def _require_room(prepared: "PreparedRun", repeats: int) -> None:
    from fedml_ops.workflows.pricing import planned_entries

    workspace = prepared.workspace
    for claim in workspace.claims:
        planned = [planned_entries(prepared, claim, f"repeat {n}") for n in range(repeats)]
        for history in workspace.ledger.histories(claim):
            entries, budget = list(history.committed), history.budget
            for fitting, more in enumerate(planned if budget else ()):
                entries += more
                if budget and budget.admission(entries) != "filter":
                    raise RefusedError(
                        f"Each repeat is charged, and the lifetime budget of ε = "
                        f"{budget.epsilon:g} on account {history.account!r} pays for "
                        f"{max(1, fitting)} of the {repeats}. Lower --repeats or privacy.epsilon."
                    )
