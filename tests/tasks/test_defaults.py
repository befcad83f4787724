import pytest

from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.planning.recipes import scale_of
from fedml_ops.protocol.release import SiteSize
from tests.model.parts import TASK, engine_for


@pytest.fixture
def phases(tiny_model):
    spec = engine_for(tiny_model).spec

    def of(units, privacy, **training):
        config = {"data": {"synthetic": "vitals"}, "privacy": privacy, "training": training}
        pipeline = load_pipeline(config)
        scale = scale_of(pipeline, {"site": SiteSize(train=units, validation=0)})
        return TASK.phases(pipeline, spec, scale, 1)

    return of


def test_unclipped_steps_are_no_longer_than_clipped_ones(phases):
    private, plain = (phases(10**6, privacy)[0] for privacy in ({"epsilon": 3}, "off"))
    assert plain.learning_rate == pytest.approx(private.learning_rate * private.clip)


def test_rounds_of_many_steps_lose_momentum_only_with_little_noise(phases):
    few, many = (phases(units, {"epsilon": 3}, head_rounds=5)[0] for units in (100, 10_000))
    assert many.server_momentum < 0.2 < few.server_momentum


def test_the_rate_of_lora_rises_as_the_noise_falls(phases):
    rates = [phases(n, {"epsilon": 3})[1].lora_learning_rate for n in (100, 10_000, 10**6)]
    assert rates[0] < rates[1] < rates[2] == pytest.approx(10 * rates[0])


def test_with_ample_records_lora_gets_most_of_the_budget_and_the_head_keeps_its_steps(phases):
    (head, lora), (ample_head, ample) = (phases(n, {"epsilon": 3}) for n in (5_000, 50_000))
    assert lora.share < head.share
    assert ample.share > ample_head.share
    assert ample.share + ample_head.share == pytest.approx(1)
    assert ample.batch_size > lora.batch_size
    assert ample.clip > lora.clip
    assert ample.decay > lora.decay == 0
    assert (ample_head.batch_size, ample_head.clip, ample_head.decay) == (None, head.clip, 0)


def test_a_decay_of_zero_that_the_pipeline_states_holds(phases):
    assert phases(50_000, {"epsilon": 3}, decay=0)[1].decay == 0
