"""What is learned. Each task is one module, and all others go by `Task`."""

from fedml_ops.protocol.recipe import TaskName
from fedml_ops.tasks.base import Task
from fedml_ops.tasks.classify import Classify
from fedml_ops.tasks.multilabel import Multilabel

__all__ = ["CLASSIFY", "TASKS", "Task"]

CLASSIFY = Classify()
TASKS: dict[TaskName, Task] = {"classify": CLASSIFY, "multilabel": Multilabel()}
