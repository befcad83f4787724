import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from fedml_ops.model.corpus import unlabelled
from fedml_ops.protocol.scores import Estimate, Scores
from fedml_ops.serving import writing
from fedml_ops.serving.decoding import Decoding
from fedml_ops.tasks import TASKS
from fedml_ops.tasks.paired import PairedLayout, PairedScores, exact_pair
from fedml_ops.tasks.scores import best_position
from tests.generation.parts import engine_for


def written(folder, prompt, decoding, length=128):
    network = engine_for(folder, double=False, model={"max_length": length}).network
    return writing.write(network.adapted, network.prompter, [(prompt,)], decoding)[0], network


def with_settings(tiny_writer, folder, **settings):
    shutil.copytree(tiny_writer, folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_a_prompt_that_fits_is_read_whole_until_the_reply_fills_the_window(tiny_writer):
    prompt = " ".join(["calm"] * 105)
    short, _ = written(tiny_writer, prompt, Decoding(5))
    assert (len(short.prompt) > 110, short.cut) == (True, 0)
    long, _ = written(tiny_writer, prompt, Decoding(40))
    assert long.tokens[:5] == short.tokens
    assert (len(long.tokens), long.cut) == (40, len(long.prompt) + 40 - 128)
    beyond, _ = written(tiny_writer, " ".join(["calm"] * 50), Decoding(40), length=64)
    assert (len(beyond.tokens), beyond.cut) == (40, 0)


def test_a_base_models_own_decoding_is_ignored(tiny_writer, tmp_path):
    settings = {"no_repeat_ngram_size": 1, "num_return_sequences": 2, "do_sample": True}
    settings |= {"min_p": 0.5, "suppress_tokens": list(range(200))}
    other = with_settings(tiny_writer, tmp_path / "other", **settings)
    assert written(other, "pale", Decoding(30))[0] == written(tiny_writer, "pale", Decoding(30))[0]


def test_a_base_model_learns_the_end_token_that_it_knows(tiny_writer, tmp_path):
    base = with_settings(tiny_writer, tmp_path / "base", eos_token_id=1)
    prompter = engine_for(base, double=False).network.prompter
    assert prompter.encode([("pale",)], ["calm"])[0].target[-1] == 1
    assert prompter.ends == [1, 0]


def test_beams_find_a_likelier_reply(tiny_writer):
    def loss(beams):
        reply, network = written(tiny_writer, "pale", Decoding(8, beams))
        is_learned = [False] * len(reply.prompt) + [True] * len(reply.tokens)
        with torch.no_grad():
            scores = writing.target_scores(network.adapted, reply.prompt + reply.tokens, is_learned)
        return scores[:, 0].mean()

    assert loss(5) < loss(1)


def test_beams_do_not_prefer_a_reply_that_repeats_itself():
    """After the word 2 comes the end, or the word 3, which then follows itself."""
    following = torch.tensor([[1, 0, 0, 0], [0, 0, 1, 0], [0.5, 0, 0, 0.5], [0.1, 0, 0, 0.9]])
    config = transformers.GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1)
    (reply,) = transformers.GPT2LMHeadModel(config).generate(
        torch.tensor([[1]]),
        generation_config=transformers.GenerationConfig(**Decoding(30, beams=2).settings([0])),
        logits_processor=[lambda ids, scores: (following[ids[:, -1]] + 1e-9).log()],
    )
    assert reply.tolist() == [1, 2, 0]


def test_the_round_with_the_lower_loss_wins_whatever_its_token_accuracy():
    def scores(loss, accuracy):
        return Scores(
            metrics={"loss": Estimate.of(loss, span=8), "accuracy": Estimate.of(accuracy)}
        )

    assert best_position([scores(1, 0.8), scores(2, 0.9)], TASKS["generate"].metrics[0]) == 0
    assert best_position([scores(2, 0.9), scores(1, 0.8)], TASKS["generate"].metrics[0]) == 1


@pytest.mark.parametrize(("units", "gap"), [(100, -0.2), (1000, -0.2), (1000, -1.8), (300, 2.5)])
def test_the_interval_of_a_difference_in_loss_holds_the_true_one(units, gap):
    random, layout, held = np.random.default_rng(0), PairedLayout(2, "loss", 0, 0), 0
    for _ in range(300):
        first = np.c_[random.uniform(3, 4, units), random.uniform(0, 1, units)]
        second = first + np.c_[random.normal(gap, 0.4, units), np.zeros(units)]
        values = layout.count(first, [first, second], np.ones(units), bounded=True)
        noised = layout.counts(["", ""], values + random.normal(0, 4, len(values)), 4)
        difference = PairedScores([noised]).difference(1)
        held += difference.low < gap < difference.high
    assert held >= 280
    assert abs(gap) > 1 or difference.high - difference.low < 40 / units + 0.05


def test_a_public_difference_in_loss_is_not_clipped():
    given = [np.array([[7.0, 0]] * 50), np.array([[1.0, 1]] * 50)]
    paired = exact_pair(TASKS["generate"], unlabelled([("",)] * 50), given, "loss", 0)
    assert paired.difference(1).value == pytest.approx(-6)


@pytest.mark.parametrize("models", [1, 2, 3])
def test_a_unit_adds_a_bounded_amount_to_an_evaluation_by_loss(models):
    from fedml_ops.privacy.releases import METRICS_CLIP

    layout, random = PairedLayout(models, "loss", 0, 0), np.random.default_rng(0)
    for _ in range(200):
        losses = random.choice([0, 2, 8, 1e9, np.nan], models)
        given = [np.array([[loss, random.integers(2)]]) for loss in losses]
        values = layout.count(given[0], given, np.ones(1), bounded=True)
        assert np.linalg.norm(values) <= METRICS_CLIP + 1e-9
