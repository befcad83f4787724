"""What a task decides. Its loss is in `model`, and its answers in `serving.answers`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedml_ops.config.data import RecordKeys
from fedml_ops.protocol.recipe import TaskName
from fedml_ops.protocol.scores import Scales, Scores
from fedml_ops.serving.answers import ANSWERS, Answers

Label = int | tuple[int, ...] | str
"""One record's: by position in the declared labels, or the text to write."""
Labels = NDArray[Any]
"""A row for each record."""
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Metric:
    """One score of a task. Its name is the key in `Scores`, in MLflow and in a search."""

    name: str
    title: str
    lower_is_better: bool = False
    span: float = 1
    """Its values lie from 0 to this."""
    is_headline: bool = True
    """Summaries show it."""
    is_trainable: bool = True
    """It can be `training.metric`."""
    public_only: bool = False
    """It is computed exactly, on public records alone, and so has no interval."""


class Task(ABC):
    """In sums over records, `shares` divides each unit's weight of 1 among its records."""

    name: TaskName
    column_key: str
    """The key of `data` that names the column to learn."""
    has_classes: bool
    """Whether its labels are a declared list."""
    metrics: tuple[Metric, ...]
    """The first is the default to go by. One of them is `accuracy`."""
    counts_labels: bool
    """Whether training needs the labels' counts, whatever its metric."""
    counts_units: bool
    """Whether the classes' counts add up to the number of units."""
    on_repeats: str | None = None
    """A note on rows that repeat a text with other labels."""

    @property
    def answers(self) -> Answers:
        return ANSWERS[self.name]

    def metric(self, name: str) -> Metric:
        return next(metric for metric in self.metrics if metric.name == name)

    @abstractmethod
    def purpose(self, labels: str, *, pairs: bool) -> str:
        """What a model does, in words."""

    @abstractmethod
    def column(self, keys: RecordKeys) -> str | tuple[str, ...]:
        """What `column_key` is set to."""

    @abstractmethod
    def label_columns(
        self, given: str | tuple[str, ...], labels: Sequence[str]
    ) -> list[tuple[str, ...]]:
        """The sets of columns that may hold the labels, in the order in which to try them."""

    @abstractmethod
    def label_reader(
        self,
        labels: Sequence[str],
        separator: str | None,
        columns: Sequence[str],
        note: Callable[[str], None],
    ) -> Callable[[Sequence[str]], Label]:
        """Reads a row's cells of `columns`, or raises `LabelError`."""

    @abstractmethod
    def array(self, labels: Sequence[Any], classes: int) -> Labels: ...

    @abstractmethod
    def tally(self, labels: Labels, shares: Floats, classes: int) -> Floats:
        """The sum of the records' shares, by label."""

    @abstractmethod
    def flags(self, labels: Labels, classes: int) -> NDArray[np.bool_]:
        """A column for each label."""

    @abstractmethod
    def most_flags(self, classes: int) -> int:
        """How many labels, true or predicted by either of two models, count in full."""

    @abstractmethod
    def strata(self, labels: Labels) -> NDArray[np.int64]:
        """One class for each record, by which a skewed partition divides them."""

    @abstractmethod
    def chance(self, classes: int) -> float:
        """The accuracy of guessing."""

    @abstractmethod
    def majority_accuracy(self, scores: Scores) -> float | None:
        """Of always giving the commonest answer, if the counts tell."""

    @abstractmethod
    def comparable(self, predicted: Labels, order: Sequence[int], classes: int) -> Labels:
        """For `PairedLayout`, from a model whose labels have this `order` among `classes`."""

    @abstractmethod
    def scales(self, classes: int, *, by_class: bool) -> Scales: ...

    @abstractmethod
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
        """The values of `Counts`. With its own `scales`, a unit adds at most `METRICS_CLIP`."""

    @abstractmethod
    def exact_scores(self, labels: Labels, predicted: Labels, classes: int) -> Scores:
        """For public records only, each its own unit."""
