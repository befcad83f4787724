"""A comparison as a CSV file and plots."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from fedml_ops.comparison.results import ComparedRuns, Comparison, flat
from fedml_ops.protocol.scores import Estimate
from fedml_ops.tracking import plots
from fedml_ops.tracking.spreadsheet import csv_bytes

_MOST_NAMED = 10
_CURVES = Mapping[str, Mapping[int, float]]


def comparison_files(comparison: Comparison, curves: _CURVES) -> dict[str, bytes]:
    """By file name. `curves` holds each row's accuracy by round."""
    rows = [flat(row) for row in comparison.rows]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    files = {"comparison.csv": csv_bytes(columns, rows)}
    if any(_accuracy(row) for row in comparison.rows):
        files["accuracy.png"] = _accuracies(comparison.rows)
        files["trade_offs.png"] = _trade_offs(comparison.rows)
    if any(curves.values()):
        files["rounds.png"] = _rounds(curves)
    if any(row.sites for row in comparison.rows):
        files["sites.png"] = _sites(comparison.rows)
    if any("composite" in row.metrics for row in comparison.rows):
        files["composite.png"] = _composite(comparison)
    return files


def _accuracy(row: ComparedRuns) -> Estimate | None:
    return row.estimates.get("accuracy")


def _bars(
    axes: Axes, rows: Sequence[ComparedRuns], key: str, shift: float, label: str | None
) -> None:
    own = ((y + shift, row.estimates.get(key)) for y, row in enumerate(rows))
    if points := [(y, e.value, *e.errors) for y, e in own if e]:
        y, x, *errors = np.array(points).T
        axes.errorbar(x, y, xerr=errors, fmt="o", markersize=4, elinewidth=1, label=label)


def _by_row(rows: Sequence[ComparedRuns], title: str) -> Axes:
    axes = Figure(figsize=(8, 1.6 + 0.34 * len(rows)), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_yticks(range(len(rows)), [plots.literal(row.name, 44) for row in rows])
    axes.set(title=title, ylim=(len(rows) - 0.5, -0.5))
    return axes


def _accuracies(rows: Sequence[ComparedRuns]) -> bytes:
    axes = _by_row(rows, "Accuracy, with 95% intervals")
    _bars(axes, rows, "accuracy", -0.12, "validation")
    _bars(axes, rows, "test_accuracy", 0.12, "public test")
    axes.grid(alpha=0.25)
    return plots.png(axes)


def _trade_offs(rows: Sequence[ComparedRuns]) -> bytes:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    privacy, traffic = figure.subplots(1, 2, sharey=True)
    for index, row in enumerate(rows):
        if (mean := _accuracy(row)) is None:
            continue
        is_named = len(rows) <= _MOST_NAMED
        colour, label = (f"C{index}", plots.literal(row.name)) if is_named else ("C0", None)
        if math.isfinite(row.epsilon):
            privacy.errorbar(row.epsilon, mean.value, np.c_[[*mean.errors]], fmt="o", color=colour)
        else:
            privacy.axhline(mean.value, color=colour, linestyle="--")
        if sent := row.metrics.get("bytes"):
            traffic.errorbar(
                sent.value, mean.value, np.c_[[*mean.errors]], fmt="o", c=colour, label=label
            )
    dashes = "; dashed: no privacy" * any(math.isinf(row.epsilon) for row in rows)
    privacy.set(xlabel=f"ε of the model{dashes}", ylabel="validation accuracy")
    traffic.set(xlabel="bytes sent and received")
    traffic.xaxis.set_major_formatter(EngFormatter("B"))
    traffic.xaxis.set_major_locator(MaxNLocator(6))
    for axes in (privacy, traffic):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return plots.png(traffic)


def _rounds(curves: _CURVES) -> bytes:
    axes = plots.new_axes()
    for name, curve in curves.items():
        label = plots.literal(name) if len(curves) <= _MOST_NAMED else None
        axes.plot(list(curve), list(curve.values()), ".-", linewidth=1, label=label)
    axes.set(title="Validation accuracy by round", xlabel="round", ylabel="accuracy")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return plots.png(axes)


def _sites(rows: Sequence[ComparedRuns]) -> bytes:
    axes = _by_row(rows, "Validation accuracy by site, with 95% intervals")
    sites = list(dict.fromkeys(site for row in rows for site in row.sites))
    for site, shift in zip(sites, plots.dodges(len(sites), 0.5), strict=True):
        label = plots.literal(site) if len(sites) <= _MOST_NAMED else None
        _bars(axes, rows, f"site/{site}/accuracy", shift, label)
    axes.grid(alpha=0.25)
    return plots.png(axes)


def _composite(comparison: Comparison) -> bytes:
    rows = [row for row in comparison.rows if "composite" in row.metrics]
    axes = _by_row(rows, "Composite score, by part")
    weights = {name: weight for name, weight in comparison.weights if weight}
    left = np.zeros(len(rows))
    for name, weight in weights.items():
        points = np.array([100 * weight * row.parts[name] for row in rows]) / sum(weights.values())
        axes.barh(range(len(rows)), points, 0.6, left, label=name)
        left += points
    axes.set(xlim=(0, 100))
    return plots.png(axes)
