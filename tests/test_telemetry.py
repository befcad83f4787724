"""Nothing is sent to anyone, by fedml-ops or by a library."""

import os
import subprocess
import sys

from tests.support import write_yaml

WATCHED = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print("tried", event, arguments, flush=True)
        raise OSError("this test allows no network")

sys.addaudithook(refuse)
import fedml_ops
import flwr.supercore.telemetry, huggingface_hub.constants, mlflow.telemetry.utils

assert flwr.supercore.telemetry.FLWR_TELEMETRY_ENABLED == "0"
assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
assert mlflow.telemetry.utils.MLFLOW_DISABLE_TELEMETRY.get()
run = fedml_ops.run(sys.argv[1])
fedml_ops.register("triage", policy={"epsilon": 8, "delta": 1e-5}, run_id=run.run_id)
print(len(fedml_ops.predict("triage", sys.argv[2]).rows))
import onnxruntime
"""


def test_a_run_opens_no_connection_and_leaves_no_identifier(pipeline, client, tmp_path):
    """Libraries keep quiet under CI and pytest, so the process is told of neither.

    ONNX Runtime connects from C++, unseen by the hook, but first stores an identifier at home.
    """
    kept = {name: os.environ[name] for name in os.environ if name.startswith(("FEDML", "P", "OMP"))}
    del kept["PYTEST_CURRENT_TEST"]
    (home := tmp_path / "home").mkdir()
    files = write_yaml(tmp_path / "notes.yaml", pipeline), tmp_path / "notes.csv"
    done = subprocess.run(
        [sys.executable, "-c", WATCHED, *files],
        env=kept | {"HOME": str(home), "MPLCONFIGDIR": str(tmp_path / "fonts")},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "240\n"), done.stderr
    assert [path for path in home.rglob("*") if path.is_file()] == []
