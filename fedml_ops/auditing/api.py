"""Measures leakage with canaries, beside the claimed ε."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedml_ops.auditing.results import AuditResult
from fedml_ops.config.pipeline import PipelineSource, load_pipeline
from fedml_ops.errors import InputError, RefusedError
from fedml_ops.runs.sites import local_sites

_MOST_CANARIES_A_SITE = 2000


def audit(
    pipeline: PipelineSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    canaries: int = 1000,
    guesses: int | None = None,
    runs: int = 2,
    on_round: Callable[[int, int], None] = lambda done, total: None,
) -> AuditResult:
    """Trains with canaries planted, attacks the sites' updates, and tracks the result in MLflow.

    Nothing is charged, and no model is kept.

    Args:
        pipeline: A YAML file, or a mapping with the same keys.
        overrides: Values by dotted key, such as `{"privacy.epsilon": 1}`.
        data_folder: Where the pipeline's data paths start, if not beside its file.
        canaries: In all, divided among the runs and sites.
        guesses: How many of them the attack guesses at. Default: a tenth, or more for a high ε.
        runs: Independent runs. Canaries hide each other less when they are spread over more.
        on_round: Told of the rounds done, and of the rounds in all.

    Raises:
        InputError: A key, a file, the model or a number is wrong.
        RefusedError: The data is neither synthetic nor marked public.
    """
    loaded = load_pipeline(pipeline, overrides, data_folder)
    if not (loaded.data.public or loaded.data.synthetic):
        raise RefusedError(
            "An audit reads the records exactly, outside any budget, so it never runs on private "
            "files. Use `synthetic: vitals`, or stand-in files with `data.public: true`."
        )
    if runs < 1 or (guesses is not None and not 1 <= guesses <= canaries):
        raise InputError("An audit needs at least one run, and between 1 and `canaries` guesses.")
    loaded = loaded.with_overrides({"data.public": True})
    sites = local_sites(loaded)
    groups = runs * (loaded.honest_sites if loaded.honest_sites > 1 else len(sites.data))
    if not 2 * groups <= canaries <= _MOST_CANARIES_A_SITE * groups:
        raise InputError(
            f"Each site takes 2 to {_MOST_CANARIES_A_SITE:,} canaries in a run, so give "
            f"{2 * groups:,} to {_MOST_CANARIES_A_SITE * groups:,}, or another number of runs."
        )

    from fedml_ops.auditing.log import log_audit
    from fedml_ops.auditing.runs import run_audit
    from fedml_ops.runs.preparation import prepare
    from fedml_ops.tracking.store import Store
    from fedml_ops.tracking.tracked_run import TrackedRun

    prepared = prepare(loaded, sites)
    with TrackedRun.start(Store(sites.settings), f"{loaded.name} audit", name="audit") as tracked:
        result, roc, allowed = run_audit(
            prepared, tracked.id, canaries=canaries, guesses=guesses, runs=runs, on_round=on_round
        )
        log_audit(tracked, loaded, result, roc, allowed)
    return result
