"""How often the 95% intervals hold the true score, and the bias of macro-F1, by simulation.

    python benchmarks/intervals.py

Four sites release their counts as in a run's last round, at ε = 3 and δ = 1e-5.
"""

import argparse
import itertools
import math

import numpy as np
from numpy.typing import NDArray

from fedml_ops.privacy.losses import gaussian_mu_squared
from fedml_ops.privacy.releases import METRICS_CLIP, last_round_share
from fedml_ops.protocol.scores import Counts
from fedml_ops.tasks import label_task
from fedml_ops.tasks.base import CountLayout
from fedml_ops.tasks.scores import estimate_scores

NOISE = METRICS_CLIP * math.sqrt(4 / gaussian_mu_squared(3, 1e-5) / last_round_share(10))


def population(classes: int, accuracy: float, *, skewed: bool) -> NDArray[np.float64]:
    """The share of each true and predicted class. If skewed, rare classes (Zipf) do worse."""
    ranks = np.arange(classes)
    shares = 1 / (1 + ranks * skewed)
    recall = accuracy + (0.1 - 0.4 * ranks / classes if skewed else 0.1 * np.cos(ranks))
    errors = np.outer(np.ones(classes), shares) * (1 - np.eye(classes))
    cells = np.diag(recall) + (1 - recall)[:, None] * errors / errors.sum(1, keepdims=True)
    return cells * (shares / shares.sum())[:, None]


def simulate(cells: NDArray[np.float64], units: int, tries: int, seed: int = 0) -> dict[str, float]:
    random, classes = np.random.default_rng(seed), len(cells)
    hits, layout = np.diag(cells), CountLayout(label_task("classify"), classes, by_class=True)
    recall, f1 = hits / cells.sum(1), np.mean(2 * hits / (cells.sum(0) + cells.sum(1)))
    rows = []
    for _ in range(tries):
        labels, predicted = np.divmod(random.choice(cells.size, units, p=cells.ravel()), classes)
        values = layout.task.counts(labels, predicted, np.ones(units), layout)
        values += random.normal(0, NOISE, len(values))
        counts = Counts(
            units=units,
            values=tuple(values),
            noise=NOISE,
            scales=layout.scales,
            attendance="counted_by_class",
        )
        scores = estimate_scores([counts])
        truths = {"accuracy": hits.sum(), "macro_f1": f1, "worst_recall": recall.min()}
        ends = {name: scores[name].interval for name in truths}
        row = {name: float(low <= truths[name] <= high) for name, (low, high) in ends.items()}
        low, high = np.array([one.interval for one in scores.by_class["recall"]]).T
        row["recall"] = float(np.mean((low <= recall) & (recall <= high)))
        rows.append(
            row | {"bias": scores["macro_f1"].value - f1, "width": np.ptp(ends["macro_f1"])}
        )
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=1000)
    tries = parser.parse_args().tries
    grid = itertools.product((2, 6, 20, 77), (30, 200, 2000, 10_000), (False, True))
    for seed, (classes, units, skewed) in enumerate(grid):
        cells = population(classes, 0.7 if skewed else 0.83, skewed=skewed)
        found = "  ".join(f"{k} {v:6.3f}" for k, v in simulate(cells, units, tries, seed).items())
        print(f"{classes:2} classes {units:6,} units {'skewed' if skewed else 'even':6}  {found}")


if __name__ == "__main__":
    main()
