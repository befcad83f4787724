import json
import runpy
import sys

import numpy as np
import pytest
from scipy.special import expit

import fedml_ops
from fedml_ops import cli
from fedml_ops.auditing.results import correct_guesses, epsilon_lower_bound
from fedml_ops.common.errors import InputError, RefusedError
from tests.support import ROOT, reference, write_yaml

_, no_clipping, _ = FAULTS = runpy.run_path(str(ROOT / "benchmarks/audit_power.py"))["FAULTS"]
HEAD = {"model.rank": 0, "training": {"rounds": 2, "local_steps": 1}}
LORA = {"training": {"rounds": 1, "head_rounds": 0, "batch_size": 100, "local_steps": 4}}


@pytest.fixture
def public(pipeline, client):
    pipeline["data"]["public"] = True
    return pipeline | {"privacy": {"epsilon": 1, "repeatable_noise": True}}


@pytest.fixture
def command(public, tmp_path, monkeypatch, capsys):
    def call(overrides):
        file = write_yaml(tmp_path / "public.yaml", public)
        options = [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
        arguments = ["audit", str(file), "--canaries=400", "--guesses=80", "--runs=4", "--json"]
        monkeypatch.setattr(sys, "argv", ["fedml-ops", *arguments, *options])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, json.loads(capsys.readouterr().out)

    return call


def test_the_bound_matches_the_reference_table():
    table = reference("audit.csv")
    assert len(table) == 11
    for row in table:
        counts = {key: int(row[key]) for key in ("canaries", "guesses", "correct")}
        found = epsilon_lower_bound(delta=float(row["delta"]), **counts)
        assert found == pytest.approx(float(row["epsilon_lower"]), abs=2e-4), row


def test_the_bound_is_tight_on_randomised_response_and_seldom_above_it():
    random, bounds = np.random.default_rng(0), []
    for _ in range(100):
        coins = random.random(1000) < 0.5
        told = coins == (random.random(1000) < expit(1))
        correct = correct_guesses(told + random.random(1000), coins, 800)
        bounds.append(epsilon_lower_bound(canaries=1000, guesses=800, correct=correct, delta=0))
    assert np.mean(np.array(bounds) > 1) <= 0.1
    assert np.median(bounds) > 0.8


def test_the_real_engine_stays_below_its_claim_and_the_audit_is_tracked(command, client):
    status, result = command(HEAD)
    assert status == 0
    assert result["epsilon_lower"] < result["epsilon_claimed"] < result["epsilon_detectable"]
    assert result["epsilon_claimed"] == pytest.approx(1, abs=1e-3)
    assert client.get_run(result["run_id"]).data.metrics["epsilon_lower"] == result["epsilon_lower"]
    assert [file.path for file in client.list_artifacts(result["run_id"], "plots")] == [
        "plots/roc.png"
    ]
    assert fedml_ops.budget() == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_engine_exceeds_the_claim_and_fails_the_command(command, monkeypatch, fault):
    fault(monkeypatch)
    status, result = command(HEAD)
    assert (status, result["refuted"]) == (1, True)
    assert result["epsilon_lower"] > result["epsilon_claimed"] == pytest.approx(1, abs=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_broken", [False, True])
def test_lora_with_sampled_batches_is_audited_too(command, monkeypatch, is_broken):
    if is_broken:
        no_clipping(monkeypatch)
    status, result = command(LORA)
    assert (status, result["refuted"]) == (is_broken, is_broken)


@pytest.mark.parametrize("is_broken", [False, True])
def test_fixed_batches_are_audited_by_swapping_units(command, monkeypatch, is_broken):
    if is_broken:
        no_clipping(monkeypatch)
    training = {"rounds": 2, "local_steps": 2, "sampler": "fixed", "batch_size": 80}
    status, result = command(HEAD | {"training": training})
    assert (status, result["adjacency"]) == (is_broken, "replace_one")
    assert result["epsilon_claimed"] > 1


def test_the_attack_finds_the_leakage_that_a_high_epsilon_allows(public):
    overrides = HEAD | {"privacy.epsilon": 8}
    result = fedml_ops.audit(public, overrides=overrides, canaries=400, guesses=80, runs=4)
    assert 0.5 < result.epsilon_lower < 8
    assert result.auc > 0.7


def test_private_files_are_never_audited(pipeline):
    with pytest.raises(RefusedError, match="never runs on private files"):
        fedml_ops.audit(pipeline)


@pytest.mark.parametrize("numbers", [{"canaries": 3}, {"guesses": 1001}, {"runs": 0}])
def test_impossible_numbers_are_refused(public, numbers):
    with pytest.raises(InputError, match="canaries"):
        fedml_ops.audit(public, **numbers)
