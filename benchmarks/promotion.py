"""How often an evaluation promotes a challenger, in simulation.

    python benchmarks/promotion.py [--tries N]

Each try draws two models' answers, and releases them as the sites would. It gives the share of
equal challengers that are promoted, and the gain that is found in 80% of tries: paired, and from
two separate scores at the same ε in all.
"""

import argparse
import math
from dataclasses import dataclass

import numpy as np

from fedml_ops.privacy.losses import gaussian_mu_squared
from fedml_ops.privacy.releases import METRICS_CLIP
from fedml_ops.protocol.scores import Estimate
from fedml_ops.tasks import label_task
from fedml_ops.tasks.base import CountLayout
from fedml_ops.tasks.paired import PairedLayout, PairedScores, is_gain
from fedml_ops.tasks.scores import estimate_scores

_POWER, _UNPAIRED_LEAD = 0.8, 1.645


@dataclass(frozen=True)
class Setting:
    units: int
    """At all sites together."""
    epsilon: float
    metric: str = "accuracy"
    classes: int = 3
    sites: int = 3
    accuracy: float = 0.7
    churn: float = 0.04
    """The share of records that each of two equal models alone gets right."""

    def promotions(self, gain: float, tries: int) -> tuple[float, float]:
        """The shares of tries in which a challenger with this gain in accuracy is promoted."""
        random = np.random.default_rng(0)
        paired, unpaired = np.mean([self._try(gain, random) for _ in range(tries)], axis=0)
        return paired, unpaired

    def _try(self, gain: float, random: np.random.Generator) -> tuple[bool, bool]:
        k, n, ones = self.classes, self.units, np.ones(self.units)
        shares = 1 / np.arange(1, k + 1)
        truth, lot = random.choice(k, n, p=shares / shares.sum()), random.random(n)
        mistake = (truth + random.integers(1, k, n)) % k
        is_right = (
            lot < self.accuracy,
            (lot > self.churn) & (lot < self.accuracy + self.churn + gain),
        )
        answers = [np.where(right, truth, mistake) for right in is_right]
        noise = METRICS_CLIP * math.sqrt(self.sites / gaussian_mu_squared(self.epsilon, 1e-5))

        layout = PairedLayout(2, self.metric, k, label_task("classify").most_flags(k))
        flags = [label_task("classify").flags(labels, k) for labels in (truth, *answers)]
        exact = layout.count(flags[0], flags[1:], ones, bounded=True)
        counts = layout.counts(["", ""], exact + random.normal(0, noise, len(exact)), noise)
        difference = PairedScores([counts]).difference(1)

        def alone(predicted: np.ndarray) -> Estimate | None:
            by_class, each = self.metric != "accuracy", noise * math.sqrt(2)
            layout = CountLayout(label_task("classify"), k, by_class)
            exact = layout.task.counts(truth, predicted, ones, layout)
            values = tuple(exact + random.normal(0, each, len(exact)))
            counts = layout.counts(n, values, each)
            return estimate_scores([counts]).get(self.metric)

        old, new = map(alone, answers)
        is_ahead = bool(old and new and new.beats(old, _UNPAIRED_LEAD))
        return bool(difference and is_gain(difference)), is_ahead

    def least_gain(self, method: int, tries: int) -> str:
        low, high = 0.0, 1 - self.accuracy - self.churn
        if self.promotions(high, tries)[method] < _POWER:
            return f"over {high:.2f}"
        for _ in range(7):
            gain = (low + high) / 2
            is_found = self.promotions(gain, tries)[method] >= _POWER
            low, high = (low, gain) if is_found else (gain, high)
        return f"{high:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=400)
    tries = parser.parse_args().tries
    print("| Units | ε | str | Equal promoted: paired | unpaired | Gain: paired | unpaired |")
    for setting in (
        Setting(300, 1),
        Setting(300, 3),
        Setting(1500, 1),
        Setting(1500, 3),
        Setting(10_000, 1),
        Setting(1500, 3, "macro_f1", 6),
    ):
        equal = [f"{share:.1%}" for share in setting.promotions(0, 5 * tries)]
        gains = [setting.least_gain(method, tries) for method in (0, 1)]
        cells = (f"{setting.units:,}", f"{setting.epsilon:g}", setting.metric, *equal, *gains)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
