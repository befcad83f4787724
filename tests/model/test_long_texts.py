import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fedml_ops.model import head
from fedml_ops.model.adapter import adapter_files
from fedml_ops.model.corpus import unlabelled
from fedml_ops.registry import forms
from fedml_ops.serving.windows import windows
from fedml_ops.tables.records import text_batches
from fedml_ops.tasks.learner import Learner
from tests.model.parts import corpus_of, engine_for, looped_sum, notes, random_weights

CHUNKS = {"long_text": "chunks", "max_length": 8, "max_chunks": 3}
KINDS = {
    "fast": {},
    "opacus": {"compute": {"engine": "opacus"}},
    "stock": {"head": "stock"},
    "pairs": {"pairs": True, "max_length": 12},
    "prompt": {"prompt": "it was {mask}", "max_length": 10},
}


@given(st.integers(0, 60), st.integers(1, 60), st.integers(8, 30), st.integers(1, 4))
def test_windows_fit_and_keep_all_that_they_can(first, second, length, most):
    owners = [None, *[0] * first, None, *[1] * second, None]
    found = windows(owners, length=length, most=most)
    assert 1 <= len(found) <= most
    assert all(len(window) <= length and window == sorted(set(window)) for window in found)
    assert all([owners[at] for at in window].count(None) == 3 for window in found)
    kept = set().union(*found)
    if not first:
        assert len(kept) - 3 == min(second, most * (length - 3))
        assert {2, len(owners) - 2} <= kept


@pytest.mark.parametrize(
    ("long_text", "expected"),
    [
        ("start", ["calm the the the the the"]),
        ("ends", ["calm the the the the pale"]),
        ("chunks", ["calm the the the the", "dizzy the the the pale"]),
    ],
)
def test_what_is_read_of_a_long_text(tiny_model, long_text, expected):
    engine = engine_for(tiny_model, long_text=long_text, max_length=8)
    middle = "dizzy" if long_text == "chunks" else "the " * 9
    chunks = corpus_of(
        engine, unlabelled([(f"calm {'the ' * 4}{middle} the the the pale",)])
    ).chunks
    decode = engine.backbone.tokenizer.decode
    assert [decode(chunks.tokens_of(row)[0, 1:-1]) for row in range(len(chunks))] == expected


def test_long_texts_are_tokenised_a_few_at_a_time():
    texts = [("a" * 600_000,)] * 3 + [("b",)] * 3000
    assert [len(batch) for batch in text_batches(texts)] == [2, 2048, 953]


def by_definition(engine, corpus, weights, trained, clip):
    """Autograd on the PEFT model, one chunk at a time."""
    classifier, records = engine.network.eval(), corpus.records
    classifier.load(weights)
    leaves = [classifier.weights[name].requires_grad_() for name in trained]

    def loss(row):
        chunks = corpus.chunks_of(np.array([row]))[:, None]
        logits = [classifier(**corpus.chunks.padded(at, engine.backbone.device)) for at in chunks]
        label = torch.tensor([records.labels[row]], device=engine.backbone.device)
        return functional.cross_entropy(sum(logits) / len(logits), label)

    return looped_sum(records, loss, leaves, clip)


@pytest.mark.parametrize("clip", [0.05, None])
@pytest.mark.parametrize("kind", [*KINDS, "head alone"])
def test_the_chunks_of_a_record_are_clipped_as_one(tiny_model, kind, clip):
    engine = engine_for(tiny_model, **CHUNKS | KINDS.get(kind, {}))
    learner = Learner(engine, notes([1, 1, 4, 1, 1], pairs=engine.spec.pairs))
    assert len(learner.corpus.chunks) > len(learner.corpus)
    weights, trained = random_weights(engine), engine.network.trained_names(lora=kind in KINDS)
    if kind not in KINDS:
        weights = {name: w * (".lora_B." not in name) for name, w in weights.items()}
    engine.check(lora=kind in KINDS)
    found = learner.gradient_sum(np.arange(5), weights, trained, clip)
    torch.testing.assert_close(found, by_definition(engine, learner.corpus, weights, trained, clip))


def test_a_record_of_many_chunks_moves_the_centre_by_at_most_the_clip(tiny_model):
    engine = engine_for(tiny_model, **CHUNKS)
    learner = Learner(engine, unlabelled([("calm",), ("pale dizzy the " * 30,)]))
    centre = random_weights(engine)[head.CENTRE]
    with_it, without = (learner.centre_sum(np.arange(n), centre, 0.1) for n in (2, 1))
    assert (with_it - without).norm().item() == pytest.approx(0.1)


@pytest.mark.parametrize("long_text", ["ends", "chunks"])
@pytest.mark.parametrize("kind", ["fast", "stock", "pairs", "prompt"])
def test_the_served_model_reads_long_texts_as_training_did(tiny_model, tmp_path, kind, long_text):
    engine = engine_for(tiny_model, double=False, **CHUNKS | KINDS[kind] | {"long_text": long_text})
    pairs, weights = engine.spec.pairs, random_weights(engine)
    longest = ("calm " * 3000 + "gasping pale", "seen again")[: 1 + pairs]
    texts = [*notes([1] * 12, pairs=pairs).texts, longest]
    adapter = adapter_files(engine.spec, {name: w.cpu().numpy() for name, w in weights.items()})
    logits = engine.probe_logits(weights).tolist()
    forms.write_adapter_form(adapter, [logits], tmp_path, forms.Columns(("text",), "label"))
    trained = engine.outputs(corpus_of(engine, unlabelled(texts)), weights).softmax(1).cpu()
    assert np.allclose(forms.load_predictor(tmp_path).probabilities(texts), trained, atol=1e-5)
