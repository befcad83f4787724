"""Several models scored on the same units, in one release.

Two good models agree on most records, and those add nothing to the variance of their difference.
So each model is paired with the first, and the counts keep agreement apart from disagreement.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedml_ops.privacy.releases import METRICS_CLIP
from fedml_ops.protocol.scores import MOST_LOSS, Z_95, Estimate, PairedCounts, Scores
from fedml_ops.tasks import intervals
from fedml_ops.tasks.base import Floats, Labels, Metric, Task
from fedml_ops.tasks.entities import counts as spans
from fedml_ops.tasks.generate import tokens
from fedml_ops.tasks.intervals import class_scores

if TYPE_CHECKING:
    from fedml_ops.tables.records import Records

Flags = NDArray[np.bool_]
"""A row for each record, and a column for each label."""

_LEAD_SHARE = 0.75
"""Of a record on which the models differ: the part of its norm² that says which was right."""
_CLASS_SHARE, _LOSS_SHARE = 0.8, 0.3
_BY_LOSS = (0.125, 0.125, 0.35, 0.15)
"""With `loss` as the metric: the shares of both losses, of their difference and of its square."""
MOST_GAP = 2.0
"""In nats a token. A larger difference on one record counts as this in what a site releases."""
_OFTEN_CAPPED = 0.3
"""From this mean square of the differences, as a share of the cap's, the cap would bias them."""
_CELLS = np.array([[code >> 2, code >> 1 & 1, code & 1] for code in range(1, 8)], bool)
"""For one label: whether the record has it, whether the first model gives it, and the other."""
_BY_MISSES = {
    "macro_f1": 0.5,
    "micro_f1": 0.5,
    "micro_precision": 0,
    "micro_recall": 1,
    "word_recall": 1,
}
"""Each is hits over hits and errors. A miss is this much of an error, a false alarm the rest."""
_UNKNOWN = Estimate(value=0, low=-1, high=1)


@dataclass(frozen=True)
class PairedLayout:
    """For each pair: both right, both wrong, only one right, and the other's lead.

    Unless the metric is accuracy, the `_CELLS` of each label follow. One model is its own pair.
    Without classes, a record is right in the share of its tokens that are, and both losses follow.
    If the metric is the loss, so do their difference and its square.
    """

    models: int
    metric: str
    classes: int
    most_flags: int
    of_spans: bool = False
    """The cells count spans, and those of one more class count words."""

    @classmethod
    def for_task(cls, task: Task, models: int, metric: str, classes: int) -> "PairedLayout":
        return cls(models, metric, classes, task.most_flags(classes), task.tags_words)

    @classmethod
    def of(cls, counts: PairedCounts) -> "PairedLayout":
        return cls(
            len(counts.models), counts.metric, counts.classes, counts.most_flags, counts.of_spans
        )

    @property
    def pairs(self) -> int:
        return max(1, self.models - 1)

    @property
    def by_class(self) -> bool:
        return self.metric not in ("accuracy", "loss")

    @property
    def columns(self) -> int:
        """Of the cells."""
        return (self.classes + self.of_spans) * self.by_class

    @cached_property
    def scales(self) -> Floats:
        """Of one pair's counts. With them, a unit adds at most `METRICS_CLIP` to all pairs'."""
        if self.classes:
            share = _CLASS_SHARE * self.by_class
            cells = np.full(len(_CELLS) * self.columns, share / self.most_flags)
        else:
            cells = np.array(_BY_LOSS if self.metric == "loss" else [_LOSS_SHARE / 2] * 2)
            share = cells.sum()
        overall = (1 - share) * np.array([1, 1, 1 - _LEAD_SHARE, _LEAD_SHARE])
        return METRICS_CLIP * np.sqrt(np.append(overall, cells) / self.pairs)

    def count(
        self, truth: Labels, given: Sequence[Labels], shares: Floats, *, bounded: bool
    ) -> Floats:
        first, pairs = given[0], []
        for other in given[1:] or given:
            if self.of_spans:
                a, b = (spans.accuracies(truth, marks) for marks in (first, other))
            elif self.classes:
                a, b = (1.0 * (flags == truth).all(1) for flags in (first, other))
            else:
                (a, b), losses = zip(*map(tokens.bounded, (first, other)), strict=True)
            values = [shares @ np.c_[np.minimum(a, b), 1 - np.maximum(a, b), abs(b - a), b - a]]
            if not self.classes:
                values.append((2 * np.array(losses) - 1) @ shares)
            if self.metric == "loss":
                gaps = (losses[1] - losses[0]) * MOST_LOSS / MOST_GAP
                gaps = gaps.clip(-1, 1) if bounded else gaps
                values.append(shares @ np.c_[gaps, gaps**2])
            if self.by_class and self.of_spans:
                cells = spans.cells(truth, [first, other], shares, self.classes, bounded=bounded)
                values.append(cells.ravel())
            elif self.by_class:
                codes = 4 * truth.astype(np.int8) + 2 * first + other
                crowd = (codes > 0).sum(1).clip(min=self.most_flags)
                weights = shares * np.sqrt(self.most_flags / crowd) if bounded else shares
                values += [weights @ (codes == code) for code in range(1, len(_CELLS) + 1)]
            pairs.append(np.concatenate(values) * self.scales)
        return np.concatenate(pairs)

    def counts(self, models: Sequence[str], values: Floats, noise: float) -> PairedCounts:
        return PairedCounts(
            models=tuple(models),
            metric=self.metric,
            classes=self.classes,
            most_flags=self.most_flags,
            of_spans=self.of_spans,
            values=tuple(values),
            noise=noise,
        )


class PairedScores:
    """Of several sites' units together."""

    def __init__(self, counts: Sequence[PairedCounts]) -> None:
        self._layout = layout = PairedLayout.of(counts[0])
        self.metric = layout.metric
        values = np.sum([part.values for part in counts], 0).reshape(layout.pairs, -1)
        can_occur = np.ones(len(layout.scales))
        if layout.models == 1:
            agree = np.repeat(_CELLS[:, 1] == _CELLS[:, 2], layout.columns)
            can_occur = np.append([1, 1, 0, 0], agree if layout.classes else can_occur[4:])
        self._values = values / layout.scales * can_occur
        self._noise = math.hypot(*(part.noise for part in counts)) / layout.scales * can_occur

    @property
    def units(self) -> float:
        """How many took part, as far as the noise tells."""
        return max(0.0, float(self._values[:, :3].sum(1).mean()))

    def scores(self, model: int) -> Scores:
        (right, wrong, split, lead), sign = self._pair(model)[:4], 1 if model else -1
        noise = math.hypot(self._noise[0], *self._noise[2:4] / 2)
        hits, misses = right + (split + sign * lead) / 2, wrong + (split - sign * lead) / 2
        accuracy, units = intervals.ratio(hits, misses, noise, noise), max(self.units, 1)
        spread = noise * math.hypot(accuracy.value, 1 - accuracy.value) / units
        metrics = {"accuracy": accuracy.model_copy(update={"noise": spread})}
        if self._layout.by_class:
            cells, noises = self._cells(model)
            outcomes = _outcomes(2 if model else 1)
            each = math.hypot(*noises[outcomes[0], 0])
            hits, misses, alarms = (cells[rows].sum(0) for rows in outcomes)
            scores_of = spans.span_scores if self._layout.of_spans else class_scores
            return scores_of(metrics["accuracy"], hits, misses, alarms, each, each, units)
        if not self._layout.classes:
            lead = self._pair(model)[5 if model else 4]
            doubt = math.hypot(*self._noise[:3]) * min(abs(lead) / units, 1)
            metrics["loss"] = tokens.loss(lead, units, math.hypot(self._noise[4], doubt))
        return Scores(metrics=metrics)

    def difference(self, model: int, metric: str | None = None) -> Estimate | None:
        """That model's score less the first's. None for a metric whose counts are not paired."""
        metric = metric or self.metric
        if metric == "accuracy":
            return self._accuracy_difference(model)
        if metric == self.metric == "loss":
            return self._loss_difference(model)
        if metric not in _BY_MISSES or not self._layout.by_class:
            return None
        return self._ratio_difference(model, metric)

    def _pair(self, model: int) -> Floats:
        pair: Floats = self._values[max(0, model - 1)]
        return pair

    def _cells(self, model: int) -> tuple[Floats, Floats]:
        shape = len(_CELLS), -1
        return self._pair(model)[4:].reshape(shape), self._noise[4:].reshape(shape)

    def _accuracy_difference(self, model: int) -> Estimate:
        """McNemar's variance, with one more disagreement for small counts, and the noise."""
        _, _, split, lead = self._pair(model)[:4]
        if (units := self.units) <= Z_95 * math.hypot(*self._noise[:3]):
            return _UNKNOWN
        by_chance = max(split, abs(lead)) + 1 - min(lead**2 / units, abs(lead))
        return _around(lead / units, math.sqrt(by_chance + self._noise[3] ** 2) / units)

    def _loss_difference(self, model: int) -> Estimate:
        """The squares' sum is taken a deviation too high, and one more record for small counts."""
        (lead, squares), (noise, doubt) = self._pair(model)[6:], self._noise[6:]
        if (units := self.units) <= Z_95 * (in_units := math.hypot(*self._noise[:3])):
            return _UNKNOWN
        by_chance = max(squares - lead**2 / units, 0) + doubt + 1
        deviation = math.sqrt(by_chance + noise**2 + (in_units * lead / units) ** 2)
        capped = _around(MOST_GAP * lead / units, MOST_GAP * deviation / units, MOST_LOSS)
        if not noise or squares - 2 * doubt < _OFTEN_CAPPED * units:
            return capped
        # The two losses give the gap's size, and the capped differences what it is at least.
        first, other = (self.scores(each)["loss"] for each in (0, model))
        gap = other.value - first.value
        low = gap - math.hypot(other.errors[0], first.errors[1])
        high = gap + math.hypot(other.errors[1], first.errors[0])
        low, high = (low, min(high, capped.high)) if gap < 0 else (max(low, capped.low), high)
        return Estimate(value=gap, low=min(low, gap), high=max(high, gap))

    def _ratio_difference(self, model: int, metric: str) -> Estimate:
        """By the delta method. A record moves several cells at once, which widens the variance."""
        read = np.s_[:, -1:] if metric == "word_recall" else np.s_[:, : self._layout.classes]
        cells, noises = (each[read] for each in self._cells(model))
        if (units := self.units) <= Z_95 * math.hypot(*self._noise[:3]):
            return _UNKNOWN
        clustering = max(2, cells.sum() / units)
        if metric != "macro_f1":
            cells, noises = cells.sum(1, keepdims=True), np.hypot.reduce(noises, 1, keepdims=True)
        scores, slopes = [], []
        for hit, miss, alarm in (_outcomes(1), _outcomes(2)):
            costs = _BY_MISSES[metric] * miss + (1 - _BY_MISSES[metric]) * alarm
            hits, errors = cells[hit].sum(0).clip(min=0), (costs @ cells).clip(min=0)
            total = np.maximum(hits + errors, np.maximum(2 * noises.max(0), 1))
            scores.append(score := hits / total)
            slopes.append((np.outer(hit, 1 - score) - np.outer(costs, score)) / total)
        variances = clustering * (cells.clip(min=0) + 0.5) + noises**2
        deviation = math.sqrt(((slopes[1] - slopes[0]) ** 2 * variances).sum()) / cells.shape[1]
        return _around(float(np.mean(scores[1] - scores[0])), deviation)


def is_gain(difference: Estimate) -> bool:
    """Chance makes an equal model seem better once in forty times."""
    return difference.low > 0


def signed(difference: Estimate) -> str:
    if difference == _UNKNOWN:
        return "unknown: too few units for the noise"
    return f"{difference.value:+.3f} [{difference.low:+.3f}, {difference.high:+.3f}]"


def verdict(difference: Estimate, metric: Metric) -> str:
    gain = metric.gain(difference)
    word = "better" if is_gain(gain) else "worse" if gain.high < 0 else "no clear difference"
    return f"{signed(difference)}: {word}"


def _outcomes(column: int) -> tuple[Flags, Flags, Flags]:
    """The cells of one model's true positives, false negatives and false positives."""
    has, gives = _CELLS[:, 0], _CELLS[:, column]
    return has & gives, has & ~gives, ~has & gives


def _around(value: float, deviation: float, most: float = 1) -> Estimate:
    ends = value + Z_95 * deviation * np.array([-1, 0, 1])
    low, value, high = ends.clip(-most, most).tolist()
    return Estimate(value=value, low=low, high=high)


def exact_pair(
    task: Task, records: "Records", given: Sequence[Labels], metric: str, classes: int
) -> PairedScores:
    """Without noise: for public records, or for their owner's eyes alone."""
    layout = PairedLayout.for_task(task, len(given), metric, classes)
    truth = task.comparable(records.labels, range(classes), classes)
    values = layout.count(truth, given, records.shares, bounded=False)
    return PairedScores([layout.counts([""] * len(given), values, 0)])
