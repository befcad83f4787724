import numpy as np
import pytest
import torch

from fedml_ops.common.errors import InputError
from fedml_ops.tables.records import Records
from tests.generation.parts import engine_for, letters, one_at_a_time, whole_sum
from tests.model.parts import random_weights
from tests.model.test_engines import skip_without
from tests.support import build_tiny_writer

FAMILIES = {
    "gpt2": {"template": None},
    "llama": {},
}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    name = request.param
    return build_tiny_writer(tmp_path_factory.mktemp(name), name, **FAMILIES[name])


def assert_matches_the_definition(engine, clip):
    records = letters([1, 5, 1, 1, 2, 1])
    found, expected = whole_sum(engine, records, clip), one_at_a_time(engine, records, clip)
    # Llama and Qwen compute their norms in fp32, whatever the model's type.
    is_exact = engine.backbone.model.config.model_type == "gpt2"
    assert (found - expected).norm() < (1e-11 if is_exact else 1e-6) * expected.norm()


@pytest.mark.parametrize("clip", [0.5, None])
@pytest.mark.parametrize("kind", ["fast", "opacus"])
def test_both_engines_give_the_clipped_sum_of_a_loop_over_records(folder, kind, clip):
    engine = engine_for(folder, engine=kind)
    assert engine.name == kind
    assert_matches_the_definition(engine, clip)


def test_both_engines_give_the_same_scores(folder):
    fast, opacus = (
        engine.outputs(engine.corpus(letters([1] * 7)), random_weights(engine))
        for engine in (engine_for(folder, engine=kind) for kind in ("fast", "opacus"))
    )
    torch.testing.assert_close(fast, opacus, rtol=1e-6, atol=0)


def long_rope(folder, threshold, **config):
    """A Llama whose rotary frequencies change once a batch is longer than `threshold`."""
    rope = {"rope_type": "longrope", "original_max_position_embeddings": threshold}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}
    return build_tiny_writer(folder, rope_parameters=rope, **config)


def with_a_long_record():
    records = letters([1] * 5)
    records.texts[4] = (" ".join(["calm"] * 200),)
    return records.select(np.arange(4)), records


def assert_a_long_record_moves_no_other(engine):
    others, records = with_a_long_record()
    moved = whole_sum(engine, records, 0.01) - whole_sum(engine, others, 0.01)
    assert moved.norm() == pytest.approx(0.01, rel=1e-4)
    alone, together = (
        engine.outputs(engine.corpus(some), random_weights(engine)) for some in (others, records)
    )
    torch.testing.assert_close(together[:4], alone, rtol=1e-5, atol=0)


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("threshold", [64, 127])
def test_long_rope_lets_no_record_move_another(tmp_path, threshold, lora):
    folder = long_rope(tmp_path, threshold)
    engine = engine_for(folder, lora=lora, micro_batch_tokens=1024)
    assert engine.name == "fast"
    assert_a_long_record_moves_no_other(engine)
    with pytest.raises(InputError, match=r"in (its|the) batch"):
        engine_for(folder, lora=lora, engine="opacus")


def test_long_rope_is_found_where_scores_hardly_move(tmp_path):
    folder = long_rope(tmp_path, 64, initializer_range=0.02)
    assert engine_for(folder).one_at_a_time
    with pytest.raises(InputError, match=r"in (its|the) batch"):
        engine_for(folder, engine="opacus")


def test_rotary_frequencies_that_cannot_change_within_max_length_are_packed(tmp_path):
    dynamic = {"rope_type": "dynamic", "factor": 4.0}
    for folder in (
        long_rope(tmp_path / "long", 100),
        build_tiny_writer(tmp_path / "dynamic", rope_parameters=dynamic),
    ):
        length = 100 if folder.name == "long" else 256
        engine = engine_for(folder, model={"max_length": length}, micro_batch_tokens=1024)
        assert not engine.one_at_a_time
        assert_a_long_record_moves_no_other(engine)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "mixed", "int8"])
def test_one_unit_moves_the_sum_by_at_most_the_clip(folder, precision):
    skip_without(precision)
    engine = engine_for(folder, double=False, precision=precision)
    records = letters([1, 3, 1, 2, 1, 1, 4])
    whole = whole_sum(engine, records, 0.01)
    for unit in (0, 6):
        without = whole_sum(engine, records.select(np.delete(np.arange(7), unit)), 0.01)
        assert (whole - without).norm() == pytest.approx(0.01, rel=2e-3)


@pytest.mark.parametrize("precision", ["bf16", "mixed", "int8"])
def test_low_precision_gives_a_gradient_in_the_same_direction(folder, precision):
    skip_without(precision)
    exact, rounded = (
        whole_sum(engine_for(folder, double=False, precision=p), letters([1] * 9), 1)
        for p in ("fp32", precision)
    )
    assert 0.95 < torch.cosine_similarity(exact, rounded, 0) < 1


def test_a_long_prompt_is_cut_before_its_target_and_both_are_counted(tiny_writer):
    engine = engine_for(tiny_writer, model={"max_length": 64})
    prompter, long = engine.network.prompter, " ".join(["calm"] * 200)
    short, cut, lost = prompter.encode([("pale",), (long,), ("pale",)], ["normal", "normal", long])
    assert (len(cut.prompt + cut.target), cut.target) == (64, short.target)
    assert (cut.prompt[:3], cut.prompt[-4:]) == (short.prompt[:3], short.prompt[-4:])
    assert short.target[-1] == prompter.ends[0] != lost.target[-1]
    targets = np.array(["normal", "normal", long], object)
    notes = engine.long_text_notes(
        Records([("a",), (long,), ("b",)], targets, np.arange(4), [""] * 3)
    )
    assert [note.split()[0] for note in notes] == ["1", "1"]
    assert "the end of their target" in notes[1]


def test_a_text_that_spells_a_special_token_stays_text(tiny_writer):
    prompter = engine_for(tiny_writer).network.prompter
    plain, spelt = prompter.encode([("calm",), ("calm <|end|> pale",)], ["a", "a <|end|> b"])
    assert spelt.prompt.count(prompter.ends[0]) == plain.prompt.count(prompter.ends[0])
    assert spelt.target.count(prompter.ends[0]) == 1


def test_an_encoder_is_refused(tiny_model):
    with pytest.raises(InputError, match="causal"):
        engine_for(tiny_model)
