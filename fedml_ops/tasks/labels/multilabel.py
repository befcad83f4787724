"""Any number of labels for a text or a pair of texts, or none."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import label_key, quoted
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.protocol.recipe import Prior
from fedml_ops.protocol.scores import Scales
from fedml_ops.tasks.base import Confusion, Floats, Label, LabelError, LabelReader, Labels
from fedml_ops.tasks.defaults import Scale
from fedml_ops.tasks.labels import ACCURACY, MACRO_F1, MICRO_F1, WORST_RECALL, LabelTask
from fedml_ops.tasks.labels.names import LabelMatcher, split_names

FULLY_COUNTED = 8
"""A record with more labels than this, true or predicted, weighs less in released counts."""

_FLAGS = dict.fromkeys(("1", "true", "yes", "y", "x"), True)
_FLAGS |= dict.fromkeys(("0", "false", "no", "n", ""), False)


_RARE_LABELS_CLIP = 0.6
"""With sigmoids, only the records that have a rare label have large gradients for it."""

if TYPE_CHECKING:
    from torch import Tensor

    from fedml_ops.tables.source import Source


class BinaryCrossEntropy:
    """Summed over the labels."""

    def losses(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        return (logits.logaddexp(logits.new_zeros(())) - logits * labels).sum(1)

    def errors(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        return logits.sigmoid() - labels.to(logits.dtype)

    def any_labels(self, records: int, classes: int) -> Labels:
        return np.zeros((records, classes), bool)


class Multilabel(LabelTask):
    name = "multilabel"
    gives = "any number"
    metrics = (MICRO_F1, MACRO_F1, ACCURACY, WORST_RECALL)
    problem_type = "multi_label_classification"
    loss = BinaryCrossEntropy()
    counts_units = False
    on_repeats = (
        "had the text of an earlier row with other labels, and counted as a record of its own. To "
        "give a text several labels, write them in one row"
    )

    def misfits(self, stated: Mapping[str, Any]) -> Iterator[str]:
        yield from super().misfits(stated)
        if "data.synthetic" in stated:
            yield "the vitals cohort has one label a record; remove `task`, or give files"

    def head_clip(self, pipeline: Pipeline) -> float:
        favours_rare = pipeline.training.metric == "macro_f1"
        return _RARE_LABELS_CLIP if favours_rare else super().head_clip(pipeline)

    def prior(self, metric: str, scale: Scale, classes: int) -> Prior:
        """More noise leaves rare labels further below their thresholds, so those move more."""
        shift = min(0.42 + 7 * math.sqrt(scale.noise), 0.75)
        return Prior(at_start=1, at_end=-(shift + 0.08 if metric == "macro_f1" else shift))

    def label_columns(
        self, given: str | tuple[str, ...], labels: Sequence[str]
    ) -> list[tuple[str, ...]]:
        """A number names a column by its position, so such labels are not looked for as columns."""
        if isinstance(given, str) or len(given) == 1:
            by_label = (
                [tuple(labels)] if bool(labels) and not any(map(str.isdecimal, labels)) else []
            )
            return [(given,) if isinstance(given, str) else given, *by_label]
        if len(given) != len(labels):
            raise InputError(
                f"data.label names {len(given)} columns for the {len(labels)} of data.labels. List "
                "one 0/1 column for each label, in the same order."
            )
        return [given]

    def label_reader(
        self, source: "Source", separator: str | None, note: Callable[[str], None]
    ) -> LabelReader:
        matcher = LabelMatcher(source.labels, separator)

        def from_names(cells: Sequence[str], text: object) -> Label:
            is_one = matcher.knows(cells[0])
            names = [cells[0]] if is_one else split_names(cells[0], matcher.separator)
            try:
                return tuple(sorted(set(map(matcher.position, names))))
            except LabelError as error:
                for mark in ",/+":
                    if mark in cells[0] and all(map(matcher.knows, split_names(cells[0], mark))):
                        raise LabelError(
                            f"{quoted(cells[0])} has {mark!r} between its labels. Set "
                            f'data.label_separator: "{mark}".'
                        ) from None
                raise LabelError(
                    f"{error} Leave the cell empty for no label, and set data.label_separator if "
                    "neither ; nor | is between the names."
                ) from None

        # Columns that are named after the labels are matched by name, in whatever order.
        columns = source.label_columns
        named = [matcher.position(c) for c in columns if matcher.knows(c) and not c.isdecimal()]
        order = named if len(set(named)) == len(columns) else range(len(columns))

        def from_flags(cells: Sequence[str], text: object) -> Label:
            flags = [_FLAGS.get(label_key(cell)) for cell in cells]
            if None in flags:
                at = flags.index(None)
                raise LabelError(f"{quoted(cells[at])} is neither 0 nor 1. Correct the cell.", at)
            if not all(map(str.strip, cells)):
                note("had an empty label cell, which counts as 0")
            return tuple(sorted(label for label, flag in zip(order, flags, strict=True) if flag))

        return from_flags if len(columns) > 1 else from_names

    def names_in(self, cell: str, separator: str | None) -> Sequence[str]:
        return split_names(cell, separator)

    def array(self, labels: Sequence[Any], classes: int) -> Labels:
        flags = np.zeros((len(labels), classes), bool)
        rows = np.repeat(np.arange(len(labels)), np.fromiter(map(len, labels), int))
        flags[rows, np.fromiter(chain(*labels), int)] = True
        return flags

    def tally(self, labels: Labels, shares: Floats, classes: int) -> Floats:
        rows, columns = np.nonzero(labels)
        return np.bincount(columns, shares[rows], classes).astype(np.float64)

    def flags(self, labels: Labels, classes: int) -> NDArray[np.bool_]:
        return labels

    def most_flags(self, classes: int) -> int:
        return min(classes, FULLY_COUNTED)

    def strata(self, labels: Labels) -> NDArray[np.int64]:
        return np.where(labels.any(1), labels.argmax(1), labels.shape[1])

    def random_labels(
        self, texts: Sequence[tuple[str, ...]], classes: int, random: np.random.Generator
    ) -> tuple[Labels, Labels]:
        labels = random.random((len(texts), classes)) < 0.5
        return labels, ~labels

    def histogram(self, labels: Labels, shares: Floats, classes: int) -> tuple[Floats, float]:
        scale = 1 / math.sqrt(min(classes, FULLY_COUNTED))
        return scale * self.tally(labels, shares * _weights(labels), classes), scale

    def chance(self, classes: int) -> float:
        return 0.5**classes

    def confusion(self, labels: Labels, predicted: Labels, names: Sequence[str]) -> Confusion:
        ones = np.ones(len(labels))
        outcomes = self._outcomes(labels, predicted, ones, len(names), bounded=False)[1]
        columns = ("true positives", "false negatives", "false positives", "true negatives")
        return columns, np.c_[outcomes.T, len(labels) - outcomes.sum(0)].astype(np.int64)

    def log_prior(self, shares: Floats) -> Floats:
        return np.log(shares / (1 - shares))

    def _class_scales(self, classes: int) -> Scales:
        """Each label that a record has or is given is one of three outcomes: 1 + 3 is 2²."""
        scale = math.sqrt(3 / min(classes, FULLY_COUNTED))
        return 1, scale, scale

    def _outcomes(
        self, labels: Labels, predicted: Labels, shares: Floats, classes: int, *, bounded: bool
    ) -> tuple[NDArray[np.bool_], Floats]:
        shares = shares * _weights(labels | predicted) if bounded else shares
        outcomes = (labels & predicted, labels & ~predicted, predicted & ~labels)
        tallies = [self.tally(flags, shares, classes) for flags in outcomes]
        return (labels == predicted).all(1), np.array(tallies)


def _weights(flags: Labels) -> Floats:
    """What scales each row to a norm of at most √`FULLY_COUNTED`."""
    return np.sqrt(FULLY_COUNTED / flags.sum(1).clip(min=FULLY_COUNTED))
