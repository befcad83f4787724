"""Measures leakage with canaries, beside the claimed ε."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedml_ops.auditing.results import AuditResult
from fedml_ops.common.errors import InputError, RefusedError
from fedml_ops.config.pipeline import Pipeline, PipelineSource, load_pipeline
from fedml_ops.runs.sites import local_sites
from fedml_ops.tasks import task_of

if TYPE_CHECKING:
    from fedml_ops.runs.preparation import PreparedRun
    from fedml_ops.tracking.tracked_run import TrackedRun

_CANARIES, _RUNS = 1000, 2
_MOST_CANARIES_A_SITE, _MOST_PLANTED = 2000, 100_000


def audit(
    pipeline: PipelineSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    canaries: int = _CANARIES,
    guesses: int | None = None,
    runs: int = _RUNS,
    secrets: int = 6,
    repeats: int = 64,
    on_round: Callable[[int, int], None] = lambda done, total: None,
) -> AuditResult:
    """Trains with canaries planted, attacks the sites' updates, and tracks the result in MLflow.

    A generative model is given secrets, and then prompted for them. Nothing is charged, and
    no model is kept.

    Args:
        pipeline: A YAML file, or a mapping with the same keys.
        overrides: Values by dotted key, such as `{"privacy.epsilon": 1}`.
        data_folder: Where the pipeline's data paths start, if not beside its file.
        canaries: In all, divided among the runs and sites.
        guesses: How many of them the attack guesses at. Default: a tenth, or more for a high ε.
        runs: Independent runs. Canaries hide each other less when they are spread over more.
        secrets: For a generative model, in place of those three: how many are planted,
        repeats: and how many records each one's unit has.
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
    loaded = loaded.with_overrides({"data.public": True})
    if task_of(loaded).audit == "membership":
        return _membership(loaded, canaries, guesses, runs, on_round)
    if (canaries, guesses, runs) != (_CANARIES, None, _RUNS):
        raise InputError(
            "A generative model is audited with --secrets and --repeats. Leave out --canaries, "
            "--guesses and --runs."
        )
    return _extraction(loaded, secrets, repeats, on_round)


def _extraction(
    loaded: Pipeline, secrets: int, repeats: int, on_round: Callable[[int, int], None]
) -> AuditResult:
    if min(secrets, repeats) < 1 or secrets * repeats > _MOST_PLANTED:
        raise InputError(
            f"Give at least one secret and one repeat, and at most {_MOST_PLANTED:,} of both "
            "multiplied."
        )
    sites = local_sites(loaded)

    from fedml_ops.auditing.log import log_extraction
    from fedml_ops.auditing.secrets import run_extraction
    from fedml_ops.runs.preparation import prepare

    plain = loaded.with_overrides({"privacy": "off", "per_site": None})
    private, control = (prepare(pipeline, sites) for pipeline in (loaded, plain))
    with _tracked(private) as tracked:
        result, attempts = run_extraction(private, control, tracked.id, secrets, repeats, on_round)
        log_extraction(tracked, loaded, result, attempts)
    return result


def _membership(
    loaded: Pipeline,
    canaries: int,
    guesses: int | None,
    runs: int,
    on_round: Callable[[int, int], None],
) -> AuditResult:
    if runs < 1 or (guesses is not None and not 1 <= guesses <= canaries):
        raise InputError("An audit needs at least one run, and between 1 and `canaries` guesses.")
    sites = local_sites(loaded)
    groups = runs * (loaded.honest_sites if loaded.honest_sites > 1 else len(sites.data))
    if not 2 * groups <= canaries <= _MOST_CANARIES_A_SITE * groups:
        raise InputError(
            f"Each site takes 2 to {_MOST_CANARIES_A_SITE:,} canaries in a run, so give "
            f"{2 * groups:,} to {_MOST_CANARIES_A_SITE * groups:,}, or another number of runs."
        )

    from fedml_ops.auditing.log import log_membership
    from fedml_ops.auditing.runs import run_audit
    from fedml_ops.runs.preparation import prepare

    prepared = prepare(loaded, sites)
    with _tracked(prepared) as tracked:
        result, roc, allowed = run_audit(
            prepared, tracked.id, canaries=canaries, guesses=guesses, runs=runs, on_round=on_round
        )
        log_membership(tracked, loaded, result, roc, allowed)
    return result


def _tracked(prepared: "PreparedRun") -> "TrackedRun":
    from fedml_ops.tracking.store import Store
    from fedml_ops.tracking.tracked_run import TrackedRun

    store = Store(prepared.sites.settings)
    return TrackedRun.start(store, f"{prepared.pipeline.name} audit", name="audit")
