"""Charts as PNG files. Margins are set by hand, since fitting them would draw each chart twice."""

import io
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from fedml_ops.reporting.charts import Floats, HeatMap, Plot, Series

_MOST_NAMES, _MOST_IN_LEGEND, _MOST_NUMBERS, _MOST_DOTS = 30, 20, 250, 60
_LONGEST_ROW, _LONGEST_NAME = 44, 24
_PANEL, _CHARACTER, _ROW = 4.6, 0.078, 0.32
"""In inches."""
_MARKERS = {"circle": ("o", 4.5), "square": ("s", 5), "x": ("x", 6), "star": ("*", 15)}


def png(*panels: Plot | HeatMap, caption: str = "") -> bytes:
    """The panels side by side. They share their y axis, and the first one's legend."""
    first = panels[0]
    rows = [_literal(row, _LONGEST_ROW) for row in first.rows]
    rows = rows if len(rows) <= _MOST_NAMES else []
    named = [s.name for s in first.series if s.name and s.points] if isinstance(first, Plot) else []
    named = named if len(named) <= _MOST_IN_LEGEND else []
    left = max(0.8, 0.3 + _CHARACTER * max(map(len, rows), default=0))
    right = 0.7 + _CHARACTER * min(max(map(len, named)), _LONGEST_NAME) if named else 0.3
    bottom, top = 1.3 if isinstance(first, HeatMap) else 0.55, 0.9 if caption else 0.4
    width = left + _PANEL * len(panels) + right
    height = bottom + top + (max(_ROW * len(rows), 0.25 * len(named), 1) if rows else 3.3)
    figure = Figure(figsize=(width, height))
    margins = {"left": left / width, "right": 1 - right / width, "wspace": 0.08}
    margins |= {"bottom": bottom / height, "top": 1 - top / height}
    every = figure.subplots(1, len(panels), sharey=True, squeeze=False, gridspec_kw=margins)[0]
    for axes, panel in zip(every, panels, strict=True):
        axes.set_title(_literal(panel.title), fontsize=11, y=1)
        if isinstance(panel, Plot):
            _plot(axes, panel)
        else:
            _heat_map(axes, panel)
    if first.rows:
        every[0].set_ylim(len(first.rows) - 0.5, -0.5)
    if rows:
        every[0].set_yticks(range(len(rows)), rows)
    if named:
        place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False, "fontsize": 9}
        every[-1].legend(*every[0].get_legend_handles_labels(), **place)
    if caption:
        figure.suptitle(_literal(caption), fontsize=10, wrap=True)
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format="png", dpi=110, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def _literal(text: str, length: int = 200) -> str:
    """A `$` would start a formula, and a leading `_` would hide a name from the legend."""
    return " " + text[:length].replace("$", r"\$")


def _plot(axes: Axes, plot: Plot) -> None:
    palette = colormaps["tab10" if len(plot.series) <= 10 else "tab20"]
    stacked: dict[float, float] = defaultdict(float)
    for index, series in enumerate(plot.series):
        if not series.points:
            continue
        colour = series.colour or palette(index % palette.N)
        label = series.name and _literal(series.name, _LONGEST_NAME)
        style: dict[str, Any] = {"color": colour, "label": label}
        x, y = series.along("x")[0], series.along("y")[0]
        # Series are set a little apart, so that none hides another.
        shift = 0.4 * ((index + 0.5) / len(plot.series) - 0.5)
        if series.kind == "bars" and plot.rows:
            axes.barh(y, x, 0.7, [stacked[row] for row in y], **style)
            stacked.update({row: stacked[row] + value for row, value in zip(y, x, strict=True)})
        elif series.kind == "bars":
            axes.vlines(x, 0, y, linewidth=min(20, 220 / len(x)), zorder=0, **style)
        elif plot.rows:
            is_known = [getattr(point.x, "is_known", True) for point in series.points]
            _marks(axes, series, np.where(is_known, x, np.nan), y + shift, style)
        else:
            is_apart = plot.x_scale == "whole" and series.kind == "line"
            _marks(axes, series, x + shift if is_apart else x, y, style)
    # Differences can be negative, and are read against zero.
    if plot.rows and axes.get_xlim()[0] < -0.1 * axes.get_xlim()[1]:
        axes.axvline(0, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set(xlabel=plot.x, ylabel=plot.y)
    _scales(axes, plot)


def _marks(axes: Axes, series: Series, x: Floats, y: Floats, style: dict[str, Any]) -> None:
    (_, lefts, rights), (_, lows, highs) = series.along("x"), series.along("y")
    marker, size = _MARKERS[series.marker]
    if series.kind == "points":
        axes.plot(x, y, marker, markersize=size, **style)
    elif series.kind == "dashed":
        axes.plot(x, y, "--", **style)
    else:
        steps = "steps-post" if series.kind == "steps" else "default"
        width = 1.8 if series.kind == "band" else 1
        axes.plot(x, y, ".-" if len(x) <= _MOST_DOTS else "-", lw=width, ds=steps, **style)
    thin = {"color": style["color"], "linewidth": 0.8, "alpha": 0.6}
    if series.kind == "band":
        axes.fill_between(x, lows, highs, color=style["color"], alpha=0.15)
    elif (lows < highs).any() and (series.kind == "points" or len(x) <= 12):
        axes.vlines(x, lows, highs, **thin)
    if (lefts < rights).any():
        axes.hlines(y, lefts, rights, **thin)
    for point, place in zip(series.points, zip(x, y, strict=True), strict=True):
        if point.label:
            axes.annotate(point.label, place, (6, 4), textcoords="offset points", size=8)


def _scales(axes: Axes, plot: Plot) -> None:
    low, high = axes.dataLim.intervalx
    if plot.x_scale == "whole":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    elif plot.y_scale == "log":
        least = plot.series[0].along("x")[0].min()
        axes.set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1.1))
    elif plot.x_scale != "linear" and 0 < 4 * low < high:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5) if high < 50 * low else (1,)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    if plot.x_scale == "bytes":
        axes.xaxis.set_major_formatter(EngFormatter("B"))
    if plot.y_scale == "from zero":
        axes.set_ylim(0)
    elif plot.y_scale == "share":
        axes.set_ylim(max(-0.02, axes.get_ylim()[0]), min(1.02, axes.get_ylim()[1]))


def _heat_map(axes: Axes, heat: HeatMap) -> None:
    axes.imshow(heat.shades, cmap="Blues", vmin=0, vmax=1.8, aspect="auto")
    if len(heat.columns) <= _MOST_NAMES:
        names = [_literal(name, _LONGEST_NAME) for name in heat.columns]
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    if heat.counts.size <= _MOST_NUMBERS:
        for (row, column), count in np.ndenumerate(heat.counts):
            axes.text(column, row, f"{count:,.0f}", ha="center", va="center", fontsize=9)
