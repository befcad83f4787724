"""The sites' labels, drawn from the noised histograms that they released."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedml_ops.protocol.scores import Counts
from fedml_ops.tracking import plots

_CLEAR_OF_NOISE = 1.96
_MOST_NAMES, _MOST_CELLS = 30, 120


def label_files(histograms: Mapping[str, Counts], labels: Sequence[str]) -> dict[str, bytes]:
    """By artifact path: the histograms, and their plots."""
    sites = {name: counts.model_dump() for name, counts in histograms.items()}
    document = {"format_version": 1, "labels": labels, "sites": sites}
    return {
        "label_histogram.json": json.dumps(document, indent=1).encode(),
        "plots/label_distribution.png": _distribution(histograms, labels),
        "plots/class_coverage.png": _coverage(histograms, labels),
    }


def _distribution(histograms: Mapping[str, Counts], labels: Sequence[str]) -> bytes:
    counts = np.array([site.values for site in histograms.values()]).clip(min=0)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1e-9)
    axes, starts = _axes(list(histograms)), shares.cumsum(1) - shares
    colours = colormaps["tab10" if len(labels) <= 10 else "tab20"]
    for i, label in enumerate(labels):
        name = plots.literal(label) if len(labels) <= colours.N else None
        colour = colours(i % colours.N)
        axes.barh(range(len(shares)), shares[:, i], left=starts[:, i], color=colour, label=name)
    axes.set(title="Label distribution by site", xlabel="share of noised counts", xlim=(0, 1))
    axes.invert_yaxis()
    return plots.png(axes)


def _coverage(histograms: Mapping[str, Counts], labels: Sequence[str]) -> bytes:
    counts = np.array([site.values for site in histograms.values()])
    covered = counts > _CLEAR_OF_NOISE * np.array([[site.noise] for site in histograms.values()])
    rows = zip(histograms, covered.sum(1), strict=True)
    axes = _axes([f"{name[:14]} ({count}/{len(labels)})" for name, count in rows])
    axes.imshow(covered, cmap="Blues", vmin=0, vmax=2.5, aspect="auto")
    if len(labels) <= _MOST_NAMES:
        axes.set_xticks(range(len(labels)), map(plots.literal, labels), rotation=30, ha="right")
    if counts.size <= _MOST_CELLS:
        for (site, label), count in np.ndenumerate(counts):
            axes.text(label, site, f"{max(0, count):,.0f}", ha="center", va="center", fontsize=9)
    axes.set(title="Class coverage: shaded where a count is clear of its noise")
    return plots.png(axes)


def _axes(sites: Sequence[str]) -> Axes:
    axes = Figure(figsize=(7.2, 4.2), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    if len(sites) <= _MOST_NAMES:
        axes.set_yticks(range(len(sites)), map(plots.literal, sites))
    else:
        axes.set(ylabel="site")
    return axes
