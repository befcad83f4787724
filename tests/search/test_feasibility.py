"""A constraint that is sure to be broken costs no budget."""

import pytest

import fedml_ops
from fedml_ops import RefusedError, run_search
from fedml_ops.config.settings import Settings
from fedml_ops.runs.preparation import prepare
from fedml_ops.search.definition import load_search
from fedml_ops.search.feasibility import broken_constraints
from fedml_ops.search.session import Session
from tests.search.checks import charges

IMPOSSIBLE = {"bytes": 10, "latency_ms": 1e-6, "memory_mb": 1, "train_seconds": 0.01}


def least_costs(search, params):
    limits = {measure: {"max": limit} for measure, limit in IMPOSSIBLE.items()}
    session = Session(
        load_search(search | {"name": "other", "constraints": limits}), Settings.load()
    )
    prepared = prepare(session.pipeline(params), session.trial_sites)
    return {one.measure: one.least for one in broken_constraints(session, prepared)}


@pytest.mark.exhaustive(routine=["bytes"])
@pytest.mark.parametrize("measure", IMPOSSIBLE)
def test_a_limit_that_no_setting_meets_is_refused_and_can_be_mended(search, measure):
    constraints = {measure: {"max": IMPOSSIBLE[measure]}}
    attempt = run_search if measure in ("bytes", "latency_ms") else fedml_ops.plan_search
    with pytest.raises(RefusedError, match=f"nothing was spent.* constraints.{measure}.max"):
        attempt(search | {"constraints": constraints})
    assert charges() == []
    assert fedml_ops.plan_search(search | {"constraints": {measure: {"max": 1e9}}}).trials_done == 0


@pytest.mark.exhaustive
def test_a_limit_below_the_parent_s_epsilon_is_refused(search):
    parent = fedml_ops.run(search["pipeline"], overrides={"privacy.epsilon": 3})
    search["pipeline"]["model"] = {"start_from": parent.run_id}
    with pytest.raises(RefusedError, match=r"epsilon would be at least 3\.\d+, and constraints"):
        run_search(search | {"constraints": {"epsilon": {"max": 2}}})
    assert {run for run, _, _ in charges()} == {parent.run_id}


@pytest.mark.exhaustive
def test_one_feasible_corner_of_a_large_space_is_enough(search):
    search["pipeline"]["training"]["head_rounds"] = 2  # So 1 or 2 rounds are invalid.
    rounds = {"low": 1, "high": 200}
    search["space"] = {"privacy.epsilon": 1, "training.rounds": rounds, "model.rank": [1, 2, 4]}
    cheapest = least_costs(search, {"training.rounds": 3, "model.rank": 1})["bytes"]
    plan = fedml_ops.plan_search(search | {"constraints": {"bytes": {"max": cheapest}}})
    assert plan.trials_that_fit == 2
    with pytest.raises(RefusedError, match=r"training\.rounds=3, model\.rank=1\)"):
        fedml_ops.plan_search(search | {"constraints": {"bytes": {"max": cheapest - 1}}})


@pytest.mark.exhaustive
def test_a_trial_that_is_sure_to_break_a_limit_is_not_paid_for(search):
    search["space"] = {"privacy.epsilon": 2, "training.rounds": [2, 40]}
    result = run_search(search | {"constraints": {"bytes": {"max": 40_000}}})
    short, long = sorted(result.history, key=lambda trial: trial.params["training.rounds"])
    assert (short.state, long.state) == ("finished", "rejected")
    assert "constraints.bytes.max is 40,000" in long.reason
    assert {run for run, _, _ in charges()} == {short.run_id}
    least = least_costs(search, short.params)
    assert all(0 < least[name] <= short.measures[name] for name in ("bytes", "train_seconds"))
