"""A run's charts, by file name."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedml_ops.coordinator.events import RoundRecord, SiteRound
from fedml_ops.protocol.scores import Counts, Estimate, Scores
from fedml_ops.reporting.charts import HeatMap, Plot, Series, by_row, curve
from fedml_ops.tasks.base import Confusion, Metric, Task

_MOST_NAMED_SITES, _MOST_CLASSES = 8, 30
_CLEAR_OF_NOISE = 1.96
"""In deviations."""
_OVERALL = {"kind": "band", "colour": "black"}


def round_charts(rounds: Sequence[RoundRecord], task: Task) -> dict[str, Plot]:
    """Without scores or without privacy, the charts that need them are left out."""
    whole = curve("whole round", [(r.round, r.seconds) for r in rounds], kind="bars", colour="0.85")
    times = [whole, *_by_site(rounds, lambda site: site.train_seconds)]
    title = "Time by round, and each site's training"
    charts = {"time.png": Plot(title, "round", "seconds", times, "whole", "from zero")}
    for name in ("accuracy", "loss"):
        if rounds[-1].scores and rounds[-1].scores.get(name):
            charts[f"{name}.png"] = _scores(rounds, task.metric(name))
    if not math.isfinite(rounds[-1].epsilon):
        return charts
    spent, so_far = _by_site(rounds, lambda site: site.epsilon), "ε of the model so far"
    if alone := [(r.round, r.epsilon_alone) for r in rounds if r.epsilon_alone]:
        spent.append(curve("if all others collude", alone, kind="dashed", colour="black"))
    title = f"Privacy spent, at δ = {max(site.delta for site in rounds[0].sites.values()):g}"
    charts["epsilon.png"] = Plot(title, "round", so_far, spent, "whole", "from zero")
    if rounds[-1].scores:
        pairs = [(r.epsilon, r.scores["accuracy"]) for r in rounds if r.scores]
        name, overall = task.metric("accuracy").title, [curve("all sites", pairs, **_OVERALL)]
        title = f"Validation {name} against privacy spent"
        charts["accuracy_vs_epsilon.png"] = Plot(title, so_far, name, overall)
    return charts


def _scores(rounds: Sequence[RoundRecord], metric: Metric) -> Plot:
    series = _by_site(rounds, lambda site: site.scores[metric.name] if site.scores else None)
    overall = [(record.round, record.scores[metric.name]) for record in rounds if record.scores]
    series.append(curve("all sites", overall, **_OVERALL))
    title = f"Validation {metric.title} by round, with 95% intervals"
    scale: Any = "share" if metric.span == 1 else "from zero"
    return Plot(title, "round", metric.title, series, "whole", scale)


def _by_site(
    rounds: Sequence[RoundRecord], value: Callable[[SiteRound], float | Estimate | None]
) -> list[Series]:
    """Sites with the same values share one line. Many lines become one cloud of points."""
    lines = defaultdict(list)
    for name in rounds[0].sites:
        if pairs := tuple((r.round, y) for r in rounds if (y := value(r.sites[name])) is not None):
            lines[pairs].append(name)
    if len(lines) > _MOST_NAMED_SITES:
        pairs_of_all = (pair for own in lines for pair in own)
        cloud = [(x, y.figure if isinstance(y, Estimate) else y) for x, y in pairs_of_all]
        return [curve("one site", cloud, kind="points", colour="#1f77b433")]
    series = []
    for pairs, names in lines.items():
        fits = len(names) == 1 or len(", ".join(names)) <= 20
        series.append(curve(", ".join(names) if fits else f"{len(names)} sites, all alike", pairs))
    return series


def class_chart(scores: Scores, labels: Sequence[str], source: str) -> Plot:
    """The weakest first."""
    recalls = scores.by_class["recall"]
    order = sorted(range(len(labels)), key=lambda at: recalls[at].high)[:_MOST_CLASSES]
    which = "Each class" if len(order) == len(labels) else f"The {len(order)} weakest classes"
    columns = {kind: [each[at] for at in order] for kind, each in scores.by_class.items()}
    return by_row(f"{which} on {source}, with 95% intervals", [labels[at] for at in order], columns)


def confusion_chart(confusion: Confusion, labels: Sequence[str], source: str) -> HeatMap:
    """Shaded by each row's shares."""
    columns, counts = confusion[0], confusion[1].astype(float)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    return HeatMap(f"Records of {source}, by their label", labels, columns, counts, shares)


def label_charts(
    histograms: Mapping[str, Counts], labels: Sequence[str]
) -> dict[str, Plot | HeatMap]:
    """From the noised histograms that the sites released."""
    counts = np.array([site.values for site in histograms.values()]).clip(min=0)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1e-9)
    by_label = dict(zip(labels, shares.T.tolist(), strict=True))
    covered = counts > _CLEAR_OF_NOISE * np.array([[site.noise] for site in histograms.values()])
    each = zip(histograms, covered.sum(1), strict=True)
    sites = [f"{name} ({count}/{len(labels)})" for name, count in each]
    return {
        "label_distribution.png": by_row(
            "Shares of each site's noised label counts", list(histograms), by_label, "bars"
        ),
        "class_coverage.png": HeatMap(
            "Shaded where a count is clear of its noise", sites, labels, counts, 0.7 * covered
        ),
    }
