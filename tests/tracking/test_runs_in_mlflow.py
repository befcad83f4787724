"""What a run looks like to someone who lives in MLflow."""

import json
import os

import mlflow
import pytest

import fedml_ops
from fedml_ops.config.settings import Settings
from fedml_ops.privacy.losses import gaussian_epsilon, gaussian_mu_squared
from fedml_ops.tracking import links
from fedml_ops.tracking.store import Store
from tests.support import new_client, write_notes, write_yaml


def test_a_run_has_a_name_a_description_inputs_and_a_logged_model(bench):
    result = fedml_ops.run(bench.pipeline, overrides={"privacy.clip": 0.5}, tags={"quarter": 1})
    run = bench.client.get_run(result.run_id)
    tags = run.data.tags
    assert (run.info.run_name, tags["quarter"]) == ("ε=8 rank=2 rounds=3 clip=0.5", "1")
    assert all((tags["mlflow.user"], tags["mlflow.source.name"]))
    assert (
        f"when this run ended at {tags['fedml_ops.total_epsilon_at'][:13]}"
        in tags["mlflow.note.content"]
    )
    profiles = {i.dataset.name: json.loads(i.dataset.profile) for i in run.inputs.dataset_inputs}
    assert profiles.keys() == {"site-1", "site-2"}
    assert sum(p["training_units"] + p["validation_units"] for p in profiles.values()) == 240
    (model,) = bench.client.search_logged_models([run.info.experiment_id])
    metrics = {metric.key: metric.value for metric in model.metrics}
    assert (metrics["accuracy"], metrics["epsilon"]) == (result.accuracy, result.epsilon)
    assert len(bench.client.list_logged_model_artifacts(model.model_id)) == 4
    assert len(bench.client.get_metric_history(result.run_id, "accuracy")) == 3
    again = fedml_ops.run(bench.pipeline, overrides={"privacy.clip": 0.5})
    assert again.name == "ε=8 rank=2 rounds=3 clip=0.5 (2)"


@pytest.mark.parametrize("option", ["--tag=x", "--tag=a,b=1", "--tag=fedml_ops.unit=x", "--name= "])
def test_a_bad_tag_or_name_is_refused_before_spending(option, call, file):
    status, _, error = call("run", file, option)
    assert (status, option.partition("=")[0] in error, fedml_ops.budget()) == (2, True, [])


@pytest.mark.exhaustive
@pytest.mark.parametrize("store", ["mlruns", "mlflows-own"])
def test_a_pipeline_without_a_name_follows_the_active_run(store, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MLflow's own experiments keep their artifacts in ./mlruns.
    database = tmp_path / store / "mlflow.db"
    new_client(database.parent)
    pipeline["training"], pipeline["model"]["rank"] = {"rounds": 1, "local_steps": 1}, 0
    try:
        mlflow.set_tracking_uri(f"sqlite:///{database}")
        del os.environ["MLFLOW_TRACKING_URI"]  # As when it is MLflow's default.
        experiment = mlflow.set_experiment("mine").experiment_id
        with mlflow.start_run() as parent:
            unnamed = {key: value for key, value in pipeline.items() if key != "name"}
            nested = mlflow.get_run(fedml_ops.run(unnamed).run_id)
            named = mlflow.get_run(fedml_ops.run(pipeline).run_id)
            assert mlflow.active_run() is parent
        later = mlflow.get_run(fedml_ops.run(write_yaml(tmp_path / "a.yaml", unnamed)).run_id)
    finally:
        mlflow.set_tracking_uri(None)
        mlflow.tracking.fluent._active_experiment_id = None
        os.environ.pop("MLFLOW_EXPERIMENT_ID", None)
    assert nested.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert [run.info.experiment_id == experiment for run in (nested, later, named)] == [1, 1, 0]
    assert "mlflow.parentRunId" not in later.data.tags | named.data.tags


def test_links_follow_the_port_of_the_ui_or_the_setting(client, monkeypatch):
    store = Store(Settings.load())
    with links.served_at(store.settings, 5007):
        assert links.url(store) == "http://127.0.0.1:5007/"
    assert links.url(store) == "http://127.0.0.1:5000/"
    monkeypatch.setenv("FEDML_OPS_UI_URL", "https://me:secret@example.org/mlflow/")
    assert links.url(Store(Settings.load())) == "https://example.org/mlflow/"


def test_the_budget_page_agrees_with_the_ledger_and_believes_only_signatures(
    bench, tmp_path, monkeypatch, quick
):
    data, page = bench.pipeline["data"], tmp_path / "officer.html"
    data["sites"] = {"<b>ward": data.pop("files")[0], "icu": write_notes(tmp_path / "b.csv", 99, 1)}
    del data["partition"]
    fedml_ops.set_budget(bench.pipeline, epsilon=20)
    bench.register(first := bench.run(run_name="pilot"))
    second = bench.run({"privacy.epsilon": 3})
    account = fedml_ops.budget(html=page)[0]
    assert account.room > 20 - account.spent.epsilon
    for text in (page.read_text(), next(tmp_path.rglob("budget.html")).read_text()):
        assert "<h2>&lt;b&gt;ward" in text
        assert not any(markup in text for markup in ("<b>ward", "<script"))
        for fact in (str(account.spent), f"ε = {account.room:g}", "pilot", "triage, version 1"):
            assert fact in text
    assert round(gaussian_epsilon(2 * gaussian_mu_squared(3, 1e-5), 1e-5), 1) == 4.5  # Its example.

    def understate(record):
        for signed in record["sites"].values():
            signed["report"]["spent"]["epsilon"] = 0.123

    bench.edit(bench.record(second), understate)
    monkeypatch.setenv("FEDML_OPS_SITE_HOME", str(tmp_path / "another ledger"))
    fedml_ops.budget(html=page)
    assert [fact in page.read_text() for fact in (first[:8], second[:8], "0.123")] == [1, 0, 0]
