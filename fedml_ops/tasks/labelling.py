"""What the tasks that choose among declared labels share."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedml_ops.config.data import RecordKeys
from fedml_ops.privacy.releases import METRICS_CLIP
from fedml_ops.protocol.scores import Counts, Scales, Scores
from fedml_ops.tasks.base import Floats, Labels, Metric, Task
from fedml_ops.tasks.scores import estimate_scores

Table = tuple[Sequence[str], NDArray[np.int64]]
"""The names of the columns, and a row of counts for each label."""

ACCURACY, MACRO_F1 = Metric("accuracy", "accuracy"), Metric("macro_f1", "macro-F1")
MICRO_F1 = Metric("micro_f1", "micro-F1")
WORST_RECALL = Metric("worst_recall", "worst recall", is_headline=False, is_trainable=False)


class LabelTask(Task):
    column_key, has_classes = "label", True
    gives: str
    """How many labels, in words."""

    def purpose(self, labels: str, *, pairs: bool) -> str:
        return f"Labels {'a pair of texts' if pairs else 'a text'} with {self.gives} of: {labels}"

    def column(self, keys: RecordKeys) -> str | tuple[str, ...]:
        return keys.label

    def comparable(self, predicted: Labels, order: Sequence[int], classes: int) -> Labels:
        moved = np.zeros((len(predicted), classes), bool)
        moved[:, order] = self.flags(predicted, len(order))
        return moved

    @abstractmethod
    def names_in(self, cell: str, separator: str | None) -> Sequence[str]: ...

    @abstractmethod
    def random_labels(
        self, count: int, classes: int, random: np.random.Generator
    ) -> tuple[Labels, Labels]:
        """For canaries: labels, and others that pull the model the other way."""

    @abstractmethod
    def histogram(self, labels: Labels, shares: Floats, classes: int) -> tuple[Floats, float]:
        """A tally to which a unit adds a norm of at most 1, and the factor that it is scaled by."""

    @abstractmethod
    def confusion(self, labels: Labels, predicted: Labels, names: Sequence[str]) -> Table: ...

    @abstractmethod
    def log_prior(self, shares: Floats) -> Floats:
        """The bias of a model that knows only the share of records that has each label."""

    @abstractmethod
    def _class_scales(self, classes: int) -> Scales: ...

    @abstractmethod
    def _outcomes(
        self, labels: Labels, predicted: Labels, shares: Floats, classes: int, *, bounded: bool
    ) -> tuple[NDArray[np.bool_], Floats]:
        """Which records are right; and by class, true positives, false negatives, false positives.

        If `bounded`, a record's part in them has at most the norm that `_class_scales` allows.
        """

    def scales(self, classes: int, *, by_class: bool) -> Scales:
        return self._class_scales(classes) if by_class else (METRICS_CLIP, 1, 1)

    def counts(
        self,
        labels: Labels,
        predicted: Labels,
        shares: Floats,
        classes: int,
        scales: Scales,
        *,
        by_class: bool = True,
        bounded: bool = True,
    ) -> Floats:
        is_right, outcomes = self._outcomes(labels, predicted, shares, classes, bounded=bounded)
        answers = scales[0] * np.array([shares @ is_right, shares @ ~is_right], np.float64)
        scaled = outcomes * np.c_[[*scales[1:], scales[2]]]
        return np.append(answers, scaled if by_class else ())

    def exact_scores(self, labels: Labels, predicted: Labels, classes: int) -> Scores:
        ones = (1.0, 1.0, 1.0)
        values = self.counts(labels, predicted, np.ones(len(labels)), classes, ones, bounded=False)
        counts = Counts(
            units=len(labels), values=tuple(values), noise=0, scales=ones, attendance="counted"
        )
        return estimate_scores([counts])
