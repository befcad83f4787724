"""Counts that a site has released, and the scores that are estimated from them."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from fedml_ops.protocol.masking import MaskedShare, unmasked
from fedml_ops.schema import Schema

Z_95 = 1.96
_DROWNED = 2 / 3
"""An interval this wide says next to nothing."""

MOST_LOSS = 8.0
"""In nats a token. A record with a higher loss counts as this in what a site releases."""

Metric = Literal["accuracy", "macro_f1", "micro_f1", "worst_recall"]
METRIC_TITLES: dict[Metric, str] = {
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "worst_recall": "worst recall",
}
Interval = tuple[float, float]
Scales = tuple[float, float, float]
FIRST_SCALES: Scales = (math.sqrt(2), 1, 1)
"""Those of counts that were stored without any."""


class Counts(Schema):
    """Counts over a declared number of `units`, each with noise of standard deviation `noise`."""

    units: int
    values: tuple[float, ...]
    """Of validation: right and wrong answers, whose sum is the number of units that took part;
    then, in some rounds, each class's true positives, its false negatives and its false
    positives."""
    noise: float
    scales: Scales = FIRST_SCALES
    """The factors of right and wrong, of the true positives and of the rest, before the noise."""
    attendance: Literal["counted", "counted_by_class", "all", "by_class", "unknown"] = "all"
    """With `counted_by_class`, the classes' counts add up to right and wrong too. The last three
    are of report formats up to 3: see `tasks.old_scores`."""
    masked: MaskedShare | None = None
    """In place of `values`, for a share of a sum: see `summed`."""
    of_tokens: bool = False
    """The values and scales are a generative model's: see `tasks.tokens`."""


class PairedCounts(Schema):
    """What an evaluation released: see `tasks.paired`."""

    models: tuple[str, ...]
    """The SHA-256 of each adapter. Each of the others is paired with the first."""
    metric: Metric
    classes: int
    most_flags: int
    values: tuple[float, ...]
    noise: float
    masked: MaskedShare | None = None


Summand = TypeVar("Summand", Counts, PairedCounts)


def summed(parts: Sequence[Summand]) -> Sequence[Summand]:
    """Every site's masked share as one; any other counts as they are."""
    if not (shares := [part.masked for part in parts if part.masked]):
        return parts
    values = unmasked([share.array for share in shares], shares[0].spacing)
    noise = math.hypot(*(part.noise for part in parts))
    together: dict[str, Any] = {"values": tuple(values.tolist()), "noise": noise, "masked": None}
    return [parts[0].model_copy(update=together | _attendance(parts))]


def _attendance(parts: Sequence[Counts | PairedCounts]) -> dict[str, Any]:
    counts = [part for part in parts if isinstance(part, Counts)]
    partial = next((part.attendance for part in counts if part.attendance != "all"), "all")
    return {"units": sum(part.units for part in counts), "attendance": partial} if counts else {}


class Estimate(Schema):
    """A score, and its 95% interval from privacy noise and sampling together."""

    value: float
    low: float
    high: float

    @property
    def interval(self) -> Interval:
        return self.low, self.high

    @property
    def is_known(self) -> bool:
        return self.high - self.low < _DROWNED

    @property
    def figure(self) -> float:
        """For a table of numbers: NaN if it is unknown."""
        return self.value if self.is_known else math.nan

    @property
    def errors(self) -> Interval:
        """Downwards and upwards, for an error bar."""
        return self.value - self.low, self.high - self.value

    def beats(self, other: "Estimate", z: float = Z_95) -> bool:
        """By more than noise and sampling explain (Newcombe's interval of a difference)."""
        return self.value - other.value > z / Z_95 * math.hypot(self.errors[0], other.errors[1])

    def __str__(self) -> str:
        value = f"{self.value:.3f}" if self.is_known else "unknown"
        return value if self.low == self.high else f"{value} [{self.low:.3f}, {self.high:.3f}]"

    @classmethod
    def of(cls, value: float | None, interval: Interval | None) -> "Estimate | None":
        """A score that was stored without an interval has one of no width."""
        if value is None:
            return None
        low, high = interval or (value, value)
        return cls(value=value, low=low, high=high)


class LossEstimate(Estimate):
    """Lower is better."""

    @property
    def is_known(self) -> bool:
        return self.high - self.low < _DROWNED * MOST_LOSS


class Scores(Schema):
    """Each `_noise` is the standard deviation that privacy noise alone adds.

    A round that released no counts by class has accuracy alone. Scores that were stored before
    certificates had format 3 have no intervals.
    """

    accuracy: float
    """With several labels a record: the share of records whose labels are all right.
    For a generative model: that of the targets' tokens."""
    accuracy_noise: float
    macro_f1: float | None = None
    recall: tuple[float, ...] = ()
    recall_noise: tuple[float, ...] = ()
    majority_share: float | None = None
    micro_f1: float | None = None
    worst_recall: float | None = None
    precision: tuple[float, ...] = ()
    accuracy_interval: Interval | None = None
    macro_f1_interval: Interval | None = None
    micro_f1_interval: Interval | None = None
    worst_recall_interval: Interval | None = None
    recall_intervals: tuple[Interval, ...] = ()
    precision_intervals: tuple[Interval, ...] = ()
    loss: float | None = None
    """This and the rest are a generative model's. It is in nats a target token."""
    loss_noise: float = 0
    loss_interval: Interval | None = None
    bleu: float | None = None
    """From 0 to 100, as is `rouge_l`. Both are known on public records alone."""
    rouge_l: float | None = None

    @property
    def loss_estimate(self) -> Estimate | None:
        return LossEstimate.of(self.loss, self.loss_interval)

    def estimate(self, metric: Metric) -> Estimate | None:
        return Estimate.of(getattr(self, metric), getattr(self, f"{metric}_interval"))

    def by_class(self, kind: Literal["recall", "precision"]) -> list[Estimate]:
        values = getattr(self, kind)
        intervals = getattr(self, f"{kind}_intervals") or [(value, value) for value in values]
        return [
            Estimate(value=v, low=a, high=b) for v, (a, b) in zip(values, intervals, strict=True)
        ]
