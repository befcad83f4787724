import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from typer.testing import CliRunner

import fedml_ops
from fedml_ops.cli import app
from fedml_ops.common.errors import InputError
from fedml_ops.model import costs
from fedml_ops.model.layers import PAIR_ENCODER, TEXT_ENCODER
from fedml_ops.tasks.generate import LANGUAGE_MODEL
from tests.support import ROOT, write_yaml


def plan(**keys):
    return fedml_ops.plan({"records": [1000, 4000]} | keys)


@pytest.mark.parametrize(
    ("goals", "epsilon"),
    [
        ({"max_advantage": 0.1}, 0.932),
        ({"max_tpr": 0.05, "at_fpr": 0.01}, 2.823),
        ({"max_reconstruction": 0.1, "prior": 1e-4}, 12.79),
        ({"epsilon": 2, "max_tpr": 0.05}, 2),
        ({"epsilon": 2, "max_advantage": 0.1, "batch_size": 400}, 0.932),
    ],
)
def test_the_strictest_goal_sets_epsilon_and_every_goal_is_met(goals, epsilon):
    proposal = plan(**goals)
    assert (proposal.epsilon, proposal.delta) == (pytest.approx(epsilon, rel=1e-3), 1e-5)
    assert {v.requirement for v in proposal.requirements if v.met} == goals.keys() - {
        "at_fpr",
        "prior",
        "batch_size",
    }


def test_the_command_needs_neither_torch_nor_mlflow_and_leaves_no_state(tmp_path):
    script = (
        "import sys; from fedml_ops.cli import app; app(standalone_mode=False); "
        "sys.exit({'torch', 'mlflow', 'transformers'} & set(sys.modules) or None)"
    )
    flags = ["plan", "--records", "1000,4000", "--max-advantage", "0.1", "--json"]
    command = [sys.executable, "-c", script, *flags, "--output", tmp_path / "p.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout)
    assert (answer["epsilon"], answer["delta"]) == (pytest.approx(0.932, abs=1e-3), 1e-5)
    assert [site["records"] for site in answer["sites"].values()] == [1000, 4000]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["p.png", "p.yaml"]


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.exhaustive(routine=["2"])
def test_the_pipeline_runs_as_planned_and_logs_its_requirements(tmp_path, client, tiny_model, rank):
    keys = {
        "records": {"ward": 60, "<icu>": 200},
        "max_advantage": 0.3,
        "target_accuracy": 0.999,
        "memory_mb": 50_000,
        "max_batch_size": 100,
        "rounds": 3,
        "model": {"name": str(tiny_model), "rank": rank},
        "per_site": {"ward": {"epsilon": 1}},
    }
    proposal = fedml_ops.plan(keys, output=tmp_path / "planned.yaml")
    result = fedml_ops.run(tmp_path / "planned.yaml")

    assert [site.sampler for site in proposal.sites.values()] == ["full", "truncated"]
    for name, site in proposal.sites.items():
        assert result.sites[name].sigma == site.sigma
        assert result.sites[name].epsilon == pytest.approx(site.epsilon, abs=0.003)
    assert result.bytes == pytest.approx(proposal.bytes, rel=0.1)
    tags = client.get_run(result.run_id).data.tags
    assert {key.rpartition(".")[2]: tags[key] for key in tags if "requirement" in key} == {
        "max_advantage": "met",
        "target_accuracy": "not met",
        "memory_mb": "met",
        "requirements_met": "false",
    }
    assert (proposal.comparable_runs, fedml_ops.plan(keys).comparable_runs) == (0, 1)


def test_private_files_are_named_but_never_opened(tmp_path):
    data = {"sites": {"ward": "missing.csv", "icu": "absent.csv"}, "labels": ["no", "yes"]}
    keys = {"records": [500, 90], "epsilon": 1, "data": data | {"group": "patient"}}
    proposal = fedml_ops.plan(write_yaml(tmp_path / "needs.yaml", keys))
    assert list(proposal.sites) == ["ward", "icu"]
    assert proposal.pipeline["data"]["sites"]["ward"] == str(tmp_path / "missing.csv")
    assert "one patient's records" in proposal.meaning[0]


def test_a_stated_epsilon_is_quoted_and_no_law_is_said_to_be_met():
    last = plan(epsilon=1, source="HIPAA").meaning[-1]
    assert "You took ε = 1 from “HIPAA”" in last
    assert "does not say that any law or regulation is satisfied" in last


def test_a_sites_larger_delta_lowers_its_epsilon_to_meet_the_goal():
    proposal = plan(max_advantage=0.1, per_site={"site-1": {"delta": 1e-4}})
    own, usual = proposal.sites.values()
    assert (own.delta, usual.delta, proposal.delta) == (1e-4, 1e-5, 1e-4)
    assert own.epsilon < usual.epsilon
    assert proposal.attacks.advantage == pytest.approx(0.1, abs=1e-3)


@pytest.mark.parametrize(("cap", "sampler"), [(10_000, "full"), (400, "truncated"), (24, "fixed")])
def test_the_sampler_is_the_quietest_within_the_cap(cap, sampler):
    keys = {"records": [1000], "epsilon": 0.5, "max_batch_size": cap}
    (site,) = fedml_ops.plan(keys).sites.values()
    assert site.sampler == sampler
    assert site.max_batch_size <= cap
    if sampler == "truncated":
        assert site.noise < fedml_ops.plan(keys | {"sampler": "fixed"}).sites["site-1"].noise


def test_the_samplers_side_by_side():
    keys = {"records": [1000], "epsilon": 1, "batch_size": 200}
    poisson, truncated, fixed = fedml_ops.plan(keys, compare_samplers=True).samplers
    assert [truncated.sigma, fixed.sigma / 2] == pytest.approx([poisson.sigma] * 2, rel=2e-3)
    assert poisson.step_memory_mb > truncated.step_memory_mb > fixed.step_memory_mb
    assert truncated.accuracy > fixed.accuracy


@pytest.mark.exhaustive(routine=["keys0"])
@pytest.mark.parametrize(
    "keys",
    [
        {"epsilon": 3, "batch_size": 256},
        {"epsilon": 8, "model": {"rank": 4}},
        {"epsilon": 1, "batch_size": 256, "sampler": "fixed", "adjacency": "replace_one"},
        {"epsilon": 1, "max_batch_size": 512, "adjacency": "replace_one", "sampler": "truncated"},
    ],
)
def test_among_many_sites_sigma_is_marked_as_an_estimate_and_is_close(keys):
    keys = keys | {
        "data": {"public_text": "any.csv", "validation": 0.2}
    }  # Or both depend on all sites.
    sizes = np.geomspace(1000, 10_000, 100).astype(int).tolist()
    sites = list(plan(records=sizes, **keys).sites.values())
    assert all(site.sigma_is_estimate for site in sites)
    (alone,) = plan(records=sizes[-1], **keys).sites.values()
    assert not alone.sigma_is_estimate
    assert sites[-1].sigma == pytest.approx(alone.sigma, rel=0.02)


def test_tight_memory_shrinks_the_micro_batches_or_names_the_site():
    keys = {"epsilon": 1, "model": {"name": "FacebookAI/roberta-base", "rank": 4, "layers": "all"}}
    roomy = plan(**keys).sites["site-2"].memory_mb
    tight = plan(**keys, memory_mb=[9000, roomy - 100])
    assert tight.pipeline["training"]["micro_batch_tokens"] < 1024
    assert tight.sites["site-2"].memory_mb <= roomy - 100
    assert not tight.warnings
    assert "site-1 needs about" in plan(**keys, memory_mb=[500, 9000]).warnings[0]


def test_questions_lead_to_the_same_plan_as_flags():
    answers = "9\n2\n\n0.05\n1000, 4000\n\n10\n\n\n"
    asked = CliRunner().invoke(app, ["plan", "--ask", "--json"], input=answers)
    answer = json.loads(asked.stdout[asked.stdout.index("{") :])
    assert answer == json.loads(plan(max_tpr=0.05, at_fpr=0.01, rounds=10).model_dump_json())


def test_the_example_is_planned_and_shown():
    example = str(ROOT / "requirements/triage.yaml")
    shown = CliRunner().invoke(app, ["plan", example, "--epsilon", "2", "--set", "source=a [/b] c"])
    assert shown.exit_code == 0
    assert "Expected: max_tpr: met" in shown.stdout
    assert "a [/b] c" in shown.stdout


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "give a goal"),
        ({"max_advantge": 0.1}, "Did you mean max_advantage"),
        ({"max_advantage": "nan"}, "max_advantage: must be"),
        ({"max_advantage": 1e-7}, "below 0.001"),
        ({"max_tpr": 0.01, "at_fpr": 0.05}, "above at_fpr"),
        ({"max_reconstruction": 0.1}, "prior together"),
        ({"epsilon": 1, "records": [100, 0]}, "records: must be greater"),
        ({"epsilon": 1, "records": []}, "records"),
        ({"epsilon": 1, "memory_mb": [1, 2, 3]}, "3 values for 2 sites"),
        ({"epsilon": 1, "memory_mb": {"icu": 2}}, "no site 'icu'"),
        ({"epsilon": 1, "sampler": "fixed", "accountant": "rdp"}, "no analysis"),
        ({"epsilon": 1, "per_site": {"site-1": {"epsilon": 2}}}, "at most ε = 1"),
        ({"epsilon": 1, "per_site": {"icu": {"epsilon": 1}}}, "no site 'icu'"),
        ({"epsilon": 1, "data": {"files": "a.csv", "labels": ["a", "b"]}}, "each site: site-1"),
        ({"epsilon": 1, "model": {"name": "/no/such/folder"}}, "config.json"),
    ],
)
def test_bad_requirements_name_the_cause(keys, message):
    with pytest.raises(InputError, match=message):
        plan(**keys)


def test_no_file_is_overwritten(tmp_path):
    (tmp_path / "mine.yaml").write_text("mine")
    with pytest.raises(InputError, match="exists"):
        fedml_ops.plan({"records": 100, "epsilon": 1}, output=tmp_path / "mine.yaml")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_default_models_are_known_without_the_network():
    assert {TEXT_ENCODER, PAIR_ENCODER, LANGUAGE_MODEL} <= costs.KNOWN.keys()


@pytest.mark.parametrize("name", costs.KNOWN)
def test_known_dimensions_are_those_of_the_hub(name):
    config = hf_hub_download(name, "config.json")
    assert costs.read_shape(str(Path(config).parent)) == costs.KNOWN[name]
