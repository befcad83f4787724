"""Failures that users of neighbouring tools have reported, and that no other test rules out."""

import math
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import numpy as np
import pytest
import safetensors.numpy
import torch

import fedml_ops
from fedml_ops.coordinator.aggregation import weighted_mean
from fedml_ops.model.engines.base import clipped_sum
from fedml_ops.protocol.compression import Compressor, decompress
from fedml_ops.protocol.recipe import Compression
from fedml_ops.tracking import names


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"training.sampler": "balanced"}, "must be 'poisson', 'truncated' or 'fixed'"),
        ({"model.modules": ["position_embeddings"]}, "no linear module 'position_embeddings'"),
        ({"model.modules": ["pooler.dense"]}, "no linear module 'pooler.dense'"),
    ],
)
def test_what_cannot_be_clipped_or_accounted_is_refused_for_free(pipeline, overrides, message):
    with pytest.raises(fedml_ops.InputError, match=message):
        fedml_ops.run(pipeline, overrides=overrides)
    assert fedml_ops.budget() == []


def test_a_zero_gradient_is_left_alone():
    gradients = torch.tensor([[0.0, 0.0], [3.0, 4.0]])
    assert clipped_sum([gradients], 1).tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("settings", [{}, {"bits": 16, "top_k": 0.5}])
def test_a_site_may_return_its_model_unchanged(settings):
    sent = Compressor(Compression(**settings)).compress(np.zeros(4, np.float32))
    changes = {"idle": decompress(sent, 4), "busy": np.ones(4, np.float32)}
    assert weighted_mean(changes, {"idle": 1, "busy": 3}).tolist() == [0.75] * 4


def test_a_nan_metric_loses_neither_the_spend_nor_the_adapter(pipeline, client, monkeypatch):
    metrics = names.round_metrics
    monkeypatch.setattr(names, "round_metrics", lambda *a: metrics(*a) | {"accuracy": math.nan})
    result = fedml_ops.run(pipeline, overrides={"training": {"rounds": 1, "head_rounds": 0}})
    assert math.isnan(client.get_run(result.run_id).data.metrics["accuracy"])
    assert fedml_ops.budget()[0].spent.epsilon == result.epsilon
    saved = client.download_artifacts(result.run_id, "adapter/adapter_model.safetensors")
    trained = [w for name, w in safetensors.numpy.load_file(saved).items() if "lora_B" in name]
    assert len(trained) == 4
    assert all(weight.any() for weight in trained)


class Forbidding(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.send_error(403)


def test_a_bucket_that_rejects_uploads_fails_the_run_before_it_spends(
    pipeline, client, monkeypatch
):
    pytest.importorskip("boto3")
    client.create_experiment("notes", "s3://team/artifacts")
    with HTTPServer(("127.0.0.1", 0), Forbidding) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tester")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
        try:
            with pytest.raises(fedml_ops.FedmlOpsError, match=r"403.*MLFLOW_S3_ENDPOINT_URL"):
                fedml_ops.run(pipeline)
        finally:
            server.shutdown()
    assert fedml_ops.budget() == []
