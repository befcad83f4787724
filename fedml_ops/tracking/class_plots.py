"""How a model does on each class."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from fedml_ops.protocol.scores import Scores
from fedml_ops.tasks.base import Confusion
from fedml_ops.tracking import plots
from fedml_ops.tracking.spreadsheet import csv_bytes

_MOST_CLASSES, _MOST_NUMBERED = 30, 250


def classes_png(scores: Scores, labels: Sequence[str], source: str) -> bytes:
    """The weakest first. A score that is unknown has its interval and no point."""
    recalls = scores.by_class["recall"]
    order = sorted(range(len(labels)), key=lambda at: recalls[at].high)[:_MOST_CLASSES]
    axes = Figure(figsize=(7.2, 1.5 + 0.3 * len(order)), layout="constrained").add_subplot()
    series = {"recall": recalls, "precision": scores.by_class["precision"]}
    for index, (kind, estimates) in enumerate(series.items()):
        y, shown = np.arange(len(order)) + 0.3 * index - 0.15, [estimates[at] for at in order]
        axes.hlines(y, *np.array([e.interval for e in shown]).T, color=f"C{index}", linewidth=1)
        values = [e.value if e.is_known else np.nan for e in shown]
        axes.plot(values, y, "o", color=f"C{index}", markersize=4, label=kind)
    axes.set_yticks(range(len(order)), [plots.literal(labels[at]) for at in order])
    which = "Each class" if len(order) == len(labels) else f"The {len(order)} weakest classes"
    axes.set(title=f"{which} on {source}, with 95% intervals", xlim=(-0.02, 1.02))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return plots.png(axes)


def confusion_csv(table: Confusion, labels: Sequence[str]) -> bytes:
    columns = ("label", *table[0])
    rows = zip(labels, table[1].tolist(), strict=True)
    return csv_bytes(columns, (dict(zip(columns, (name, *r), strict=True)) for name, r in rows))


def confusion_png(table: Confusion, labels: Sequence[str], source: str) -> bytes:
    """Shaded by each row's shares."""
    columns, cells = table
    height = min(10, 2.5 + 0.3 * len(labels))
    axes = Figure(figsize=(7.2, height), layout="constrained").add_subplot()
    shares = cells / cells.sum(1, keepdims=True).clip(min=1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1.5, aspect="auto")
    if len(labels) <= _MOST_CLASSES:
        axes.set_yticks(range(len(labels)), map(plots.literal, labels))
        axes.set_xticks(range(len(columns)), map(plots.literal, columns), rotation=30, ha="right")
    for (row, column), count in np.ndenumerate(cells) if cells.size <= _MOST_NUMBERED else ():
        axes.text(column, row, f"{count:,}", ha="center", va="center", fontsize=9)
    axes.set(title=f"Records of {source}, by their label")
    return plots.png(axes)
