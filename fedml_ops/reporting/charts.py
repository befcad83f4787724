"""What a chart shows, whatever draws it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Estimated(Protocol):
    """A value with its interval."""

    @property
    def value(self) -> float: ...

    @property
    def interval(self) -> tuple[float, float]: ...

    @property
    def is_known(self) -> bool: ...


@dataclass(frozen=True)
class Point:
    x: float | Estimated
    y: float | Estimated
    label: str = ""
    """Written beside it."""
    details: Sequence[str] = ()
    """Shown on hovering over it, in a page."""
    url: str = ""


@dataclass(frozen=True)
class Series:
    """A `band` is a line whose intervals are shaded. `bars` are stacked."""

    name: str
    points: Sequence[Point]
    kind: Literal["points", "line", "band", "dashed", "steps", "bars"] = "points"
    colour: str | None = None
    marker: Literal["circle", "square", "x", "star"] = "circle"

    def along(self, axis: Literal["x", "y"]) -> tuple[Floats, Floats, Floats]:
        """The values, and the low and high ends of their intervals."""
        each = (getattr(point, axis) for point in self.points)
        rows = [(c.value, *c.interval) if hasattr(c, "interval") else (c, c, c) for c in each]
        values, lows, highs = np.array(rows, float).reshape(-1, 3).T
        return values, lows, highs


@dataclass(frozen=True)
class Plot:
    title: str
    x: str
    y: str
    series: Sequence[Series]
    x_scale: Literal["linear", "whole", "log", "bytes"] = "linear"
    y_scale: Literal["linear", "from zero", "share", "log"] = "linear"
    rows: Sequence[str] = ()
    """Names for y = 0, 1 and so on, from the top."""


@dataclass(frozen=True)
class HeatMap:
    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    counts: Floats
    shades: Floats
    """From 0 to 1."""


def by_row(
    title: str,
    rows: Sequence[str],
    columns: Mapping[str, Sequence[float | Estimated | None]],
    kind: Literal["points", "bars"] = "points",
) -> Plot:
    """Each of `columns` has a value, or None, for each of `rows`."""
    series = [
        Series(name, [Point(x, y) for y, x in enumerate(values) if x is not None], kind)
        for name, values in columns.items()
    ]
    return Plot(title, "", "", series, rows=rows)


def curve(name: str, pairs: Iterable[tuple[float, float | Estimated]], **style: Any) -> Series:
    """A score that is unknown is left out."""
    style.setdefault("kind", "line")
    return Series(name, [Point(x, y) for x, y in pairs if getattr(y, "is_known", True)], **style)


def attack_plot(title: str, allowed: Series, found: Series) -> Plot:
    """True- against false-positive rates of membership attacks."""
    least = allowed.along("x")[0].min()
    guessing = curve("guessing", [(least, least), (1, 1)], kind="dashed", colour="grey")
    series = guessing, allowed, found
    return Plot(title, "false-positive rate", "true-positive rate", series, "log", "log")
