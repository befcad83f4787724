"""What is learned. Each task is one module, and all others go by `Task`."""

from fedml_ops.protocol.recipe import TaskName
from fedml_ops.tasks.base import Task
from fedml_ops.tasks.classify import Classify
from fedml_ops.tasks.generate import Generate
from fedml_ops.tasks.labelling import LabelTask
from fedml_ops.tasks.multilabel import Multilabel

__all__ = ["CLASSIFY", "LABEL_TASKS", "TASKS", "Task"]

CLASSIFY = Classify()
LABEL_TASKS: dict[TaskName, LabelTask] = {"classify": CLASSIFY, "multilabel": Multilabel()}
TASKS: dict[TaskName, Task] = {**LABEL_TASKS, "generate": Generate()}
