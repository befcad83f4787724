"""`--policy` refuses, before anything is spent, what `register` would refuse afterwards."""

import pytest

import fedml_ops
from fedml_ops import RefusedError
from tests.support import write_yaml

POLICY = {"epsilon": 8, "delta": 1e-5}


@pytest.fixture
def search(pipeline, client):
    pipeline = pipeline | {"training": {"rounds": 1, "local_steps": 2}}
    space = {"privacy.epsilon": {"low": 1, "high": 4}}
    budget = {"epsilon": 8, "delta": 1e-5}
    return {"name": "notes", "pipeline": pipeline, "trials": 2, "budget": budget, "space": space}


@pytest.mark.parametrize(
    ("limits", "overrides", "reason"),
    [
        ({"epsilon": 4}, {}, "above epsilon = 4"),
        ({"delta": 1e-6}, {}, "above delta"),
        ({"delta": 0.1}, {"privacy.delta": 0.05}, "above 1/n"),
        ({"unit": "group"}, {}, "protects each record"),
        ({"min_sites": 3}, {}, "below min_sites"),
        ({"min_units_per_site": 500}, {}, "below min_units_per_site"),
        ({"site_keys": {"site-1": "0" * 64}}, {}, "site_keys"),
        ({"total_epsilon": 7}, {}, "above total_epsilon"),
        ({"total_epsilon": 9, "require_budget": True}, {}, "require_budget"),
        ({"max_traffic_mb": 0.001}, {}, "above max_traffic_mb"),
        ({"max_size_mb": 0.01}, {}, "above max_size_mb"),
        ({"max_latency_ms": 1e-4, "form": "merged"}, {}, "above max_latency_ms"),
        ({"min_recall": {"mild": 0.5}}, {}, "min_recall names 'mild'"),
        ({"min_accuracy": 0.9}, {"privacy.epsilon": 0.1}, "even if it is never wrong"),
        ({"min_accuracy": 0.5}, {"data.validation": 0}, "no site signed validation counts"),
        ({}, {"data.public": True}, "allow_public_data"),
        ({}, {"privacy.repeatable_noise": True}, "repeatable"),
        ({}, {"data.partition.kind": "dirichlet"}, "private labels"),
        ({}, {"privacy": "off"}, "not private"),
    ],
)
def test_a_plan_that_cannot_meet_the_policy_spends_nothing(
    pipeline, tmp_path, limits, overrides, reason
):
    with pytest.raises(RefusedError, match=f"cannot meet the policy.*{reason}"):
        fedml_ops.run(pipeline, overrides=overrides, policy=POLICY | limits, allow_non_private=True)
    assert (fedml_ops.budget(), (tmp_path / "mlruns").exists()) == ([], False)


def test_a_misspelt_metric_is_refused_before_anything_is_spent(search):
    pipeline, policy = search["pipeline"], POLICY | {"metric": "macro_fl"}
    for command in (
        lambda: fedml_ops.run(pipeline, policy=policy),
        lambda: fedml_ops.run_search(search, policy=policy),
        lambda: fedml_ops.evaluate(pipeline, "triage", policy=policy),
        lambda: fedml_ops.register("triage", policy=policy, experiment="notes"),
        lambda: fedml_ops.verify("triage", policy=policy),
    ):
        with pytest.raises(fedml_ops.InputError, match=r"metric must be one of .*macro_f1"):
            command()
    assert fedml_ops.budget() == []


def test_a_plan_that_is_let_through_registers(bench, tmp_path, quick):
    fedml_ops.set_budget(write_yaml(tmp_path / "notes.yaml", bench.pipeline), epsilon=10)
    keys = fedml_ops.site_keys("site-1", "site-2")
    limits = {"total_epsilon": 10, "require_budget": True, "site_keys": keys, "max_size_mb": 5}
    run_id = bench.run(policy=POLICY | limits)
    reports = bench.register(run_id, limits=limits, dry_run=True).certificate.sites.values()

    traffic = max(signed.read().traffic for signed in reports) / 1e6
    small = {"privacy.epsilon": 1}
    assert fedml_ops.dry_run(
        bench.pipeline, overrides=small, policy=POLICY | {"max_traffic_mb": traffic}
    )


def test_the_total_counts_earlier_runs_and_every_repeat(bench, tmp_path, quick, call):
    policy, each = POLICY | {"total_epsilon": 3.5}, {"privacy.epsilon": 2}
    with pytest.raises(RefusedError, match="above total_epsilon"):
        fedml_ops.run_repeats(bench.pipeline, 3, overrides=each, policy=policy)
    fedml_ops.run_repeats(bench.pipeline, 2, overrides=each, policy=policy)
    files = (
        write_yaml(tmp_path / "notes.yaml", bench.pipeline),
        write_yaml(tmp_path / "p.yaml", policy),
    )
    arguments = ["run", files[0], "--policy", files[1], "--set", "privacy.epsilon=2"]
    status, _, said = call(*arguments)
    assert (status, "3 runs" in said) == (3, True)
    assert len(fedml_ops.budget()[0].runs) == 2


@pytest.mark.exhaustive(routine=["limits1-all that the search may spend"])
@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"epsilon": 0.5}, "No trial is feasible"),
        ({"total_epsilon": 3}, "all that the search may spend"),
        ({"min_sites": 3}, "below min_sites"),
        ({"max_size_mb": 0.01}, "above max_size_mb"),
    ],
)
def test_a_search_that_cannot_meet_the_policy_spends_nothing(search, limits, reason):
    with pytest.raises(RefusedError, match=reason):
        fedml_ops.run_search(search, policy=POLICY | limits)
    assert fedml_ops.budget() == []


def test_a_search_keeps_its_trials_within_the_policy(search):
    policy = {"epsilon": 1.2, "delta": 1e-5, "total_epsilon": 8, "require_budget": True}
    result = fedml_ops.run_search(search, policy=policy)
    registered = fedml_ops.register("triage", policy=policy, study="notes", dry_run=True)
    assert [verdict.reasons for verdict in registered.runs] == [(), ()]
    assert registered.certificate.total == result.total
