import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fedml_ops
from fedml_ops.config.settings import Settings
from fedml_ops.protocol.reports import is_signed
from fedml_ops.tracking.store import Store
from fedml_ops.tracking.tracked_run import TrackedRun
from tests.support import write_notes

PER_ROUND = ["accuracy", "macro_f1", "epsilon", "bytes_up", "bytes_down", "round_seconds"]
PER_ROUND += ["peak_memory_mb", "recall/critical"]
PER_SITE = ["accuracy", "epsilon", "sigma", "bytes_up", "bytes_down", "train_seconds"]
PER_SITE += ["latency_ms", "peak_memory_mb"]
ONCE = ["test_accuracy", "latency_p50_ms", "latency_p95_ms", "records_per_second"]
ONCE += ["baseline_random", "baseline_majority", "parameters_trained", "parameters_total"]


def history(client, run_id, key):
    return {metric.step: metric.value for metric in client.get_metric_history(run_id, key)}


def artifact(client, run_id, path):
    return Path(client.download_artifacts(run_id, path))


def test_a_run_logs_all_that_the_contract_names(pipeline, client, tmp_path):
    pipeline["data"]["public_test"] = str(write_notes(tmp_path / "test.csv", 60, seed=1))
    result = fedml_ops.run(pipeline)
    run = client.get_run(result.run_id)

    assert run.info.status == "FINISHED"
    assert result.test_accuracy > 0.6
    for key in PER_ROUND + [f"site/site-{i}/{key}" for i in (1, 2) for key in PER_SITE]:
        by_class = key.startswith(("macro_f1", "recall"))
        assert list(history(client, result.run_id, key)) == ([3] if by_class else [1, 2, 3]), key
    assert all(run.data.metrics[key] > 0 for key in ONCE)
    epsilons = list(history(client, result.run_id, "epsilon").values())
    assert epsilons == sorted(set(epsilons))
    assert 7.99 < epsilons[-1] == result.epsilon <= 8

    wanted = {"training.rounds": "3", "model.rank": "2", "data.validation": "0.2", "seed": "0"}
    assert wanted.items() <= run.data.params.items()
    assert run.data.params["privacy.clip"] != "None"
    assert {"fedml_ops.version.torch", "fedml_ops.model_revision"} <= run.data.tags.keys()
    plots = {file.name for file in artifact(client, result.run_id, "plots").iterdir()}
    assert plots >= {"accuracy.png", "epsilon.png", "time.png", "accuracy_vs_epsilon.png"}
    assert "classes.png" in plots

    record = json.loads(artifact(client, result.run_id, "privacy.json").read_text())
    assert {"sigma", "clip", "q", "steps", "epsilon", "delta"} <= record["rounds"][0].keys()
    signed = record["sites"]["site-1"]
    keys = {key: signed[key] for key in ("public_key", "signature")}
    assert is_signed(signed["report"], **keys)
    assert not is_signed(signed["report"] | {"charged": []}, **keys)
    folders = {f"rounds/00{n}/adapter": n for n in (1, 2, 3)} | {"adapter": result.round}
    for folder, round in folders.items():
        files = sorted(artifact(client, result.run_id, folder).iterdir())
        listing = "".join(
            f"{hashlib.sha256(f.read_bytes()).hexdigest()}  {f.name}\n" for f in files
        )
        digest = hashlib.sha256(listing.encode()).hexdigest()
        assert digest == signed["report"]["adapters"][str(round)]


def test_a_dry_run_prices_the_run_and_leaves_no_trace(pipeline, client, quick):
    plan = fedml_ops.dry_run(pipeline)
    assert (fedml_ops.budget(), client.get_experiment_by_name("notes")) == ([], None)
    result = fedml_ops.run(pipeline)
    for name, site in plan.sites.items():
        assert (site.epsilon, site.plan.last_sigma) == (
            result.sites[name].epsilon,
            result.sites[name].sigma,
        )
    again = fedml_ops.dry_run(pipeline).sites["site-1"]
    assert again.before.epsilon == result.total.epsilon < again.after.epsilon < 2 * result.epsilon


def test_the_control_without_privacy_learns_and_is_marked(pipeline, client):
    result = fedml_ops.run(pipeline | {"privacy": "off"}, allow_non_private=True)
    data = client.get_run(result.run_id).data
    assert (result.epsilon, result.accuracy_noise) == (float("inf"), 0)
    assert result.accuracy > 0.7
    assert (data.tags["fedml_ops.private"], data.params["privacy"]) == ("false", "off")


def test_sites_pay_only_for_the_rounds_that_they_join(pipeline, client):
    overrides = {"data.partition": {"kind": "linear", "sites": 4}, "training.site_fraction": 0.5}
    result = fedml_ops.run(
        pipeline, overrides=overrides | {"training.rounds": 4, "training.local_steps": 1}
    )
    trained = [history(client, result.run_id, f"site/{name}/sigma") for name in result.sites]
    assert [sum(round in rounds for rounds in trained) for round in (1, 2, 3, 4)] == [2] * 4
    assert result.epsilon == max(site.epsilon for site in result.sites.values()) <= 8


def test_local_epochs_become_steps_at_the_exact_sampling_rate(pipeline):
    overrides = {"training.batch_size": 64, "training.local_epochs": 2, "privacy.accountant": "rdp"}
    for site in fedml_ops.dry_run(pipeline, overrides=overrides).sites.values():
        units, release = site.plan.size.train, site.plan.of_kind("gradient")[0]
        assert (release.sampler, release.sampling_rate) == ("poisson", 64 / units)
        assert release.steps == -(-2 * units // 64)
        assert 7.99 < site.epsilon <= 8


def test_public_files_replace_the_releases_that_they_make_needless(pipeline, client, tmp_path):
    public = str(write_notes(tmp_path / "public.csv", 60, seed=1))
    overrides = {"data.public_validation": public, "data.public_text": public}
    for site in fedml_ops.dry_run(pipeline, overrides=overrides).sites.values():
        assert {release.kind for release in site.plan.releases} == {"gradient"}
    result = fedml_ops.run(pipeline, overrides=overrides)
    assert result.accuracy > 0.6
    assert result.accuracy_noise == 0


@pytest.mark.parametrize(("error", "status"), [(OSError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_a_run_that_breaks_off_has_its_spending_on_record(
    pipeline, client, monkeypatch, error, status
):
    def break_off(*_):
        raise error("the patient collapsed")

    monkeypatch.setattr("fedml_ops.model.engines.base.Engine.clipped_sum", break_off)
    monkeypatch.setattr("fedml_ops.site.training.invented_pace", lambda *_, lora: (0, 0))
    with pytest.raises(error):
        fedml_ops.run(pipeline)
    (run,) = client.search_runs([client.get_experiment_by_name("notes").experiment_id])
    (statement,) = fedml_ops.budget()
    assert run.info.status == status
    assert list(history(client, run.info.run_id, "accuracy")) == [1, 2]
    assert run.data.metrics["epsilon"] == statement.spent.epsilon == pytest.approx(8, abs=0.01)
    assert not statement.runs[0].running
    assert "collapsed" not in str(run.to_dictionary())


def test_the_next_run_ends_one_whose_process_is_gone(client):
    store = Store(Settings.load())
    dead, alive = TrackedRun.start(store, "notes"), TrackedRun.start(store, "notes")
    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        dead.log_tags({"pid": gone.pid})
    TrackedRun.start(store, "notes")
    assert [client.get_run(run.id).info.status for run in (dead, alive)] == ["KILLED", "RUNNING"]


def test_a_store_that_cannot_keep_artifacts_fails_before_spending(pipeline, client):
    Path(os.environ["FEDML_OPS_HOME"], "artifacts").touch()
    with pytest.raises(fedml_ops.FedmlOpsError, match="FEDML_OPS_HOME"):
        fedml_ops.run(pipeline)
    assert fedml_ops.budget() == []
