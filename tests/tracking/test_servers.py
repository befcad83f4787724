"""Tracking servers that a run must not start on, and one with logins."""

import sys
from pathlib import Path

import pytest
import requests
from mlflow import MlflowClient

import fedml_ops
from fedml_ops.tracking.outbox import Outbox, Write
from tests.services import Process
from tests.support import answers, free_port, http_server


def old_server(request):
    request.send_response(200 if request.path == "/version" else 404)
    request.end_headers()
    request.wfile.write(b"2.22.0")


def test_an_old_server_is_refused_before_spending_and_a_404_is_no_outage(
    quick, monkeypatch, tmp_path
):
    with http_server(old_server) as address:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        assert "runs MLflow 2.22, and fedml-ops needs 3.18" in fedml_ops.doctor()[0].finding
        with pytest.raises(fedml_ops.InputError, match=r"needs 3\.18"):
            fedml_ops.run(quick)
        outbox = Outbox(MlflowClient(address), tmp_path / "outbox", (said := []).append)
        outbox.post(Write("0" * 32, tags={"a": "b"}))
        assert outbox.close(5)
    assert "refuses a batch of metrics" in said[0]
    assert fedml_ops.budget() == []


@pytest.mark.exhaustive
def test_a_store_that_would_keep_its_files_on_this_machine_is_refused(
    quick, monkeypatch, postgres_url
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", postgres_url)
    with pytest.raises(fedml_ops.InputError, match="Start `mlflow server`"):
        fedml_ops.run(quick)


@pytest.mark.exhaustive
def test_a_second_user_is_told_what_to_ask_for_and_then_appears_on_the_budget_page(
    quick, monkeypatch, tmp_path, request
):
    address, password = f"http://127.0.0.1:{(port := free_port())}", "a long password"
    settings = {"MLFLOW_AUTH_ADMIN_PASSWORD": password, "MLFLOW_FLASK_SERVER_SECRET_KEY": "key"}
    settings |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "0"}
    options = ["--port", str(port), "--workers", "1", "--app-name", "basic-auth"]
    (folder := tmp_path / "server").mkdir()
    server = Process(
        [sys.executable, "-m", "mlflow", "server", *options], folder / "log", settings, cwd=folder
    )
    request.addfinalizer(server.kill)
    server.wait_until(lambda: answers(f"{address}/health"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    assert "MLFLOW_TRACKING_USERNAME" in fedml_ops.doctor()[0].finding

    def as_admin(path, **body):
        answer = requests.post(f"{address}/api/{path}", json=body, auth=("admin", password))
        assert answer.ok, answer.text

    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
    assert all(checkup.ok for checkup in fedml_ops.doctor())
    as_admin("2.0/mlflow/users/create", username="ann", password=password)
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "ann")
    with pytest.raises(fedml_ops.FedmlOpsError, match=r"grant that user EDIT.*'Privacy budget'"):
        fedml_ops.run(quick)
    assert fedml_ops.budget() == []

    client = MlflowClient(address)
    id = client.get_experiment_by_name("Privacy budget").experiment_id
    grant = {"resource_type": "experiment", "resource_id": id, "permission": "EDIT"}
    as_admin("3.0/mlflow/users/permissions/grant", username="ann", **grant)
    assert [checkup.finding for checkup in fedml_ops.doctor() if not checkup.ok] == []
    run = fedml_ops.run(quick)
    fedml_ops.register("m", policy={"epsilon": 8, "delta": 1e-5}, run_id=run.run_id)
    page = client.download_artifacts(
        client.search_runs([id])[0].info.run_id, "budget.html", tmp_path
    )
    assert run.run_id[:8] in Path(page).read_text()
