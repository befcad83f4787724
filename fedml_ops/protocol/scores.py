"""Counts that a site has released, and the scores that are estimated from them."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Literal, TypeVar

from pydantic import (
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from fedml_ops.common.schema import Schema
from fedml_ops.protocol.masking import MaskedShare, unmasked

Z_95 = 1.96
_DROWNED = 2 / 3
"""A score counts as unknown once its interval covers this share of its range."""

_DETAILS = ("_interval", "_intervals", "_noise", "_span")


MOST_LOSS = 8.0
"""In nats a token. A record with a higher loss counts as this in what a site releases."""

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
    """The values and scales are a generative model's: see `tasks.generate.tokens`."""
    of_spans: bool = False
    """The classes count spans, and one more counts words: see `tasks.entities.counts`."""


class PairedCounts(Schema):
    """What an evaluation released: see `tasks.paired`."""

    models: tuple[str, ...]
    """The SHA-256 of each adapter. Each of the others is paired with the first."""
    metric: str
    classes: int
    most_flags: int
    values: tuple[float, ...]
    noise: float
    masked: MaskedShare | None = None
    of_spans: bool = False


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
    noise: float = Field(default=0, exclude=True)
    """The standard deviation that privacy noise alone adds."""
    span: float = Field(default=1, exclude=True)
    """The width of the score's range."""

    @property
    def interval(self) -> Interval:
        return self.low, self.high

    @property
    def is_known(self) -> bool:
        """Noise may push it to an end of the range, which would cut its interval short."""
        return max(self.high - self.low, 2 * Z_95 * self.noise) < _DROWNED * self.span

    @property
    def known(self) -> float | None:
        return self.value if self.is_known else None

    @property
    def figure(self) -> float:
        """For a table of numbers: NaN if it is unknown."""
        return self.value if self.is_known else math.nan

    @property
    def errors(self) -> Interval:
        """Downwards and upwards, for an error bar."""
        return self.value - self.low, self.high - self.value

    def mirrored(self, total: float = 0) -> "Estimate":
        """Of `total` less this score."""
        ends = {"value": total - self.value, "low": total - self.high, "high": total - self.low}
        return self.model_copy(update=ends)

    def beats(self, other: "Estimate", z: float = Z_95) -> bool:
        """By more than noise and sampling explain (Newcombe's interval of a difference)."""
        return self.value - other.value > z / Z_95 * math.hypot(self.errors[0], other.errors[1])

    def __str__(self) -> str:
        value = f"{self.value:.3f}" if self.is_known else "unknown"
        return value if self.low == self.high else f"{value} [{self.low:.3f}, {self.high:.3f}]"

    def columns(self, name: str) -> dict[str, float]:
        """For a table of numbers. A score that is unknown is NaN."""
        score, slash, label = name.partition("/")
        figures = {"": self.figure, "_low": self.low, "_high": self.high}
        return {f"{score}{end}{slash}{label}": figure for end, figure in figures.items()}

    @classmethod
    def of(cls, value: float, interval: Interval | None = None, **more: float) -> "Estimate":
        """A score without an interval has one of no width."""
        low, high = interval or (value, value)
        return cls(value=value, low=low, high=high, **more)


class Scores(Schema):
    """Estimates by the name of their metric. Every task has `accuracy`.

    They are stored flat, as `NAME`, `NAME_interval` and `NAME_noise`. Scores that were stored
    before certificates had format 3 have no intervals.
    """

    metrics: dict[str, Estimate]
    by_class: dict[str, tuple[Estimate, ...]] = Field(default_factory=dict)
    """Such as `recall` and `precision`, in the order of the labels, if the counts were by class."""

    def __getitem__(self, metric: str) -> Estimate:
        return self.metrics[metric]

    def get(self, metric: str) -> Estimate | None:
        return self.metrics.get(metric)

    def of_classes(self, kind: str, labels: Sequence[str]) -> dict[str, Estimate]:
        return dict(zip(labels, self.by_class.get(kind, ()), strict=False))

    def noise(self, metric: str) -> float:
        """The noise of the noisiest class stands in for that of a score over classes."""
        recalls = self.by_class.get("recall", ())
        return self[metric].noise or max((recall.noise for recall in recalls), default=0)

    @model_serializer
    def _flat(self) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for name, one in self.metrics.items():
            flat |= {name: one.value}
            flat |= {f"{name}_interval": one.interval} if one.low < one.high else {}
            flat |= {f"{name}_noise": one.noise} if one.noise else {}
            flat |= {f"{name}_span": one.span} if one.span != 1 else {}
        for name, each in self.by_class.items():
            flat[name] = tuple(one.value for one in each)
            flat[f"{name}_intervals"] = tuple(one.interval for one in each)
            flat[f"{name}_noise"] = tuple(one.noise for one in each)
        return flat

    @model_validator(mode="before")
    @classmethod
    def _from_flat(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or "metrics" in stored:
            return stored
        # Earlier releases did not store the span of the loss.
        flat: dict[str, Any] = {"loss_span": MOST_LOSS} | stored
        metrics, by_class = {}, {}
        for name, value in flat.items():
            interval, noise = flat.get(f"{name}_interval"), flat.get(f"{name}_noise")
            if value in (None, [], ()) or name.endswith(_DETAILS):
                continue
            if isinstance(value, list | tuple):
                each = zip_longest(value, flat.get(f"{name}_intervals", ()), noise or ())
                by_class[name] = [Estimate.of(v, ends, noise=n or 0) for v, ends, n in each]
            else:
                span = flat.get(f"{name}_span", 1)
                metrics[name] = Estimate.of(value, interval, noise=noise or 0, span=span)
        return {"metrics": metrics, "by_class": by_class}


class Scored(Schema):
    """A result with `scores`. Its `flat_scores` are attributes too, and keys of its JSON."""

    model_config = ConfigDict(extra="ignore")

    scores: Scores | None = None

    @property
    def flat_scores(self) -> dict[str, Any]:
        accuracy = self.scores and self.scores["accuracy"]
        return {
            "accuracy": accuracy and accuracy.known,
            "accuracy_noise": accuracy and accuracy.noise,
            "accuracy_interval": accuracy and accuracy.interval,
        }

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name != "scores" and name in self.flat_scores:
            return self.flat_scores[name]
        raise AttributeError(f"{type(self).__name__} has no {name!r}")

    @model_serializer(mode="wrap")
    def _with_flat_scores(self, fields: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return self.flat_scores | fields(self)

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, stored: Any) -> Any:
        """Earlier releases stored some results with their flat scores alone."""
        if not isinstance(stored, dict):
            return stored
        for prefix in ("", "test_"):
            if stored.get(f"{prefix}accuracy") is not None and not stored.get(f"{prefix}scores"):
                keys = ("accuracy", "accuracy_noise", "accuracy_interval", "macro_f1")
                stored = stored | {f"{prefix}scores": {k: stored.get(prefix + k) for k in keys}}
        return stored
