"""One pipeline, run several times."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedml_ops.config.pipeline import PipelineSource
from fedml_ops.config.policy import PolicySource, load_policy
from fedml_ops.config.settings import Settings
from fedml_ops.errors import InputError, RefusedError
from fedml_ops.protocol.charges import weakest
from fedml_ops.runs.naming import Labelling, load_for_run
from fedml_ops.runs.results import Mean, RepeatedRuns, RunListener, RunResult
from fedml_ops.runs.sites import open_sites
from fedml_ops.tasks import all_metrics

if TYPE_CHECKING:
    from fedml_ops.runs.preparation import PreparedRun

MOST_REPEATS = 1000
_COSTS = ("bytes", "train_seconds", "latency_p50_ms")


def run_repeats(
    pipeline: PipelineSource,
    repeats: int,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    allow_non_private: bool = False,
    policy: PolicySource | None = None,
    listener: RunListener | None = None,
    run_name: str | None = None,
    tags: Mapping[str, Any] | None = None,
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
    listener, labelling = (
        listener or RunListener(),
        Labelling(run_name, tags or {}, overrides or {}),
    )
    loaded = load_for_run(pipeline, overrides, data_folder)
    limits = None if policy is None else load_policy(policy)
    if repeats > 1 and loaded.privacy and loaded.privacy.repeatable_noise:
        raise InputError("With privacy.repeatable_noise, all repeats are the same. Turn it off.")
    sites = open_sites(loaded, Settings.load())

    from fedml_ops.runs.execution import execute
    from fedml_ops.runs.preflight import require_policy
    from fedml_ops.runs.preparation import prepare
    from fedml_ops.tracking import budget_page
    from fedml_ops.tracking.store import Store

    runs: list[RunResult] = []
    for number in range(1, repeats + 1):
        prepared = prepare(loaded, sites, allow_non_private=allow_non_private)
        if number == 1 and repeats > 1:
            _require_room(prepared, repeats)
        if number == 1 and limits:
            require_policy(limits, prepared, repeats=repeats)
        listener.on_plan(prepared.plan)
        store, repeat = Store(sites.settings, listener.on_warning), f"{number}/{repeats}"
        try:
            with labelling.start(store, loaded, prepared.plan.recipe, repeat=repeat) as tracked:
                runs.append(execute(prepared, tracked, listener))
        finally:
            budget_page.refresh(store)
    names = (*(prefix + name for prefix in ("", "test_") for name in all_metrics()), *_COSTS)
    columns = {name: [getattr(run, name) for run in runs] for name in names}
    return RepeatedRuns(
        runs=tuple(runs),
        means={name: Mean.of(values) for name, values in columns.items() if None not in values},
        **dict(weakest(runs)),
        total=runs[-1].total,
    )


def _require_room(prepared: "PreparedRun", repeats: int) -> None:

    for payer in prepared.sites.payers:
        planned = [prepared.planned_lines(payer, f"repeat {n}") for n in range(repeats)]
        for history in prepared.sites.histories(payer):
            is_per_unit = planned[0][0].plan.leaves_out  # The repeats must then fit a new unit.
            entries, budget = [] if is_per_unit else list(history.committed), history.budget
            for fitting, more in enumerate(planned if budget else ()):
                entries += [line.planned for line in more]
                if budget and budget.admission(entries) != "filter":
                    raise RefusedError(
                        f"Each repeat is charged, and the lifetime budget of ε = "
                        f"{budget.epsilon:g} on account {history.account!r} pays for "
                        f"{max(1, fitting)} of the {repeats}. Lower --repeats or privacy.epsilon."
                    )
