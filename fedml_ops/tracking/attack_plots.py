"""Membership attacks: the best that the guarantee allows, and what an audit achieved."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from fedml_ops.privacy.attacks import TradeOff
from fedml_ops.schema.proposal import Proposal
from fedml_ops.tracking import plots

Curve = Sequence[tuple[float, float]]


def trade_off_plot(proposal: Proposal) -> bytes:
    rates = [rate for rate, _ in proposal.attacks.curve]
    generic = TradeOff.of_guarantee(proposal.epsilon, proposal.delta)
    axes = _axes(rates[0])
    axes.plot(*zip(*proposal.attacks.curve, strict=True), linewidth=2, label="this plan")
    axes.plot(rates, list(map(generic.true_positive_rate, rates)), "--", label="(ε, δ) alone")
    axes.set(
        title=f"The best membership attack at ε = {proposal.epsilon:g}, δ = {proposal.delta:g}"
    )
    return plots.png(axes)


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
