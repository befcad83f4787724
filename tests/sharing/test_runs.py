"""Runs with shared noise, and the two prices that they have."""

import json

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian, get_sigma_gaussian
from dp_accounting.pld import PLDAccountant

import fedml_ops
from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.coordinator.coordinator import Coordinator
from fedml_ops.privacy.noise import Randomness
from fedml_ops.runs.preparation import prepare
from fedml_ops.runs.sites import local_sites
from fedml_ops.site.journal import Journal
from fedml_ops.site.ledger import Reservation
from tests.support import Follower, interrupt, write_yaml

ALONE = get_epsilon_gaussian(get_sigma_gaussian(3, 1e-5) / 3**0.5, 1e-5)
POLICY = {"epsilon": 3, "delta": 1e-5}


@pytest.fixture
def shared(pipeline):
    pipeline["data"]["partition"] = {"sites": 4, "kind": "linear"}
    pipeline["model"]["rank"], pipeline["training"] = 0, {"rounds": 2, "local_steps": 1}
    pipeline["privacy"] |= {"epsilon": 3, "honest_sites": 3}
    return pipeline


def test_nobody_gets_the_lower_price_unasked(shared, call, client, tmp_path):
    fedml_ops.set_budget(shared, epsilon=4)
    with pytest.raises(fedml_ops.RefusedError, match=r"honest_sites: 1, not 3.*ε = 5\.65"):
        fedml_ops.dry_run(shared)
    file = write_yaml(tmp_path / "shared.yaml", shared)
    assert call("budget", "set", file, "--epsilon", 4, "--honest-sites", 3)[0] == 0
    _, out, said = call("run", file, "--json")
    run = json.loads(out)
    assert (run["epsilon"], run["epsilon_alone"]) == pytest.approx((3, ALONE), abs=2e-3)
    assert (run["total"]["epsilon"], run["total"]["epsilon_alone"]) == (3, run["epsilon_alone"])
    assert said.count("if 3 sites are honest") >= 3
    logged = client.get_run(run["run_id"]).data.metrics
    assert logged["epsilon_alone"] == logged["site/site-1/epsilon_alone"] == run["epsilon_alone"]
    assert len(client.get_metric_history(run["run_id"], "site/site-4/accuracy")) == 2

    def register(**policy):
        return fedml_ops.register("m", policy=POLICY | policy, run_id=run["run_id"])

    for policy in ({}, {"honest_sites": 2}, {"epsilon": 9, "total_epsilon": 4}):
        with pytest.raises(fedml_ops.RefusedError, match=r"epsilon = [34]"):
            register(**policy)
    certificate = register(honest_sites=3, total_epsilon=4, require_budget=True).certificate
    assert certificate.scores["accuracy"].value == run["accuracy"]
    assert "false alarms, if 3 sites are honest" in call("verify", "m")[1].replace("\n", " ")
    assert "with --honest-sites 3" in call("budget", "set", file, "--epsilon", 4)[2]
    events = certificate.dp_events()["site-1"]
    rechecked = [PLDAccountant().compose(event).get_epsilon(1e-5) for event in events]
    assert rechecked == pytest.approx([3, 3], abs=2e-3)
    assert fedml_ops.verify("m", policy=POLICY | {"epsilon": 6}).certificate.honest_sites == 3
    with pytest.raises(fedml_ops.RefusedError, match="not the 3 it assumes"):
        fedml_ops.verify("m", policy=POLICY)


@pytest.mark.parametrize("task", [{}, {"task": "multilabel", "model.rank": 2}])
def test_without_noise_it_trains_as_one_site_with_all_the_records(task, shared, monkeypatch):
    monkeypatch.setattr(Randomness, "normal", lambda self, count: np.zeros(count))
    shared["data"]["public"], shared["privacy"]["epsilon"] = True, 300
    shared["privacy"] |= {"centre_share": 0.1}
    shared["training"] = {"rounds": 3, "head_rounds": 2, "batch_size": "full", "optimizer": "adamw"}
    shared["training"] |= {"learning_rate": 0.01, "lora_learning_rate": 0.001, "metric": "macro_f1"}
    shared["training"] |= {"server_momentum": 0.5}

    def logits(overrides):
        loaded = load_pipeline(shared, task | overrides)
        run = prepare(loaded, local_sites(loaded))
        run.coordinator.open("run")
        *_, last = run.coordinator.rounds(run.weights, run.engine.network)
        return run.engine.probe_logits(run.engine.tensors(last.weights)).numpy()

    pooled = logits({"privacy.honest_sites": 1, "data.partition": {"sites": 1}})
    assert np.allclose(logits({}), pooled, atol=0.02)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"training.local_steps": 2}, "one step between aggregations"),
        ({"training": {"local_epochs": 1}}, "one step between aggregations"),
        ({"training.site_fraction": 0.5}, "every site adds its share"),
        ({"training.top_k": 0.5}, "cannot be compressed"),
        ({"training.sampler": "fixed"}, "depends on a site's size"),
        ({"per_site": {"site-1": {"batch_size": 5}}}, "at one rate"),
        ({"privacy.honest_sites": 5}, "number of sites, 4"),
    ],
)
def test_what_would_break_the_analysis_is_refused(overrides, reason, shared):
    with pytest.raises(fedml_ops.InputError, match=reason):
        fedml_ops.dry_run(shared, overrides=overrides)


def test_the_strictest_site_sets_the_noise_of_all(shared):
    plan = fedml_ops.dry_run(shared, overrides={"per_site": {"site-2": {"epsilon": 1}}})
    assert plan.epsilon == pytest.approx(1, abs=1e-3)


def test_a_run_resumes_in_mid_round_with_the_same_result_or_without_a_lost_part(shared):
    shared["training"] = {"rounds": 2, "optimizer": "adamw", "batch_size": 20}
    shared["training"] |= {"local_steps": None, "rounds": 3, "head_rounds": 1}
    shared["model"]["rank"], shared["privacy"]["repeatable_noise"] = 2, True
    shared["model"]["head"], shared["model"]["pool_layers"] = "stock", None

    def resumed(*where):
        with interrupt(*where):
            fedml_ops.run(shared, listener=(follower := Follower()))
        return fedml_ops.resume(follower.run_id)

    def is_second_step(coordinator):
        return (coordinator._state.trained, coordinator._state.steps_done) == (2, 1)

    whole, again = fedml_ops.run(shared), resumed(Coordinator, "_save", is_second_step)
    assert again.rounds[-1].adapter_sha256 == whole.rounds[-1].adapter_sha256
    lost = resumed(Reservation, "charge", lambda r, at: r.plan.releases[at].kind == "metrics_sum")
    assert [record.lost_scores for record in lost.rounds] == [("site-1",), (), ()]
    assert lost.epsilon_alone == whole.epsilon_alone


def test_a_site_with_an_older_journal_sends_nothing_again(shared, monkeypatch):
    loaded = load_pipeline(shared)
    run = prepare(loaded, local_sites(loaded))
    journals, save = [], Journal.save
    monkeypatch.setattr(Journal, "save", lambda own: journals.append(own) or save(own))
    run.coordinator.open("run")
    rounds = run.coordinator.rounds(run.weights, run.engine.network)
    next(rounds)
    journals[-1].answered.clear()
    with pytest.raises(fedml_ops.RefusedError, match="no journal of the sums"):
        next(rounds)


@pytest.mark.exhaustive
def test_it_is_continued_evaluated_and_searched_under_a_budget_for_each_unit(shared):
    shared["training"]["rounds"] = 1
    shared["data"] |= {"group": "patient", "spent_units": "leave_out"}
    fedml_ops.set_budget(shared, epsilon=8, honest_sites=3)
    policy = {"epsilon": 8, "delta": 1e-5, "honest_sites": 3}
    first = fedml_ops.run(shared)
    fedml_ops.register("m", policy=policy, run_id=first.run_id)
    child = fedml_ops.run(shared, overrides={"model.start_from": "m", "privacy.honest_sites": 1})
    assert first.epsilon < child.epsilon < first.epsilon_alone < child.epsilon_alone

    found = fedml_ops.evaluate(shared, ["m", child])
    assert (found.honest_sites, found.epsilon < found.epsilon_alone) == (3, True)
    assert len(found.models[1].sites) == 4
    decided = fedml_ops.register("m", policy=policy, run_id=child.run_id, evaluation=found.run_id)
    assert f"{found.models[1].overall.difference.value:+.3f}" in decided.decision

    search = {
        "pipeline": shared,
        "trials": 2,
        "space": {"privacy.epsilon": {"low": 0.5, "high": 3}},
    }
    for accepted in (1, 3):
        budget = {"budget": {"epsilon": 3, "honest_sites": accepted}, "name": f"with {accepted}"}
        result = fedml_ops.run_search(search | budget | {"sampler": "random"})
        assert (result.trials, result.spent.certified, result.spent.epsilon <= 3) == (2, True, True)
        assert (result.spent.epsilon >= result.history[0].epsilon_alone) or accepted > 1


def test_plan_shows_what_the_assumption_buys():
    request = {"records": [50] * 20, "epsilon": 1, "delta": 1e-5}
    offered, planned = fedml_ops.plan(request), fedml_ops.plan(request | {"honest_sites": 15})
    assert (offered.epsilon_alone, offered.shared_noise.is_planned) == (1, False)
    assert planned.epsilon_alone == pytest.approx(offered.shared_noise.epsilon_alone, abs=2e-3)
    assert planned.widths.overall["accuracy"] < 0.6 * offered.widths.overall["accuracy"]
    assert planned.pipeline["privacy"]["honest_sites"] == 15


def test_an_audit_of_the_sum_catches_shares_that_are_too_small(shared, monkeypatch):
    shared["data"] |= {"public": True, "sample": 40}
    shared["privacy"] |= {"epsilon": 0.5, "repeatable_noise": True}
    shared["training"]["rounds"] = 4
    sound = fedml_ops.audit(shared, canaries=90, runs=1)
    assert (sound.refuted, sound.epsilon_claimed) == (False, pytest.approx(0.5, abs=1e-3))
    normal = Randomness.normal
    monkeypatch.setattr(Randomness, "normal", lambda self, count: normal(self, count) / 50)
    assert fedml_ops.audit(shared, canaries=90, runs=1).refuted
