"""The fast engine knows no family, so each is set beside a loop over records.

With a GPU, these tests use it.
"""

import json

import numpy as np
import pytest
import torch
import transformers

from fedml_ops.common.errors import InputError
from fedml_ops.model import devices
from fedml_ops.model.backbone import load_backbone
from fedml_ops.model.engines.fast_decoder import FastDecoder
from fedml_ops.serving import weights
from fedml_ops.serving.placement import ANYWHERE, ON_CPU, ON_DISK
from tests.generation.parts import engine_for, letters, one_at_a_time, whole_sum
from tests.support import build_tiny_writer

HEADS, WINDOW = {"head_dim": 8}, {"sliding_window": 6}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}
PLAIN = {"num_key_value_heads": None}


def with_a_vision_tower(text):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    return transformers.Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=4)


PACKED = {
    "gpt2": {},
    "llama": {},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, **WINDOW},
    "qwen3": {"head_dim": 16},
    "mistral": WINDOW,
    "phi3": {"pad_token_id": 0, **WINDOW},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **HEADS, **MIXED},
    "gemma3_text": {"whole": with_a_vision_tower, **HEADS, **MIXED},
    "olmo2": {},
    "smollm3": {"pad_token_id": 0, "no_rope_layer_interval": 2},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "gpt_neox": PLAIN,
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": 2 * MIXED["layer_types"],
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 512,
        **HEADS,
        **WINDOW,
    },
    "phi": {},
    "gemma": HEADS,
    "olmo3": MIXED,
    "cohere": {"logit_scale": 0.5},
    "starcoder2": WINDOW,
    "stablelm": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3, **PLAIN},
}
ALONE = {
    "mixtral": {"num_local_experts": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **HEADS, **MIXED},
    "bloom": PLAIN,
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        **HEADS,
    },
}
"""Experts, convolutions, linear attention or biases by position would let records meet."""
FAMILIES = PACKED | ALONE
SIZES = [1, 3, 1, 1, 2]


def engine_of(folder, placement=ANYWHERE, **options):
    return engine_for(folder, double=False, placement=placement, **options)


def error_of(engine, clip=0.5):
    found, expected = (way(engine, letters(SIZES), clip) for way in (whole_sum, one_at_a_time))
    return float((found - expected).norm() / expected.norm())


@pytest.mark.exhaustive(routine=[*list(PACKED)[:11], "gemma4_text", "mixtral"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_clipped_sum_is_that_of_a_loop_over_records(tmp_path, family):
    engine = engine_of(build_tiny_writer(tmp_path, family, **FAMILIES[family]))
    assert (engine.name, engine.one_at_a_time) == ("fast", family in ALONE)
    assert engine.corpus(letters(SIZES)).lengths.min() > 2 * WINDOW["sliding_window"]
    assert error_of(engine) < 1e-4
    assert not any("vision" in target for target in engine.spec.targets)
    assert engine.backbone.has_experts == (family in ("mixtral", "gpt_oss"))


@pytest.mark.exhaustive(routine=["gemma3_text", "mixtral"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_on_disk_has_the_same_hash_and_gradients(tmp_path, family):
    folder = build_tiny_writer(tmp_path, family, dtype="bfloat16", **FAMILIES[family])
    whole, on_disk = (engine_of(folder, placement) for placement in (ON_CPU, ON_DISK))
    assert (on_disk.backbone.home, on_disk.name, on_disk.spec) == ("disk", "fast", whole.spec)
    found, expected = (whole_sum(engine, letters(SIZES), 0.5) for engine in (on_disk, whole))
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_bf16_on_weights_that_are_held_once_keeps_records_apart(tmp_path, family):
    """A CPU takes the path of a GPU here, but for the kernels."""
    folder = build_tiny_writer(tmp_path, family, dtype="bfloat16", **FAMILIES[family])
    placement = ON_DISK._replace(device="auto")
    backbone = load_backbone(str(folder), head="causal", placement=placement)
    weights.hold(backbone.model, backbone.device)
    engine = engine_of(folder, placement, precision="bf16", micro_batch_tokens=256)
    assert (engine.backbone, engine.precision, engine.one_at_a_time) == (backbone, "bf16", False)
    assert {weights.stored(w).dtype for w in backbone.model.parameters() if w.ndim == 2} == {
        torch.bfloat16
    }
    assert 1e-4 < error_of(engine) < 0.2
    records = letters([1] * 9)
    whole = whole_sum(engine, records, 0.01)
    for unit in (0, 8):
        without = whole_sum(engine, records.select(np.delete(np.arange(9), unit)), 0.01)
        assert (whole - without).norm().item() == pytest.approx(0.01, rel=1e-4)


def test_a_model_that_the_fast_engine_cannot_run_falls_back(tmp_path):
    folder = build_tiny_writer(tmp_path, "falcon", intermediate_size=None, **PLAIN)
    engine = engine_of(folder)
    assert engine.name != "fast"
    assert error_of(engine) < 1e-4
    with pytest.raises(InputError, match="the fast engine cannot run"):
        engine_of(folder, engine="fast")


def test_a_model_that_reads_ahead_is_refused(tmp_path):
    config = build_tiny_writer(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"is_causal": False}))
    with pytest.raises(InputError, match="reads the tokens that it is to predict"):
        engine_of(tmp_path)


def test_modules_that_peft_cannot_adapt_are_named(tmp_path):
    with pytest.raises(InputError, match=r"model\.modules: .*out_proj"):
        engine_of(build_tiny_writer(tmp_path, "mamba", **PLAIN))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("room", "expected"), [(9000, (8192, False)), (3000, (2048, False)), (600, (4096, True))]
)
def test_the_micro_batch_is_sized_to_the_card(tiny_writer, monkeypatch, room, expected):
    """A card with room for so many tokens, or for ten times as many with checkpoints."""

    def rehearse(engine, *, lora):
        if engine.tokens > room * (10 if engine.checkpoints else 1):
            raise torch.OutOfMemoryError

    monkeypatch.setattr(devices, "is_bounded", lambda device: True)
    monkeypatch.setattr(FastDecoder, "rehearse", rehearse)
    engine = engine_of(tiny_writer, micro_batch_tokens=None)
    assert (engine.tokens, engine.checkpoints) == expected
    assert error_of(engine) < 1e-4
    with pytest.raises(InputError, match=r"nothing was spent\. Lower training\.micro_batch"):
        engine_of(tiny_writer, micro_batch_tokens=10 * room + 1)


def test_a_rehearsal_computes_full_micro_batches_of_the_longest_records(tiny_writer, monkeypatch):
    engine, seen = engine_of(tiny_writer, micro_batch_tokens=512), []
    plain = engine._record_gradients

    def counting(corpus, rows, *rest):
        seen.append(corpus.lengths[rows].tolist())
        return plain(corpus, rows, *rest)

    monkeypatch.setattr(engine, "_record_gradients", counting)
    engine.rehearse(lora=True)
    assert [128] * 4 in seen
    assert [32] * 16 in seen
