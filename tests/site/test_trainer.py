import numpy as np
import pytest

from fedml_ops.privacy.noise import Mechanism, Randomness
from fedml_ops.protocol.recipe import Phase
from fedml_ops.site.training import LocalTrainer
from fedml_ops.tasks.learner import Learner
from tests.model.parts import engine_for, notes
from tests.privacy.releases import steps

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


def update(tiny_model, units, release, phase=PLAIN_SGD, rounds_done=0):
    engine = engine_for(tiny_model, rank=64, layers="all", compute={"micro_batch_tokens": 16})
    trainer = LocalTrainer(Learner(engine, notes([1] * units)), phase, units)
    start = engine.network.initial_weights(0)
    return trainer.update(start, Mechanism(release, Randomness()), rounds_done)


def test_noise_is_added_once_a_step_however_many_micro_batches_it_takes(tiny_model):
    release = steps(1, 1000, 4).model_copy(update={"clip": 0.001})
    assert update(tiny_model, 10, release).std() == pytest.approx(np.sqrt(4) / 10, rel=0.04)


def test_an_empty_batch_is_a_step_with_noise_over_the_expected_size(tiny_model):
    assert update(tiny_model, 2, steps(1e-9, 1e-9, 1)).std() == pytest.approx(0.5, rel=0.04)


@pytest.mark.parametrize(
    ("rounds_done", "rates"), [(0, (1, 1)), (1, (1, 1)), (2, (1, 0.75)), (3, (0.5, 0.25))]
)
def test_the_rate_falls_step_by_step_over_the_last_share_of_a_phase(tiny_model, rounds_done, rates):
    phase = PLAIN_SGD.model_copy(update={"rounds": 4, "decay": 0.5})
    noise_alone = steps(1, 1000, 2).model_copy(update={"clip": 0.001})
    moved = update(tiny_model, 1, noise_alone, phase, rounds_done)
    assert moved.std() == pytest.approx(np.linalg.norm(rates), rel=0.04)
