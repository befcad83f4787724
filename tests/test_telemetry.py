"""Nothing is sent to anyone, by fedml-ops or by a library. A downloaded model needs no hub."""

import os
import shutil
import subprocess
import sys

import safetensors.torch
import torch

import fedml_ops
from tests.support import free_port, write_yaml

WATCHED = """
import sys

def refuse(event, arguments):
    if is_watching and event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print("tried", event, arguments, flush=True)
        raise OSError("this test allows no network")

is_watching = True
sys.addaudithook(refuse)
import fedml_ops
import flwr.supercore.telemetry, huggingface_hub.constants, mlflow.telemetry.utils

assert flwr.supercore.telemetry.FLWR_TELEMETRY_ENABLED == "0"
assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
assert mlflow.telemetry.utils.MLFLOW_DISABLE_TELEMETRY.get()
run = fedml_ops.run(sys.argv[1])
fedml_ops.register("triage", policy={"epsilon": 8, "delta": 1e-5}, run_id=run.run_id)
fedml_ops.export("triage", "exported", form="bundle")
print(len(fedml_ops.predict("triage", sys.argv[2]).rows))
import onnxruntime

is_watching = False
print("Now a model that was never downloaded.", file=sys.stderr)
sys.argv[1:] = ["run", sys.argv[1], "--set", "model.name=some/encoder"]
import fedml_ops.cli
fedml_ops.cli.main()
"""


def as_downloaded(model, cache):
    """Returns its name. Its weights are in the older format, which the hub offers to convert."""
    cached, commit = cache / "models--team--tiny", "c" * 40
    snapshot = shutil.copytree(model, cached / "snapshots" / commit)
    weights = snapshot / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), snapshot / "pytorch_model.bin")
    weights.unlink()
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    return "team/tiny"


def test_only_a_missing_model_opens_a_connection_and_no_identifier_is_left(
    pipeline, client, tmp_path
):
    """Libraries keep quiet under CI and pytest, so the process is told of neither.

    ONNX Runtime connects from C++, unseen by the hook, but first stores an identifier at home.
    """
    kept = {name: os.environ[name] for name in os.environ if name.startswith(("FEDML", "P", "OMP"))}
    del kept["PYTEST_CURRENT_TEST"]
    (home := tmp_path / "home").mkdir()
    pipeline["model"]["name"] = as_downloaded(pipeline["model"]["name"], tmp_path / "hub")
    closed = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    files = write_yaml(tmp_path / "notes.yaml", pipeline), tmp_path / "notes.csv"
    done = subprocess.run(
        [sys.executable, "-c", WATCHED, *files],
        env=kept | closed | {"HOME": str(home), "MPLCONFIGDIR": str(tmp_path / "fonts")},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (2, "240\n"), done.stderr
    assert [path for path in home.rglob("*") if path.is_file()] == []
    assert fedml_ops.verify(tmp_path / "exported").certificate.name == "triage"

    (error,) = done.stderr.partition("never downloaded.\n")[2].splitlines()
    assert error.startswith("error: model.name: cannot load 'some/encoder'")
    assert len(fedml_ops.budget()[0].runs) == 1
