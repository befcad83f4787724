"""One evaluation, begun or resumed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedml_ops.config.pipeline import PipelineSource
from fedml_ops.config.policy import PolicySource, load_policy
from fedml_ops.config.settings import Settings
from fedml_ops.errors import InputError
from fedml_ops.evaluation.results import Evaluation
from fedml_ops.protocol.messages import MOST_MODELS
from fedml_ops.runs.checkpoint import Checkpoint, Setup, remove_abandoned
from fedml_ops.runs.naming import Labelling, load_for_run
from fedml_ops.runs.sites import open_sites

if TYPE_CHECKING:
    from fedml_ops.evaluation.session import EvaluationSession
    from fedml_ops.tracking.tracked_run import TrackedRun


def evaluate(
    pipeline: PipelineSource,
    models: Sequence[Any] | Any,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    allow_non_private: bool = False,
    policy: PolicySource | None = None,
    dry_run: bool = False,
    run_name: str | None = None,
    tags: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Scores models at the pipeline's sites, on validation units that none of them trained on.

    It is one release at the pipeline's `privacy.epsilon`, which is charged, signed and tracked.
    Each further model is paired with the first. On public data it is exact and free.

    Args:
        pipeline: As for `run`. Its `training.metric` says what to compare by.
        models: One, or a list with the champion first: registered models, exports or runs.
        policy: The evaluation is refused if `register` could not promote a model by it.
        dry_run: Make every check and give the cost, and spend nothing.

    The other arguments are those of `run`.

    Raises:
        InputError: A key, a file or a model is wrong. Nothing has been spent.
        RefusedError: A model does not verify, or a budget cannot pay. Nothing has been spent.
    """
    given = list(models) if isinstance(models, list | tuple) else [models]
    if not 1 <= len(given) <= MOST_MODELS:
        raise InputError(f"Name 1 to {MOST_MODELS} models to evaluate, not {len(given)}.")
    labelling = Labelling(run_name, tags or {})
    limits = None if policy is None else load_policy(policy)
    loaded = load_for_run(pipeline, overrides, data_folder)
    sites = open_sites(loaded, Settings.load())

    from fedml_ops.evaluation.session import EvaluationSession
    from fedml_ops.registry.trained import open_model
    from fedml_ops.tracking.store import Store

    opened = list(map(open_model, given))
    if len({model.lineage[-1].digest for model in opened}) < len(opened):
        raise InputError("Two of the models are the same one. Name each once.")
    session = EvaluationSession(loaded, sites, opened, allow_non_private, limits)
    if dry_run:
        return session.plan
    store, title = Store(sites.settings), " vs ".join(model.name for model in session.plan.models)
    remove_abandoned(store)
    setup = Setup[Evaluation](
        pipeline=loaded.to_config(),
        plan=session.plan.model_copy(update={"warnings": ()}),
        cohort_account=sites.cohort_account,
        allow_non_private=allow_non_private,
        store=store.name,
        models=tuple(model.reference for model in opened),
    )
    tracked = labelling.start(store, loaded, f"evaluate {title}", kind="evaluation")
    checkpoint = Checkpoint(store.settings, tracked.id)
    with checkpoint.held():
        checkpoint.begin(setup)
        return _carry_out(session, tracked, checkpoint)


def resume_evaluation(run_id: str, *, overrides: Mapping[str, Any] | None = None) -> Evaluation:
    """Finishes an `evaluate` that was interrupted. A site that has paid does not pay again.

    The arguments and errors are those of `resume`.
    """
    from fedml_ops.evaluation.session import EvaluationSession
    from fedml_ops.registry.trained import open_model
    from fedml_ops.runs.resuming import reopened
    from fedml_ops.tracking.store import Store

    settings = Settings.load()
    with reopened(Store(settings), run_id, overrides, Setup[Evaluation]) as found:
        pipeline, setup = found.pipeline, found.setup
        sites = open_sites(pipeline, settings, cohort_account=setup.cohort_account)
        models = list(map(open_model, setup.models))
        session = EvaluationSession(
            pipeline, sites, models, setup.allow_non_private, earlier=setup.plan
        )
        return _carry_out(session, found.tracked(), found.checkpoint)


def _carry_out(
    session: "EvaluationSession", tracked: "TrackedRun", checkpoint: Checkpoint
) -> Evaluation:
    from fedml_ops.tracking import budget_page

    advice = f"To go on with this evaluation: fedml-ops evaluate --resume {tracked.id}"
    try:
        with checkpoint.kept_on_failure(lambda: tracked.store.warn(advice)), tracked:
            evaluation = session.carry_out(tracked, checkpoint)
    finally:
        budget_page.refresh(tracked.store)
    checkpoint.remove()
    return evaluation
