"""The Gaussian filter, the plan that divides a budget, and attack bounds across runs."""

from dataclasses import replace

import numpy as np
import pytest
from dp_accounting import get_sigma_gaussian
from dp_accounting.pld import PLDAccountant
from scipy.stats import norm

import fedml_ops
from fedml_ops.privacy.budget import Budget, total_epsilon
from fedml_ops.protocol.release import Charge, Release

SAMPLED = Release(
    kind="gradient", round=1, steps=200, sampler="poisson", sampling_rate=0.02, sigma=1.5, clip=1
)


def charges(release, runs):
    return [Charge(str(run), "a", "record/0.2", (release,)) for run in range(runs)]


def test_a_budget_of_4_pays_for_three_full_batch_runs_of_2():
    full = Release(kind="gradient", round=1, sigma=get_sigma_gaussian(2, 1e-5), clip=1)
    for filter, expected in (("gaussian", 3), ("renyi", 2)):
        budget = Budget.of(4, 1e-5, filter=filter)
        assert sum(budget.admission(charges(full, n)) == "filter" for n in range(1, 6)) == expected
    assert Budget.of(8, 1e-5, filter="gaussian").room([]) == pytest.approx(8, abs=0.01)


def test_a_sampled_run_is_priced_as_a_gaussian_that_bounds_it_and_as_a_whole():
    budget = Budget.of(4, 1e-5, filter="gaussian")
    mu, exact = budget.price([SAMPLED]) ** 0.5, PLDAccountant().compose(SAMPLED.dp_event())
    for epsilon in np.linspace(0, 3, 16):
        bound = norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
        assert exact.get_delta(epsilon) <= bound + 1e-9
    renyi = Budget.of(4, 1e-5)
    assert 0.8 < (mu**2 / budget.capacity) / (renyi.price([SAMPLED]) / renyi.capacity) < 2
    part, rest = (SAMPLED.model_copy(update={"steps": n}) for n in (1, 199))
    assert budget.used([replace(charges(part, 1)[0], unmade=(rest,))]) == pytest.approx(mu**2)
    assert budget.price([part.model_copy(update={"sigma": 50})]) == budget.capacity / 100
    assert Budget.of(100, 1e-5, filter="gaussian").admission(charges(SAMPLED, 50)) == "filter"
    most = charges(SAMPLED, int(budget.capacity / mu**2))
    assert total_epsilon(most, 1e-5, budget.order) <= 4


def test_a_new_budget_suits_its_pipeline_and_an_old_one_stays(pipeline):
    def filter_of(**keys):
        return fedml_ops.set_budget(pipeline, **keys)[0].filter

    assert filter_of(epsilon=4) == "renyi"
    pipeline["model"]["rank"], pipeline["training"] = 0, {"rounds": 1}
    assert [filter_of(epsilon=4), filter_of(epsilon=5)] == ["renyi", "gaussian"]
    assert filter_of(epsilon=5, filter="renyi") == "renyi"


@pytest.mark.parametrize(("rank", "filter"), [(0, "gaussian"), (2, "renyi")])
def test_a_plan_divides_a_budget_over_its_runs(rank, filter):
    keys = {"records": [2000], "epsilon": 4, "delta": 1e-5, "model": {"rank": rank}}
    plan = fedml_ops.plan(keys | {"runs": 3})
    assert (plan.budget.epsilon, plan.budget.filter) == (4, filter)
    assert 1.7 < plan.epsilon < 2.16 if rank else plan.epsilon == pytest.approx(2.15, abs=0.01)


def test_a_lineage_has_the_attack_bound_of_its_epsilon_and_a_policy_can_limit_it(quick, tmp_path):
    quick["privacy"] |= {"epsilon": 2}
    fedml_ops.set_budget(quick, epsilon=4)
    policy, parent = {"epsilon": 4, "delta": 1e-5, "total_epsilon": 4, "require_budget": True}, {}
    for _ in range(3):
        run = fedml_ops.run(quick, overrides=parent)
        parent = {"model.start_from": run.run_id}
    with pytest.raises(fedml_ops.RefusedError, match="cannot pay"):
        fedml_ops.dry_run(quick)
    with pytest.raises(fedml_ops.RefusedError, match=r"may reach 0\.07.*max_tpr = 0\.05"):
        fedml_ops.register("m", policy=policy | {"max_tpr": 0.05}, run_id=run.run_id)
    found = fedml_ops.register(
        "m", policy=policy | {"max_tpr": 0.08}, run_id=run.run_id
    ).certificate
    planned = fedml_ops.plan({"records": [500], "epsilon": found.epsilon, "delta": 1e-5})
    assert found.attack.true_positives_at_1_percent == pytest.approx(
        dict(planned.attacks.curve)[0.01], rel=0.01
    )
    assert fedml_ops.verify("m").certificate.total.certified
