"""The commands, as the docs give them."""

import csv
import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fedml_ops
from fedml_ops.cli import app
from fedml_ops.config.policy import load_policy
from tests.support import (
    SIGNS,
    Follower,
    blocks,
    free_port,
    interrupt,
    program,
    write_notes,
    write_yaml,
)


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@contextmanager
def serving(script, port, log, **options):
    with log.open("w") as output:
        server = subprocess.Popen(
            ["bash", "-ec", script], stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        for _ in range(600):
            assert server.poll() is None, log.read_text()
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                break
            except OSError:
                time.sleep(0.5)
        yield
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def test_from_a_run_to_a_prediction_over_http(call, client, tmp_path, monkeypatch, tiny_model):
    program("curl")
    monkeypatch.chdir(tmp_path)
    port = free_port()
    given = blocks("README.md", "From a run to a served model", "sh")
    steps, request = (block.replace("5001", str(port)) for block in given)
    prepare, command, arguments_of_serve = steps.partition("fedml-ops serve ")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}}

    def shell(script):
        done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def post(document):
        header = {"Content-Type": "application/json"}
        url, body = f"http://127.0.0.1:{port}/invocations", json.dumps(document).encode()
        with urllib.request.urlopen(urllib.request.Request(url, body, header)) as response:
            return json.loads(response.read(), parse_constant=pytest.fail)["predictions"]

    small = ["--set", f"model.name={tiny_model}", "--set", "data.records_per_site=40"]
    for line in prepare.splitlines():
        _, *arguments = shlex.split(line)
        status, printed, error = call(*arguments, *small * (arguments[0] in ("run", "search")))
        assert status == 0, error
    assert "Verified triage, version 1" in printed
    (text,) = json.loads(request.split("'")[-2])["inputs"]["text"]
    with serving(command + arguments_of_serve, port, tmp_path / "server.log", **options):
        (answer,) = json.loads(shell(request))["predictions"]
        texts = [text, "", None, "病人很平静", "word " * 50_000]
        answers = post({"dataframe_records": [{"text": each} for each in texts]})
        assert post({"inputs": {"text": texts}}) == answers
    (with_mlflow,) = blocks("docs/serving.md", "With MLflow", "sh")
    with serving(with_mlflow.replace("5001", str(port)), port, tmp_path / "mlflow.log", **options):
        assert post({"inputs": {"text": texts}}) == answers

    (tmp_path / "one.txt").write_text(text, encoding="utf-8")
    local = fedml_ops.predict("triage", tmp_path / "one.txt")
    expected = dict(zip(local.columns[1:], local.rows[0][1:], strict=True))
    assert answer == pytest.approx(expected, abs=1e-5)
    assert answers[0] == pytest.approx(expected, abs=1e-5)
    assert [a["prediction"] is None for a in answers] == [False, True, True, False, False]
    certificate = fedml_ops.verify("triage").certificate
    assert certificate.epsilon < certificate.total.epsilon <= certificate.total.limit == 8

    # The winner is within this limit, and its search was not.
    strict = {"epsilon": certificate.epsilon, "total_epsilon": certificate.epsilon, "delta": 1e-5}
    policy = write_yaml(tmp_path / "strict.yaml", strict)
    register = ("register", "--study", "vitals", "--policy", policy, "--name", "strict", "--json")
    status, printed, error = call(*register)
    assert (status, printed) == (3, "")
    assert re.search(rf"{certificate.run_id} \(.*\): [^;]*above total_epsilon", error)
    assert [model.name for model in client.search_registered_models()] == ["triage"]


@pytest.mark.exhaustive
def test_what_the_commands_print(bench, tmp_path, monkeypatch, trained, quick):
    monkeypatch.chdir(tmp_path)
    run, over = trained.run_id, bench.run({"privacy.epsilon": 9})
    bench.client.update_run(run, name="[red]first[/red]")
    policy = Path("policy.yaml")
    policy.write_text("epsilon: 8\ndelta: 1e-5\n" + invoke("keys", "site-1", "site-2"))
    assert load_policy(policy).site_keys == fedml_ops.site_keys("site-1", "site-2")
    register = ("register", "--experiment", "notes", "--policy", policy, "--name", "triage")

    shown = invoke(*register, "--dry-run")
    assert "[red]first[/red]" in shown
    assert f"{over[:8]}: its ε is " in shown
    assert "would move to the new version" in shown
    registered = json.loads(invoke(*register, "--json"))
    assert (registered["run_id"], registered["version"], registered["champion"]) == (run, 1, 1)
    assert registered["epsilon"] <= 8 < registered["total_epsilon"]
    verified = json.loads(invoke("verify", "triage", "--policy", policy, "--json"))
    assert verified["keys_pinned"]
    assert verified["certificate_sha256"] == registered["certificate_sha256"]

    notes = write_notes(tmp_path / "new.csv", 4, seed=1)
    printed = invoke("predict", "triage", notes)
    assert [row["prediction"] in SIGNS for row in csv.DictReader(io.StringIO(printed))] == [
        True
    ] * 4
    assert invoke("predict", "triage", notes, "--output", "out.csv") == ""
    assert Path("out.csv").read_text() == printed
    with pytest.raises(fedml_ops.InputError, match="would overwrite"):
        invoke("predict", "triage", notes, "--output", "new.csv")

    export = ("export", "triage", "triage-int8", "--form", "int8", "--public-test", notes)
    assert json.loads(invoke(*export, "--json"))["forms"]["int8"]["records"] == 4
    alone = blocks("docs/serving.md", "On a small device", "python")[0] + "print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", alone], text=True).split()
    assert "onnxruntime" in modules
    assert not {"torch", "mlflow", "transformers", "fedml_ops"} & set(modules)

    looser = write_yaml(tmp_path / "looser.yaml", {"epsilon": 9, "delta": 1e-5})
    invoke("register", "--run", over, "--policy", looser, "--name", "triage", "--promote")
    assert "moves to version 1" in invoke("register", "--name", "triage", "--rollback")


def test_a_run_is_named_alike_to_every_command(bench, quick):
    with interrupt(Follower, "on_round"):
        bench.run(listener=(follower := Follower()))
    bench.client.update_run(run := follower.run_id, name="first try")
    assert fedml_ops.resume("first try").run_id == run
    for reference in (run[:8].upper(), "first try"):
        assert bench.register(reference, dry_run=True).certificate.run_id == run
        assert fedml_ops.compare([reference]).rows[0].run_ids == (run,)
