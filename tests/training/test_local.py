import numpy as np
import pytest

from fedml_ops.privacy.noise import Mechanism, Randomness
from fedml_ops.schema.recipe import Phase
from fedml_ops.training.learner import Learner
from fedml_ops.training.local import LocalTrainer
from tests.privacy.releases import steps
from tests.training.parts import engine_for, notes

PLAIN_SGD = Phase(
    lora=True,
    rounds=1,
    batch_size=None,
    local_steps=1,
    local_epochs=None,
    clip=1,
    share=1,
    optimizer="sgd",
    learning_rate=1,
    lora_learning_rate=1,
    server_momentum=0,
)


def update(tiny_model, units, release):
    engine = engine_for(tiny_model, rank=64, layers="all", compute={"micro_batch_tokens": 16})
    trainer = LocalTrainer(Learner(engine, notes([1] * units)), PLAIN_SGD, units)
    return trainer.update(engine.classifier.initial_weights(0), Mechanism(release, Randomness()))


def test_noise_is_added_once_a_step_however_many_micro_batches_it_takes(tiny_model):
    release = steps(1, 1000, 4).model_copy(update={"clip": 0.001})
    assert update(tiny_model, 10, release).std() == pytest.approx(np.sqrt(4) / 10, rel=0.04)


def test_an_empty_batch_is_a_step_with_noise_over_the_expected_size(tiny_model):
    assert update(tiny_model, 2, steps(1e-9, 1e-9, 1)).std() == pytest.approx(0.5, rel=0.04)
