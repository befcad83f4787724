"""What is learned. To add a task, subclass `Task` and list it in `TASKS`."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from fedml_ops.common.errors import InputError, RefusedError
from fedml_ops.common.text import suggestion
from fedml_ops.config.federation import SiteFile
from fedml_ops.config.loading import flatten
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.config.policy import Policy, PolicySource, load_policy
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.tasks.base import CountLayout, Metric, Task
from fedml_ops.tasks.entities import Entities
from fedml_ops.tasks.generate import Generate
from fedml_ops.tasks.labels import LabelTask
from fedml_ops.tasks.labels.classify import Classify
from fedml_ops.tasks.labels.multilabel import Multilabel

__all__ = ["TASKS", "LabelTask", "Task"]

TASKS: dict[str, Task] = {
    task.name: task for task in (Classify(), Multilabel(), Generate(), Entities())
}


def task_named(name: str) -> Task:
    if name not in TASKS:
        hint = suggestion(name, TASKS) or f" Choose from {', '.join(TASKS)}."
        raise InputError(f"task: there is no task {name!r}.{hint}")
    return TASKS[name]


def task_of(config: Pipeline | SiteFile) -> Task:
    """Raises `InputError` if the file sets a key that its task cannot use."""
    task, stated = task_named(config.task), flatten(config.model_dump(exclude_defaults=True))
    for misfit in chain(_foreign_keys(task, stated), task.misfits(stated)):
        raise InputError(f"{misfit}.")
    trainable = [metric.name for metric in task.metrics if metric.is_trainable]
    if (metric := stated.get("training.metric")) not in (None, *trainable):
        raise InputError(
            f"training.metric cannot be {metric} for `task: {task.name}`. Choose from "
            f"{', '.join(trainable)}."
        )
    return task


def _foreign_keys(task: Task, stated: Mapping[str, Any]) -> Iterator[str]:
    for other in TASKS.values():
        for key, fix in other.own_keys.items():
            if other is not task and any(f"{given}.".startswith(f"{key}.") for given in stated):
                yield f"{key} is for `task: {other.name}`; {fix}"
    for key in filter(stated.get, task.unused_keys):
        yield f"{key} has no meaning for `task: {task.name}`; remove it"


def checked_policy(source: PolicySource) -> Policy:
    """`load_policy`, which cannot know the tasks' metrics, and then a check of its `metric`."""
    policy = load_policy(source)
    require_ranking_metric(policy.metric, "The policy's metric")
    return policy


def require_ranking_metric(name: str | None, where: str) -> None:
    if name not in (None, *ranking_metrics()):
        raise InputError(f"{where} must be one of {', '.join(ranking_metrics())}, not {name!r}.")


def label_task(name: str) -> LabelTask:
    """For work that only a task with labels asks for: histograms, skewed partitions, canaries."""
    if not isinstance(task := task_named(name), LabelTask):
        raise RefusedError(f"`task: {name}` has no labels.")
    return task


def count_layout(recipe: Recipe, round: int, *, own: bool = False) -> CountLayout:
    """Where the scores are a masked sum, a site's `own` counts give its accuracy alone."""
    by_class = recipe.counts_classes(round) and not (own and recipe.sums_scores)
    return CountLayout(task_named(recipe.model.task), len(recipe.model.labels), by_class)


def all_metrics() -> dict[str, Metric]:
    """Those of every task, for code that compares runs without knowing their task."""
    found: dict[str, Metric] = {}
    for metric in (metric for task in TASKS.values() for metric in task.metrics):
        found.setdefault(metric.name, metric)
    return found


def ranking_metrics() -> dict[str, str]:
    """By name, the titles of the metrics that can rank runs."""
    return {name: metric.title for name, metric in all_metrics().items() if not metric.public_only}
