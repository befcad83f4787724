"""A run that starts from a trained model: its weights, its recipe, and what to warn of."""

from collections.abc import Iterator
from dataclasses import replace

from fedml_ops.common.errors import InputError
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.model.continuation import kept_labels
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import uncertified
from fedml_ops.protocol.reports import counted
from fedml_ops.registry.evidence import inherited_obstacles
from fedml_ops.registry.locations import withdrawal_note
from fedml_ops.registry.rules import RECORD_ANCESTOR
from fedml_ops.registry.trained import TrainedModel, open_model
from fedml_ops.tasks.defaults import Scale


def open_parent(pipeline: Pipeline) -> TrainedModel:
    try:
        return open_model(pipeline.model.start_from)
    except InputError as error:
        first = "For a first model, set model.start_from to null."
        raise InputError(f"model.start_from: {error} {first}") from None


def continued_scale(scale: Scale, parent: TrainedModel) -> Scale:
    """Stand-in records are only like the real ones, so they hold a model back no more than none."""
    reports = (r for one in parent.ancestors if not one.is_stand_in for r in one.reports.values())
    return replace(scale, earlier_units=sum(report.plan.size.train for report in reports))


def continued_recipe(recipe: Recipe, parent: TrainedModel) -> Recipe:
    """The parent's last round moved its thresholds. That is undone, or each run would add to it."""
    if recipe.prior is None:
        return recipe
    kept = tuple(kept_labels(recipe.model, parent.spec))
    undone = {"kept": kept, "if_kept": -parent.ancestors[-1].threshold_shift}
    return recipe.model_copy(update={"prior": recipe.prior.model_copy(update=undone)})


def parent_warnings(pipeline: Pipeline, parent: TrainedModel) -> Iterator[str]:
    data = pipeline.data
    earlier = counted(parent.ancestors, is_stand_in=data.is_stand_in)
    if note := withdrawal_note(parent.run_id, parent.lineage[:-1]):
        yield f"model.start_from: {note}"
    yield from map(uncertified, dict.fromkeys(inherited_obstacles(earlier)))
    units = {report.plan.unit for one in earlier for report in one.reports.values()}
    if data.group_column and "record" in units:
        yield f"`register` needs allow_record_ancestors in its policy, since {RECORD_ANCESTOR}."
