"""S3 and the model hub when they misbehave, played by servers on loopback."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import fedml_ops
from tests.support import http_server, write_yaml


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (503, "unavailable or busy, with HTTP status 503"),
        (403, "AWS_ACCESS_KEY_ID"),
        ("cut", "cut off"),
    ],
)
def test_s3_is_asked_for_the_very_key_and_its_fault_is_named(fault, message, pipeline, monkeypatch):
    pytest.importorskip("boto3")
    asked = set()

    def s3(request):
        asked.add(request.path)
        request.send_response(200 if fault == "cut" else fault)
        request.send_header("Content-Length", "999" if fault == "cut" else "0")
        request.end_headers()

    with http_server(s3) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", address)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        with pytest.raises(fedml_ops.FedmlOpsError, match=rf"^s3://team/a//\./b\.csv: .*{message}"):
            fedml_ops.check(pipeline, overrides={"data.files": "s3://team/a//./b.csv"})
    assert asked == {"/team/a//./b.csv"}


_JOURNEY = """
import json, sys, fedml_ops

run = fedml_ops.run(sys.argv[1])
fedml_ops.register("m", policy={"epsilon": 8, "delta": 1e-5}, run_id=run.run_id)
fedml_ops.export("m", "exported", form="bundle")
print(json.dumps(fedml_ops.predict("m", "notes.csv").rows[0]))
"""
_ELSEWHERE = """
import json, sys
sys.modules["fedml_ops"] = sys.modules["mlflow"] = None
from transformers import pipeline
classify = pipeline("text-classification", "exported", trust_remote_code=True)
print(json.dumps(classify([sys.argv[1]] * 2, top_k=None, batch_size=2)[1]))
"""


def test_a_downloaded_model_needs_no_hub_and_its_export_needs_only_transformers(
    pipeline, tiny_model, client, tmp_path
):
    import safetensors.torch
    import torch

    cached, commit, asked = tmp_path / "hub/models--team--tiny", "c" * 40, []
    snapshot = shutil.copytree(tiny_model, cached / "snapshots" / commit)
    weights = snapshot / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), snapshot / "pytorch_model.bin")
    weights.unlink()
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    pipeline["model"]["name"] = "team/tiny"

    def hub(request):
        asked.append(request.path)
        request.send_error(503)

    def python(*arguments):
        own = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(cached.parent)}
        options = {"cwd": tmp_path, "env": os.environ | own}
        return json.loads(subprocess.check_output([sys.executable, "-c", *arguments], **options))

    with http_server(hub) as address:
        _, note, _, label, *probabilities = python(
            _JOURNEY, write_yaml(tmp_path / "a.yaml", pipeline)
        )
        answers = python(_ELSEWHERE, note)
    assert (asked, answers[0]["label"]) == ([], label)
    assert [answer["score"] for answer in answers] == pytest.approx(
        sorted(probabilities)[::-1], abs=1e-5
    )
    assert fedml_ops.verify(tmp_path / "exported").certificate.name == "m"
