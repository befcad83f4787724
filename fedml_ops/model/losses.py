"""Each task's loss of a record, and its gradient by the logits."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedml_ops.protocol.recipe import TaskName


class Loss(Protocol):
    def losses(self, logits: Tensor, labels: Tensor) -> Tensor: ...

    def errors(self, logits: Tensor, labels: Tensor) -> Tensor: ...

    def any_labels(self, records: int, classes: int) -> NDArray[Any]:
        """For invented records."""


class CrossEntropy:
    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels, reduction="none")

    def errors(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.softmax(1) - functional.one_hot(labels, logits.shape[1])

    def any_labels(self, records: int, classes: int) -> NDArray[Any]:
        return np.zeros(records, np.int64)


class BinaryCrossEntropy:
    """Summed over the labels."""

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        targets = labels.to(logits.dtype)
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)

    def errors(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.sigmoid() - labels.to(logits.dtype)

    def any_labels(self, records: int, classes: int) -> NDArray[Any]:
        return np.zeros((records, classes), bool)


LOSSES: dict[TaskName, Loss] = {"classify": CrossEntropy(), "multilabel": BinaryCrossEntropy()}
