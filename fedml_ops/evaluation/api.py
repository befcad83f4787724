"""`evaluate`"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedml_ops.config.pipeline import PipelineSource
from fedml_ops.config.settings import Settings
from fedml_ops.errors import InputError
from fedml_ops.evaluation.results import Evaluation
from fedml_ops.protocol.messages import MOST_MODELS
from fedml_ops.runs.naming import Labelling, load_for_run
from fedml_ops.runs.sites import open_sites


def evaluate(
    pipeline: PipelineSource,
    models: Sequence[Any] | Any,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    allow_non_private: bool = False,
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
    loaded = load_for_run(pipeline, overrides, data_folder)
    sites = open_sites(loaded, Settings.load())

    from fedml_ops.evaluation.session import EvaluationSession
    from fedml_ops.registry.trained import open_model
    from fedml_ops.tracking import budget_page
    from fedml_ops.tracking.store import Store

    opened = list(map(open_model, given))
    if len({model.lineage[-1].digest for model in opened}) < len(opened):
        raise InputError("Two of the models are the same one. Name each once.")
    session = EvaluationSession(loaded, sites, opened, allow_non_private)
    if dry_run:
        return session.plan
    store, title = Store(sites.settings), " vs ".join(model.name for model in session.plan.models)
    try:
        with labelling.start(store, loaded, f"evaluate {title}", kind="evaluation") as tracked:
            return session.carry_out(tracked)
    finally:
        budget_page.refresh(store)
