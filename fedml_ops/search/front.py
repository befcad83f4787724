"""Comparing trials: feasibility, the Pareto front, its hypervolume, and the trial to recommend."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import optuna
from optuna.study import StudyDirection

from fedml_ops.search.config import Measure, is_maximised, score_measures
from fedml_ops.search.results import Trial

Measures = Mapping[Measure, float]

_MARGIN = 0.1
"""How far beyond the worst trial the hypervolume's reference point lies, so that each counts."""
_SAME_TRAFFIC = 0.002


def loss(measure: Measure, value: float) -> float:
    """`value` on a scale where less is better. Costs differ by factors, so they are logarithms."""
    return -value if is_maximised(measure) else math.log(max(value, 1e-9))


def directions(objectives: Sequence[Measure]) -> list[StudyDirection]:
    return [
        StudyDirection.MAXIMIZE if is_maximised(m) else StudyDirection.MINIMIZE for m in objectives
    ]


def violations(bounds: Measures, measures: Measures) -> dict[str, float]:
    """For each constraint on one of `measures`, a number that is above 0 if it is broken."""
    return {
        name: loss(name, measures[name]) - loss(name, bound)
        for name, bound in bounds.items()
        if name in measures
    }


def dominates(left: Measures, right: Measures, objectives: Sequence[Measure]) -> bool:
    gaps = [loss(name, right[name]) - loss(name, left[name]) for name in objectives]
    return min(gaps) >= 0 and max(gaps) > 0


def level_traffic(sent: float, earlier: Iterable[Trial]) -> float:
    """`sent`, or an earlier trial's bytes if they are nearly the same.

    Messages differ by the digits of the numbers in them, which must not put a trial on the front.
    """
    known = (trial.measures["bytes"] for trial in earlier if trial.measures)
    return next((other for other in known if abs(other - sent) <= _SAME_TRAFFIC * sent), sent)


def pareto_front(trials: Iterable[Trial], objectives: Sequence[Measure]) -> list[Trial]:
    """The feasible trials that no other dominates, the best in the first objective first."""
    feasible = [trial for trial in trials if trial.feasible]
    front = [
        trial
        for trial in feasible
        if not any(dominates(other.measures, trial.measures, objectives) for other in feasible)
    ]
    return sorted(front, key=lambda trial: [loss(m, trial.measures[m]) for m in objectives])


@dataclass(frozen=True)
class Normaliser:
    """Maps each objective's loss to 0 for the best of some trials, and 1 just beyond the worst."""

    objectives: tuple[Measure, ...]
    best: tuple[float, ...]
    spans: tuple[float, ...]

    @classmethod
    def of(cls, points: Iterable[Measures], objectives: Sequence[Measure]) -> "Normaliser":
        losses = np.array([[loss(name, point[name]) for name in objectives] for point in points])
        spans = np.ptp(losses, axis=0) * (1 + _MARGIN)
        return cls(tuple(objectives), tuple(losses.min(0)), tuple(np.where(spans > 0, spans, 1)))

    def place(self, point: Measures) -> list[float]:
        axes = zip(self.objectives, self.best, self.spans, strict=True)
        return [float((loss(name, point[name]) - best) / span) for name, best, span in axes]

    def hypervolumes(self, points: Sequence[Measures]) -> list[float]:
        """The share of the unit box that the first 1, 2, … of `points` dominate."""
        # Optuna needs two objectives; one more that is always 0 leaves the volume as it is.
        width = len(self.objectives) + 1
        study = optuna.create_study(directions=["minimize"] * width)
        study.add_trials(optuna.create_trial(values=[*self.place(p), 0]) for p in points)
        with warnings.catch_warnings(action="ignore"):
            figure = optuna.visualization.plot_hypervolume_history(study, [1] * width)
        return [float(volume) for volume in figure.data[0].y]


def recommend(front: Sequence[Trial], objectives: Sequence[Measure]) -> Trial | None:
    """The best in the first objective, or a cheaper member whose score is within its interval."""
    if not front:
        return None
    best, *others = front
    if objectives[0] not in score_measures() or len(objectives) == 1:
        return best

    def is_level(trial: Trial) -> bool:
        # The best's interval alone decides, or a trial could get in by being noisy.
        low, high = best.estimate(objectives[0]).interval
        return low <= trial.measures[objectives[0]] <= max(high, best.measures[objectives[0]])

    scale = Normaliser.of((trial.measures for trial in front), objectives[1:])
    return min([best, *filter(is_level, others)], key=lambda t: sum(scale.place(t.measures)))
