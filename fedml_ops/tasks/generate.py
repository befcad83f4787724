"""A text for a prompt. Accuracy is that of the target's tokens, each given all before it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedml_ops.config.data import TARGET, RecordKeys
from fedml_ops.protocol.scores import MOST_LOSS, Scales, Scores
from fedml_ops.tasks import tokens
from fedml_ops.tasks.base import Floats, Label, Labels, Metric, Task
from fedml_ops.tasks.labels import LabelError


class Generate(Task):
    """Its labels are the targets, and its predictions are each record's loss and accuracy."""

    name = "generate"
    column_key = "target"
    metrics = (
        Metric("accuracy", "token accuracy"),
        Metric("loss", "loss", lower_is_better=True, span=MOST_LOSS, is_trainable=False),
        Metric("bleu", "BLEU", span=100, is_trainable=False, public_only=True),
        Metric("rouge_l", "ROUGE-L", span=100, is_trainable=False, public_only=True),
    )
    counts_labels, counts_units, has_classes = False, False, False

    def purpose(self, labels: str, *, pairs: bool) -> str:
        return "Writes a text for a prompt"

    def column(self, keys: RecordKeys) -> str:
        return keys.target or TARGET

    def label_columns(
        self, given: str | tuple[str, ...], labels: Sequence[str]
    ) -> list[tuple[str, ...]]:
        return [(given,) if isinstance(given, str) else given]

    def label_reader(
        self,
        labels: Sequence[str],
        separator: str | None,
        columns: Sequence[str],
        note: Callable[[str], None],
    ) -> Callable[[Sequence[str]], Label]:
        def read(cells: Sequence[str]) -> str:
            if not (target := cells[0].strip()):
                raise LabelError("the target is missing. Fill it in or remove the row.")
            return target

        return read

    def array(self, labels: Sequence[Any], classes: int) -> Labels:
        return np.array(labels, object)

    def tally(self, labels: Labels, shares: Floats, classes: int) -> Floats:
        return np.zeros(0)

    def strata(self, labels: Labels) -> NDArray[np.int64]:
        return np.zeros(len(labels), np.int64)

    def flags(self, labels: Labels, classes: int) -> NDArray[np.bool_]:
        return np.zeros((len(labels), 0), bool)

    def most_flags(self, classes: int) -> int:
        return 0

    def comparable(self, predicted: Labels, order: Sequence[int], classes: int) -> Labels:
        return predicted

    def chance(self, classes: int) -> float:
        return 0

    def majority_accuracy(self, scores: Scores) -> float | None:
        return None

    def scales(self, classes: int, *, by_class: bool) -> Scales:
        return tokens.SCALES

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
        return tokens.counts(predicted, shares)

    def exact_scores(self, labels: Labels, predicted: Labels, classes: int) -> Scores:
        return tokens.exact_scores(predicted)
