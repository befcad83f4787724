"""A run's plots, as PNG files."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedml_ops.coordinator.events import RoundRecord, SiteRound
from fedml_ops.protocol.scores import Estimate

_MOST_NAMED_SITES = 8


def run_plots(rounds: Sequence[RoundRecord]) -> dict[str, bytes]:
    """By file name. Without scores or without privacy, the plots that need them are left out."""
    is_scored, is_private = rounds[-1].scores is not None, math.isfinite(rounds[-1].epsilon)
    wanted = {
        "accuracy.png": (_accuracy, is_scored),
        "loss.png": (_loss, any(r.scores and r.scores.get("loss") for r in rounds)),
        "epsilon.png": (_epsilon, is_private),
        "time.png": (_time, True),
        "accuracy_vs_epsilon.png": (_accuracy_against_epsilon, is_scored and is_private),
    }
    files = {}
    for name, (draw, applies) in wanted.items():
        if applies:
            axes = new_axes()
            draw(axes, rounds)
            files[name] = png(axes)
    return files


def new_axes() -> Axes:
    axes = Figure(figsize=(7.2, 4.2)).add_axes((0.1, 0.12, 0.62, 0.79))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def png(axes: Axes) -> bytes:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        axes.figure.savefig(buffer, format="png", dpi=110)  # type: ignore[union-attr]
    return buffer.getvalue()


def literal(text: str, length: int = 22) -> str:
    """`text` for a legend, where `$` would start a formula and a leading `_` would hide it."""
    return " " + text[:length].replace("$", r"\$")


def dodges(count: int, width: float) -> list[float]:
    """Shifts that set `count` series side by side, so that none hides another."""
    return [width * ((index + 0.5) / count - 0.5) for index in range(count)]


def _accuracy(axes: Axes, rounds: Sequence[RoundRecord]) -> None:
    def with_errors(site: SiteRound) -> tuple[float, ...] | None:
        estimate = site.scores and site.scores["accuracy"]
        return (estimate.value, *estimate.errors) if estimate else None

    _by_site(axes, rounds, with_errors)
    _overall_accuracy(axes, rounds, lambda record: record.round)
    axes.set(title="Validation accuracy by round, with 95% intervals")
    axes.set_ylim(max(-0.02, axes.get_ylim()[0]), min(1.02, axes.get_ylim()[1]))


def _loss(axes: Axes, rounds: Sequence[RoundRecord]) -> None:
    def with_errors(site: SiteRound) -> tuple[float, ...] | None:
        estimate = site.scores and site.scores.get("loss")
        return (estimate.value, *estimate.errors) if estimate else None

    _by_site(axes, rounds, with_errors)
    _overall(axes, [(r.round, r.scores.get("loss")) for r in rounds if r.scores])
    axes.set(title="Validation loss by round, with 95% intervals", ylabel="nats a token", ylim=0)


def _accuracy_against_epsilon(axes: Axes, rounds: Sequence[RoundRecord]) -> None:
    _overall_accuracy(axes, rounds, lambda record: record.epsilon)
    axes.set(title="Validation accuracy against privacy spent", xlabel="ε of this run so far")


def _epsilon(axes: Axes, rounds: Sequence[RoundRecord]) -> None:
    _by_site(axes, rounds, lambda site: (site.epsilon, 0, 0))
    delta = max(site.delta for site in rounds[0].sites.values())
    if any(alone := [record.epsilon_alone or 0 for record in rounds]):
        axes.plot(
            [r.round for r in rounds], alone, "--", color="black", label="if all others collude"
        )
    axes.set(title=f"Privacy spent, at δ = {delta:g}", ylabel="ε of this run so far", ylim=0)


def _time(axes: Axes, rounds: Sequence[RoundRecord]) -> None:
    seconds = [record.seconds for record in rounds]
    axes.bar([record.round for record in rounds], seconds, color="0.85", label="whole round")
    _by_site(axes, rounds, lambda site: (site.train_seconds, 0, 0) if site.train_seconds else None)
    axes.set(title="Time by round, and each site's training", ylabel="seconds", ylim=0)


def _overall_accuracy(
    axes: Axes, rounds: Sequence[RoundRecord], position: Callable[[RoundRecord], float]
) -> None:
    _overall(axes, [(position(r), r.scores["accuracy"]) for r in rounds if r.scores])
    axes.set(ylabel="accuracy")


def _overall(axes: Axes, scored: Sequence[tuple[float, Estimate | None]]) -> None:
    x, y, low, high = np.array([(at, e.value, *e.interval) for at, e in scored if e]).T
    axes.plot(x, y, "o-", color="black", markersize=4, label="all sites", zorder=3)
    axes.fill_between(x, low, high, color="black", alpha=0.15, label="95% interval", zorder=3)


def _by_site(
    axes: Axes,
    rounds: Sequence[RoundRecord],
    value: Callable[[SiteRound], tuple[float, ...] | None],
) -> None:
    """`value` comes with its errors down and up. Sites with the same values share one line."""
    lines = defaultdict(list)
    for name in rounds[0].sites:
        if points := tuple((r.round, *y) for r in rounds if (y := value(r.sites[name]))):
            lines[points].append(name)
    is_few = len(lines) <= _MOST_NAMED_SITES
    for (points, names), shift in zip(lines.items(), dodges(len(lines), 0.3), strict=True):
        fits = len(names) == 1 or len(", ".join(names)) <= 20
        label = literal(", ".join(names) if fits else f"{len(names)} sites, all alike")
        x, y, *errors = np.array(points).T
        style: dict[str, Any] = {
            "linewidth": 1,
            "elinewidth": 0.6,
            "alpha": 0.7 if is_few else 0.2,
            "label": label if is_few else None,
            "color": None if is_few else "C0",
        }
        axes.errorbar(
            x + shift,
            y,
            errors if is_few and np.any(errors) and len(x) <= 12 else None,
            fmt=".-" if is_few else ".",
            **style,
        )
    if not is_few:
        axes.plot([], [], ".", color="C0", alpha=0.4, label="one site")
    axes.set(xlabel="round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
