"""Pacing, the front, the sampler and early stopping, on invented trials."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.losses import gaussian_mu_squared
from fedml_ops.protocol.scores import Scores
from fedml_ops.search import front
from fedml_ops.search.budget import Pace
from fedml_ops.search.config import Choices, Interval
from fedml_ops.search.definition import load_search
from fedml_ops.search.front import reason_to_stop
from fedml_ops.search.report import _importances
from fedml_ops.search.results import TrialRecord
from fedml_ops.search.sampler import Proposer

BUDGET = Budget.of(8, 1e-5)
WHOLE = 2 * BUDGET.capacity / BUDGET.order
BOTH = ("accuracy", "epsilon")


def definition(space, **keys):
    pipeline = {"data": {"synthetic": "vitals"}}
    return load_search({"pipeline": pipeline, "budget": {"epsilon": 8}, "space": space} | keys)


def finished(number, accuracy, epsilon, params=None, **fields):
    measures = {"accuracy": accuracy, "epsilon": epsilon}
    fields = {"feasible": True, "params": params or {}, "measures": measures} | fields
    return TrialRecord(number=number, state="finished", **fields)


@pytest.mark.parametrize(("epsilon", "fitting"), [(1, 34), (2, 9)])
def test_the_forecast_matches_the_published_counts(epsilon, fitting):
    assert Pace(WHOLE, 100, Choices((epsilon,)), 1e-5, 8).trials_that_fit == fitting


@given(st.integers(1, 25), st.floats(0.05, 0.6))
def test_trials_that_take_all_they_may_still_leave_enough_for_the_rest(trials, lowest):
    pace = Pace(WHOLE, trials, Interval(lowest, 100, log=True, whole=False), 1e-5, 8)
    while pace.trials:
        assert pace.fits
        assert pace.largest_epsilon >= lowest
        price = gaussian_mu_squared(pace.largest_epsilon, 1e-5)
        assert price <= 3 * pace.left / pace.trials
        pace = replace(pace, left=pace.left - price, trials=pace.trials - 1)
    assert pace.left >= 0


def test_the_front_holds_only_feasible_trials_that_none_beats():
    trials = [
        finished(0, 0.9, 2),
        finished(1, 0.8, 1),
        finished(2, 0.8, 2),
        finished(3, 0.99, 0.1, feasible=False),
    ]
    assert [trial.number for trial in front.pareto_front(trials, BOTH)] == [0, 1]


@pytest.mark.parametrize(("sent", "counted"), [(250_390, 250_480), (248_000, 248_000)])
def test_a_few_bytes_make_no_trade_off(sent, counted):
    earlier = [
        TrialRecord(number=0, state="lost", params={}),
        finished(1, 1, 1, measures={"bytes": 250_480}),
    ]
    assert front.level_traffic(sent, earlier) == counted


def test_hypervolume_is_the_area_that_the_front_dominates():
    scale = front.Normaliser(BOTH, best=(-1, 0), spans=(1, 1))
    points = [(0.5, 0.25), (0.4, 0.5), (0.75, 0.5)]
    volumes = scale.hypervolumes([{"accuracy": a, "epsilon": math.exp(e)} for a, e in points])
    assert volumes == pytest.approx([0.375, 0.375, 0.5])


@pytest.mark.parametrize(("noise", "winner"), [(0.001, 0), (0.01, 1)])
def test_a_cheaper_trial_is_recommended_if_only_noise_puts_it_behind(noise, winner):
    trials = [finished(0, 0.91, 2, accuracy_noise=noise), finished(1, 0.9, 1, accuracy_noise=0.15)]
    assert front.recommend([*trials, finished(2, 0.5, 0.1)], BOTH).number == winner


def test_the_sampler_stays_within_the_pace_and_never_repeats():
    search = definition({"privacy.epsilon": [0.5, 1, 7], "model.rank": [0, 2]})
    pace, records = Pace(WHOLE, 20, search.epsilons, 1e-5, 8), []
    while params := Proposer(search).propose(records, pace):
        records.append(TrialRecord(number=len(records), state="running", params=params))
    tried = sorted(tuple(record.params.values()) for record in records)
    assert tried == [(0.5, 0), (0.5, 2), (1, 0), (1, 2)]


def test_the_sampler_learns_from_rejections():
    """Accuracy rises with the rank, but ranks above 40 are turned away."""
    search = definition({"model.rank": {"low": 1, "high": 100}}, objectives=["accuracy"])
    pace = Pace(math.inf, 20, search.epsilons, 1e-5, 8)
    good = [finished(r, r / 100, 1, {"model.rank": r}) for r in (2, 9, 16, 23, 30)]
    bad = [
        TrialRecord(number=r, state="rejected", params={"model.rank": r}) for r in range(42, 101, 9)
    ]
    assert Proposer(search).propose(good, pace)["model.rank"] > 40
    assert 30 < Proposer(search).propose(good + bad, pace)["model.rank"] <= 40


def rounds(*accuracies, noise=0.01):
    def round(accuracy):
        scores = Scores(
            accuracy=accuracy, macro_f1=accuracy, accuracy_noise=noise, recall_noise=(noise,)
        )
        costs = {"bytes_up": 50, "bytes_down": 50, "seconds": 1}
        return SimpleNamespace(scores=scores, sites={}, trained_lora=False, **costs)

    return [round(accuracy) for accuracy in accuracies]


@pytest.mark.parametrize(
    ("so_far", "epsilon", "curve", "stops"),
    [
        (rounds(0.4, 0.5), 2, (0.8, 0.85, 0.9, 0.9), True),
        (rounds(0.4), 2, (0.8, 0.85, 0.9, 0.9), False),  # too early
        (rounds(0.95, 0.5), 2, (0.8, 0.85, 0.9, 0.9), False),  # has been ahead
        (rounds(0.4, 0.5), 0.5, (0.8, 0.85, 0.9, 0.9), False),  # cheaper than the rest
        (rounds(0.4, 0.5, noise=0.2), 2, (0.8, 0.85, 0.9, 0.9), False),  # may be noise
        (rounds(0.4, 0.5), 2, (0.4, 0.45, 0.7, 0.9), False),  # others were late too
        (rounds(0.4, 0.5, 0.5, 0.5), 2, (0.8, 0.85, 0.9, 0.9), False),  # over anyway
    ],
)
def test_only_a_hopeless_trial_is_stopped(so_far, epsilon, curve, stops):
    recipe = SimpleNamespace(rounds=4, phases=[SimpleNamespace(lora=False)])
    plan = SimpleNamespace(epsilon=epsilon, recipe=recipe)
    others = [finished(number, 0.9, 1, curve=curve) for number in range(3)]
    config = definition({"model.rank": 0}).config
    assert bool(reason_to_stop(config, plan, so_far, others)) == stops


def test_an_unknown_score_never_wins():
    drowned = {"intervals": {"accuracy": (0, 1)}}
    trials = [finished(0, 0.99, 0.5, **drowned), finished(1, 0.6, 1), finished(2, 1, 2, **drowned)]
    members = front.pareto_front(trials, BOTH)
    assert [trial.number for trial in members] == [1, 0]
    for objectives in (BOTH, BOTH[::-1]):
        assert front.recommend(members, objectives).number == 1
    assert front.recommend(members[1:], BOTH) is None


@pytest.mark.parametrize(
    ("count", "margin", "is_drawn"), [(4, 0.01, False), (9, 0.2, False), (9, 0.01, True)]
)
def test_importance_needs_enough_trials_that_differ_by_more_than_noise(count, margin, is_drawn):
    trials = [
        finished(
            n,
            score,
            1,
            {"training.rounds": n},
            intervals={"accuracy": (score - margin, score + margin)},
        )
        for n in range(count)
        for score in [0.5 + n / 50]
    ]
    space = {"training.rounds": Choices(tuple(range(count)))}
    assert bool(_importances(trials, space, "accuracy")) == is_drawn
