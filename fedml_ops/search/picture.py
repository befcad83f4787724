"""The front as a PNG file."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from fedml_ops.search.config import Measure, score_measures, title
from fedml_ops.search.findings import Findings, error_bars
from fedml_ops.tracking import plots

STYLES = {
    "stopped early": ("x", "#999999", 6),
    "breaks a constraint": ("s", "#d55e00", 5),
    "dominated": ("o", "#b8b8b8", 5),
    "front": ("o", "#0072b2", 7),
    "recommended": ("*", "#e69f00", 15),
}


def front_png(findings: Findings, caption: str) -> bytes:
    panels = findings.panels
    figure = Figure(figsize=(2.2 + 4.6 * len(panels), 4.6), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (x, y) in zip(row, panels, strict=True):
        _panel(axes, findings, x, y)
    note = ", with 95% interval" if panels[0][1] in score_measures() else ""
    row[0].set(ylabel=title(panels[0][1]) + note)
    figure.suptitle(caption, fontsize=10, wrap=True)
    return plots.png(row[-1])


def _panel(axes: Axes, findings: Findings, x: Measure | None, y: Measure) -> None:
    for name, trials in findings.groups.items():
        if not trials:
            continue
        marker, colour, size = STYLES[name]
        xs = [trial.measures[x] if x else trial.number for trial in trials]
        ys = [trial.measures[y] for trial in trials]
        for position, measure in (("xerr", x), ("yerr", y)):
            if measure in score_measures():
                bars: dict[str, Any] = {position: error_bars(trials, measure)}
                axes.errorbar(xs, ys, fmt="none", ecolor=colour, elinewidth=1, alpha=0.5, **bars)
        axes.plot(xs, ys, marker, color=colour, markersize=size, label=name)
        if name in ("front", "recommended"):
            for trial, point in zip(trials, zip(xs, ys, strict=True), strict=True):
                axes.annotate(str(trial.number), point, (6, 4), textcoords="offset points", size=8)
    axes.set(xlabel=title(x) if x else "trial")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if x is None:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    elif x not in score_measures():
        low, high = axes.dataLim.intervalx
        if low > 0 and high > 4 * low:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5) if high < 50 * low else (1,)))
            axes.xaxis.set_minor_formatter(NullFormatter())
        else:
            axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.xaxis.set_major_formatter(EngFormatter("B") if x == "bytes" else "{x:g}")
