"""Comparing trials by their released scores: the Pareto front, and who cannot reach it."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import optuna
from optuna.study import StudyDirection

from fedml_ops.coordinator.events import RoundRecord
from fedml_ops.protocol.scores import Z_95, Estimate
from fedml_ops.runs.results import RunPlan
from fedml_ops.search.config import WORST_SITE, Measure, SearchConfig, is_maximised, score_measures
from fedml_ops.search.results import Trial, TrialRecord

Measures = Mapping[Measure, float]

_MARGIN = 0.1
"""How far beyond the worst trial the hypervolume's reference point lies, so that each counts."""
_SAME_TRAFFIC = 0.002
_LEAST_CURVES = 3
"""Finished trials from which to judge how much the later rounds can still gain."""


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
    ranked = {trial.number: trial.ranked_measures for trial in feasible}
    front = [
        trial
        for trial in feasible
        if not any(dominates(other, ranked[trial.number], objectives) for other in ranked.values())
    ]
    return sorted(front, key=lambda trial: [loss(m, ranked[trial.number][m]) for m in objectives])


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
    """The best in the first objective, or a cheaper member whose score is within its interval.

    An unknown score never wins.
    """
    front = [trial for trial in front if all(trial.estimate(m).is_known for m in objectives)]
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


def estimates_of(round: RoundRecord) -> dict[Measure, Estimate]:
    """Those that the round released."""
    released = round.scores.metrics if round.scores else {}
    found = {name: released[name] for name in score_measures() if name in released}
    if sites := [site.scores["accuracy"] for site in round.sites.values() if site.scores]:
        ends = {end: min(getattr(site, end) for site in sites) for end in ("value", "low", "high")}
        found[WORST_SITE.name] = Estimate(**ends, noise=max(site.noise for site in sites))
    return found


def scores_of(round: RoundRecord) -> dict[Measure, float]:
    return {name: e.value for name, e in estimates_of(round).items() if is_maximised(name)}


def planned_costs(plan: RunPlan, rounds: Sequence[RoundRecord]) -> dict[Measure, float]:
    """The costs of all rounds, were those to come as cheap as the cheapest of this phase."""
    alike = [round for round in rounds if round.trained_lora == rounds[-1].trained_lora]
    to_come = plan.recipe.rounds - len(rounds)
    traffic = [round.bytes_up + round.bytes_down for round in rounds]
    seconds = [round.seconds for round in rounds]
    return {
        "epsilon": plan.epsilon,
        "bytes": sum(traffic) + to_come * min(traffic[-len(alike) :]),
        "train_seconds": sum(seconds) + to_come * min(seconds[-len(alike) :]),
    }


def reason_to_stop(
    config: SearchConfig,
    plan: RunPlan,
    rounds: Sequence[RoundRecord],
    others: Sequence[TrialRecord],
) -> str | None:
    """Why the trial cannot reach the front, even if its remaining rounds go well."""
    done, total = len(rounds), plan.recipe.rounds
    if done == total:
        return None
    outlook = planned_costs(plan, rounds)
    # A phase's first round also sends the weights and encodes the records, so it is no guide.
    if done < 2 or rounds[-2].trained_lora != rounds[-1].trained_lora:
        outlook["bytes"] = sum(round.bytes_up + round.bytes_down for round in rounds)
        outlook["train_seconds"] = sum(round.seconds for round in rounds)
    is_last_phase = rounds[-1].trained_lora == plan.recipe.phases[-1].lora
    if is_last_phase and 2 * done >= total:
        outlook |= _best_case(rounds, done / total, others)

    for name, excess in violations(config.bounds, outlook).items():
        if excess > 0:
            return f"it cannot meet the constraint on {name}"
    if outlook.keys() >= set(config.objectives) and any(map(is_maximised, config.objectives)):
        for other in others:
            if other.feasible and dominates(other.ranked_measures, outlook, config.objectives):
                return f"it cannot catch up with trial {other.number}"
    return None


def _best_case(
    rounds: Sequence[RoundRecord], progress: float, others: Sequence[TrialRecord]
) -> dict[Measure, float]:
    """Its scores, raised by their noise and by what most finished trials gained from here on.

    One unlucky draw of noise must not end a trial, so this is never below an earlier round's score.
    """
    round = rounds[-1]
    curves = [other.curve for other in others if other.state == "finished" and other.curve]
    if round.scores is None or len(curves) < _LEAST_CURVES:
        return {}
    gains = [curve[-1] - curve[max(0, int(progress * len(curve)) - 1)] for curve in curves]
    gain = max(0.0, float(np.quantile(gains, 0.75)))
    noise = {name: e.noise for name, e in estimates_of(round).items()}
    noise |= {name: round.scores.noise(name) for name in round.scores.metrics}
    so_far = [scores_of(earlier) for earlier in rounds]
    return {
        name: max(value + gain + Z_95 * noise[name], *(s.get(name, 0) for s in so_far))
        for name, value in so_far[-1].items()
    }
