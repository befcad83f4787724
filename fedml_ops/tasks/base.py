"""What a task decides. Its loss is in `model.losses`, and its answers in `serving.answers`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedml_ops.privacy.releases import METRICS_CLIP
from fedml_ops.protocol.recipe import TaskName
from fedml_ops.protocol.scores import Counts, Metric, Scales, Scores
from fedml_ops.serving.answers import ANSWERS, Answers
from fedml_ops.tasks.labels import LabelMatcher
from fedml_ops.tasks.scores import estimate_scores

Label = int | tuple[int, ...]
"""One record's, by position in the declared labels."""
Labels = NDArray[Any]
"""A row for each record."""
Floats = NDArray[np.float64]
Table = tuple[Sequence[str], NDArray[np.int64]]
"""The names of the columns, and a row of counts for each label."""


class Task(ABC):
    """In sums over records, `shares` divides each unit's weight of 1 among its records."""

    name: TaskName
    gives: str
    """How many labels, in words."""
    metrics: tuple[Metric, ...]
    """Those to show. The first is the default to go by."""
    counts_labels: bool
    """Whether training needs the labels' counts, whatever its metric."""
    counts_units: bool
    """Whether the classes' counts add up to the number of units."""
    on_repeats: str | None = None
    """A note on rows that repeat a text with other labels."""

    @property
    def answers(self) -> Answers:
        return ANSWERS[self.name]

    @abstractmethod
    def label_columns(
        self, given: str | tuple[str, ...], labels: Sequence[str]
    ) -> list[tuple[str, ...]]:
        """The sets of columns that may hold the labels, in the order in which to try them."""

    @abstractmethod
    def label_reader(
        self, matcher: LabelMatcher, columns: Sequence[str], note: Callable[[str], None]
    ) -> Callable[[Sequence[str]], Label]:
        """Reads a row's cells of `columns`, or raises `LabelError`."""

    @abstractmethod
    def names_in(self, cell: str, separator: str | None) -> Sequence[str]: ...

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
    def random_labels(
        self, count: int, classes: int, random: np.random.Generator
    ) -> tuple[Labels, Labels]:
        """For canaries: labels, and others that pull the model the other way."""

    @abstractmethod
    def histogram(self, labels: Labels, shares: Floats, classes: int) -> tuple[Floats, float]:
        """A tally to which a unit adds a norm of at most 1, and the factor that it is scaled by."""

    @abstractmethod
    def chance(self, classes: int) -> float:
        """The accuracy of guessing."""

    @abstractmethod
    def majority_accuracy(self, scores: Scores) -> float | None:
        """Of always giving the commonest answer, if the counts tell."""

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
        """The values of `Counts`. With its own `scales`, a unit adds at most `METRICS_CLIP`."""
        is_right, outcomes = self._outcomes(labels, predicted, shares, classes, bounded=bounded)
        lead = scales[0] * (shares @ (2.0 * is_right - 1))
        scaled = outcomes * np.c_[[*scales[1:], scales[2]]]
        return np.append(lead, scaled if by_class else ())

    def exact_scores(self, labels: Labels, predicted: Labels, classes: int) -> Scores:
        """For public records only, each its own unit."""
        ones = (1.0, 1.0, 1.0)
        values = self.counts(labels, predicted, np.ones(len(labels)), classes, ones, bounded=False)
        return estimate_scores(
            [Counts(units=len(labels), values=tuple(values), noise=0, scales=ones)]
        )
