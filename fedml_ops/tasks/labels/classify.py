"""One label for a text or a pair of texts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import NameList
from fedml_ops.protocol.recipe import Prior
from fedml_ops.protocol.scores import Scales, Scores
from fedml_ops.tasks.base import Confusion, Floats, LabelError, LabelReader, Labels
from fedml_ops.tasks.defaults import Scale
from fedml_ops.tasks.labels import ACCURACY, MACRO_F1, MICRO_F1, WORST_RECALL, LabelTask
from fedml_ops.tasks.labels.names import LabelMatcher, split_names

_SLIGHT_NOISE = 0.02
_MANY_CLASSES, _CLEAR_COUNTS = 4, 0.02
"""With fewer classes, one is seldom rare. Above that noise, a mean class's count is off by 9%."""
_SEVERAL = "If a record can have several labels, set `task: multilabel`."


if TYPE_CHECKING:
    from torch import Tensor

    from fedml_ops.tables.source import Source


class CrossEntropy:
    def losses(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        return -logits.log_softmax(1).gather(1, labels[:, None])[:, 0]

    def errors(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        return logits.softmax(1) - logits.new_zeros(logits.shape).scatter(1, labels[:, None], 1)

    def any_labels(self, records: int, classes: int) -> Labels:
        return np.zeros(records, np.int64)


class Classify(LabelTask):
    name = "classify"
    gives = "one"
    metrics = (ACCURACY, MACRO_F1, replace(MICRO_F1, is_headline=False), WORST_RECALL)
    problem_type = "single_label_classification"
    loss = CrossEntropy()
    counts_units = True

    def prior(self, metric: str, scale: Scale, classes: int) -> Prior | None:
        """More noise leaves rare classes further below their thresholds, so those move more.

        Moving them back about half as far costs no accuracy, if the counts are clear of the noise.
        """
        root = math.sqrt(scale.noise)
        if metric == "macro_f1":
            return Prior(at_start=0.5, at_end=-min(max(18 * root, 0.3), 0.55))
        if classes >= _MANY_CLASSES and 0 < classes * scale.noise < _CLEAR_COUNTS:
            return Prior(at_start=0.5, at_end=-min(11 * root, 0.3))
        return None

    def needs_prior(self, metric: str) -> bool:
        return metric != "accuracy"

    def label_columns(
        self, given: str | tuple[str, ...], labels: Sequence[str]
    ) -> list[tuple[str, ...]]:
        if not isinstance(given, str) and len(given) > 1:
            raise InputError(f"data.label names {len(given)} columns. Name one. {_SEVERAL}")
        return super().label_columns(given, labels)

    def label_reader(
        self, source: "Source", separator: str | None, note: Callable[[str], None]
    ) -> LabelReader:
        matcher = LabelMatcher(source.labels, separator)
        if separator:
            raise InputError(f"data.label_separator has no meaning for one label. {_SEVERAL}")

        def read(cells: Sequence[str], text: object) -> int:
            try:
                return matcher.position(cells[0])
            except LabelError:
                names = split_names(cells[0], None)
                if isinstance(cells[0], NameList) or (names and names != [cells[0].strip()]):
                    raise LabelError(f"this cell holds a list of labels. {_SEVERAL}") from None
                raise

        return read

    def array(self, labels: Sequence[Any], classes: int) -> Labels:
        return np.asarray(labels, np.int64)

    def tally(self, labels: Labels, shares: Floats, classes: int) -> Floats:
        return np.bincount(labels, shares, classes).astype(np.float64)

    def flags(self, labels: Labels, classes: int) -> NDArray[np.bool_]:
        return np.eye(classes, dtype=bool)[labels]

    def most_flags(self, classes: int) -> int:
        return min(classes, 3)

    def strata(self, labels: Labels) -> NDArray[np.int64]:
        return labels

    def random_labels(
        self, texts: Sequence[tuple[str, ...]], classes: int, random: np.random.Generator
    ) -> tuple[Labels, Labels]:
        labels = random.integers(classes, size=len(texts))
        return labels, (labels + random.integers(1, classes, len(texts))) % classes

    def histogram(self, labels: Labels, shares: Floats, classes: int) -> tuple[Floats, float]:
        return self.tally(labels, shares, classes), 1

    def chance(self, classes: int) -> float:
        return 1 / classes

    def majority_accuracy(self, scores: Scores) -> float | None:
        """The largest of several noised counts is too high, unless the noise is slight."""
        share = scores.get("majority_share")
        return share.value if share and scores["accuracy"].noise <= _SLIGHT_NOISE else None

    def confusion(self, labels: Labels, predicted: Labels, names: Sequence[str]) -> Confusion:
        cells = np.bincount(labels * len(names) + predicted, minlength=len(names) ** 2)
        return [f"predicted {name}" for name in names], cells.reshape(len(names), -1)

    def log_prior(self, shares: Floats) -> Floats:
        return np.log(shares) - np.log(shares).mean()

    def _class_scales(self, classes: int) -> Scales:
        """A record is right, and one true positive; or wrong, and two errors. Both have norm 2."""
        return math.sqrt(2), math.sqrt(2), 1

    def _outcomes(
        self, labels: Labels, predicted: Labels, shares: Floats, classes: int, *, bounded: bool
    ) -> tuple[NDArray[np.bool_], Floats]:
        is_right = predicted == labels
        right, wrong = shares * is_right, shares * ~is_right
        tallies = ((labels, right), (labels, wrong), (predicted, wrong))
        return is_right, np.array([self.tally(*pair, classes) for pair in tallies])
