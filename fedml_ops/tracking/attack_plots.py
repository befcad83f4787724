"""Membership attacks: the best that the guarantee allows, and what an audit achieved."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from fedml_ops.tracking import plots

Curve = Sequence[tuple[float, float]]


def roc_plot(measured: Curve, allowed: Curve, title: str) -> bytes:
    axes = _axes(allowed[0][0])
    axes.plot(*zip(*allowed, strict=True), "--", color="C3", label="most allowed")
    axes.plot(*zip(*measured, strict=True), color="C0", linewidth=2, label="this attack")
    axes.set(title=title)
    return plots.png(axes)


def _axes(least_rate: float) -> Axes:
    axes = plots.new_axes()
    axes.plot((least_rate, 1), (least_rate, 1), ":", color="0.5", label="guessing")
    axes.set(xscale="log", yscale="log", xlim=(least_rate, 1), ylim=(least_rate, 1.1))
    axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
    return axes
