"""When a trial is hopeless. The rule reads released scores only, so it costs no privacy."""

from collections.abc import Sequence

import numpy as np

from fedml_ops.coordinator.events import RoundRecord
from fedml_ops.protocol.scores import Z_95, Estimate
from fedml_ops.runs.results import RunPlan
from fedml_ops.search import front
from fedml_ops.search.config import WORST_SITE, Measure, SearchConfig, is_maximised, score_measures
from fedml_ops.search.record import TrialRecord

_LEAST_CURVES = 3
"""Finished trials from which to judge how much the later rounds can still gain."""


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

    for name, excess in front.violations(config.bounds, outlook).items():
        if excess > 0:
            return f"it cannot meet the constraint on {name}"
    if outlook.keys() >= set(config.objectives) and any(map(is_maximised, config.objectives)):
        for other in others:
            if other.feasible and front.dominates(other.measures, outlook, config.objectives):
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
