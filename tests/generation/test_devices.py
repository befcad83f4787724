"""The device is named before a run, and a large model needs no large machine after one."""

import shutil

import pytest
import torch

import fedml_ops
from fedml_ops.common.errors import InputError, RefusedError
from fedml_ops.model import devices
from fedml_ops.registry import forms, packaging
from fedml_ops.serving import placement
from tests.generation.test_families import ALONE
from tests.support import build_tiny_writer, write_yaml

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


def test_a_plan_for_a_gpu_needs_only_the_config_and_has_larger_defaults(tmp_path):
    import transformers

    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(tmp_path / "8b")
    keys = {"task": "generate", "records": [20_000] * 2, "epsilon": 8}
    keys["model"] = {"name": str(tmp_path / "8b")}
    cpu, gpu = (fedml_ops.plan(keys | {"device": device}) for device in ("cpu", "cuda"))
    assert (cpu.gpu_memory_mb, gpu.pipeline["training"]["device"]) == (None, "cuda")
    assert 16_060 < gpu.gpu_memory_mb < 24_000  # The weights alone take the first.
    assert gpu.memory_mb < 8000 < 32_000 < cpu.memory_mb
    passes = [sum(s.steps * s.batch_size for s in p.sites.values()) for p in (cpu, gpu)]
    assert passes[1] > 2 * passes[0]
    small_card = fedml_ops.plan(keys | {"device": "cuda", "memory_mb": 16_000})
    assert {v.met for v in small_card.requirements if v.requirement == "memory_mb"} == {False}
    assert "a GPU with at least" in gpu._repr_html_()


def test_the_plan_and_the_doctor_name_the_device_with_memory_and_time(pipeline, tmp_path):
    name = devices.device_name(placement.ANYWHERE.torch_device)
    *_, checkup = fedml_ops.doctor(write_yaml(tmp_path / "notes.yaml", pipeline))
    assert (checkup.service, checkup.ok) == ("device", True)
    assert f"The slowest of 2 sites trains on {name}, with the fast engine" in checkup.finding
    assert "MB of memory" in checkup.finding
    assert fedml_ops.budget() == []


@without_a_gpu
def test_a_gpu_that_torch_cannot_use_is_never_passed_over_in_silence(pipeline, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: name == "nvidia-smi" or which(name))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    checkup = fedml_ops.doctor()[-1]
    assert not checkup.ok
    assert "has an NVIDIA driver" in checkup.finding
    assert any("It trains on the CPU" in w for w in fedml_ops.dry_run(pipeline).warnings)
    with pytest.raises(InputError, match="has an NVIDIA driver"):
        fedml_ops.dry_run(pipeline, overrides={"training.device": "cuda"})


def test_the_plan_says_that_experts_stay_frozen(pipeline, tmp_path):
    pipeline["model"]["name"] = str(
        build_tiny_writer(tmp_path / "m", "mixtral", **ALONE["mixtral"])
    )
    assert any("leaves the experts" in w for w in fedml_ops.dry_run(pipeline).warnings)


@pytest.mark.exhaustive
@without_a_gpu
def test_a_model_too_large_for_memory_is_trained_registered_and_served(
    pipeline, tmp_path, monkeypatch, client
):
    pipeline["model"]["name"] = str(build_tiny_writer(tmp_path / "large", dtype="bfloat16"))
    pipeline["training"] = {"rounds": 1, "batch_size": 16, "local_steps": 1}
    del pipeline["data"]["public_test"]
    policy = {"epsilon": 8, "delta": 1e-5}
    with monkeypatch.context() as small:
        for module in (placement, devices):
            small.setattr(module, "memory_bytes", lambda: 1000)
        for module in (forms, packaging):
            small.setattr(module, "LIGHT", placement.ON_DISK)
        assert any("reads it from disk" in w for w in fedml_ops.dry_run(pipeline).warnings)
        run = fedml_ops.run(pipeline)
        assert client.get_run(run.run_id).data.tags["fedml_ops.device"].startswith("CPU")
        with pytest.raises(RefusedError, match="max_latency_ms needs its latency"):
            fedml_ops.register("large", policy=policy | {"max_latency_ms": 1e6}, run_id=run.run_id)
        certificate = fedml_ops.register("large", policy=policy, run_id=run.run_id).certificate
        assert certificate.forms["adapter"].latency_ms is None
        with pytest.raises(RefusedError, match="needs the whole model"):
            fedml_ops.export("models:/large@champion", tmp_path / "merged", form="merged")
        fedml_ops.export("models:/large@champion", tmp_path / "bundle", form="bundle")
    shutil.rmtree(tmp_path / "large")
    fedml_ops.verify(tmp_path / "bundle")
    assert not forms.load_predictor(tmp_path / "bundle/data/classifier").is_on_disk
