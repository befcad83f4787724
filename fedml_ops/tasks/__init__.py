"""What is learned. Each task is one module, and all others go by `Task`."""

from fedml_ops.protocol.recipe import TaskName
from fedml_ops.tasks.base import Metric, Task
from fedml_ops.tasks.classify import Classify
from fedml_ops.tasks.generate import Generate
from fedml_ops.tasks.labelling import LabelTask
from fedml_ops.tasks.multilabel import Multilabel

__all__ = ["CLASSIFY", "LABEL_TASKS", "TASKS", "Task"]

CLASSIFY = Classify()
LABEL_TASKS: dict[TaskName, LabelTask] = {"classify": CLASSIFY, "multilabel": Multilabel()}
TASKS: dict[TaskName, Task] = {**LABEL_TASKS, "generate": Generate()}


def all_metrics() -> dict[str, Metric]:
    """Those of every task, for code that compares runs without knowing their task."""
    found: dict[str, Metric] = {}
    for metric in (metric for task in TASKS.values() for metric in task.metrics):
        found.setdefault(metric.name, metric)
    return found


def ranking_metrics() -> dict[str, str]:
    """The titles of those by which runs can be ranked, the highest first."""
    return {
        name: metric.title
        for name, metric in all_metrics().items()
        if not (metric.lower_is_better or metric.public_only)
    }
