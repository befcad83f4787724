import random

import numpy as np
import pytest
import torch
from scipy import stats

from fedml_ops.privacy.noise import Mechanism, Randomness
from tests.privacy.releases import steps


@pytest.mark.unseeded
def test_noise_is_normal_with_deviation_sigma_times_clip():
    release = steps(1, 3, 1).model_copy(update={"clip": 0.5})
    noise = Mechanism(release, Randomness()).step(5, lambda units, clip: np.zeros(400_000))
    assert noise.std() == pytest.approx(1.5, rel=0.01)
    assert abs(stats.kurtosis(noise)) < 0.06
    assert stats.kstest(noise / 1.5, "norm").pvalue > 1e-7


@pytest.mark.unseeded
def test_noise_that_is_drawn_meanwhile_in_parts_is_whole_and_never_repeats():
    release, exact = steps(1, 3, 1).model_copy(update={"clip": 0.5}), np.arange(300_000.0)
    noise = Mechanism(release, Randomness()).step(5, lambda units, clip: exact, len(exact)) - exact
    assert noise.reshape(30, -1).std(1) == pytest.approx(1.5, rel=0.05)
    correlations = np.fft.irfft(np.abs(np.fft.rfft(noise)) ** 2)
    assert np.abs(correlations[1:]).max() < 0.02 * correlations[0]


@pytest.mark.unseeded
def test_no_seed_makes_noise_or_sampling_repeat():
    def draw():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        drawn = []
        mechanism = Mechanism(steps(0.5, 1, 1), Randomness())
        noise = mechanism.step(200, lambda units, clip: drawn.extend(units) or np.zeros(4))
        return drawn, noise.tolist()

    (first_batch, first_noise), (second_batch, second_noise) = draw(), draw()
    assert first_batch != second_batch
    assert first_noise != second_noise


def test_repeatable_noise_depends_on_its_whole_seed():
    def draw(*seed):
        return Randomness.repeatable(*seed).normal(3).tolist()

    assert draw(1, "ward") == draw(1, "ward") != draw(1, "icu")
    assert draw(1) != draw(1 + 2**32)


def test_poisson_batches_take_each_unit_independently_at_the_accounted_rate():
    mechanism, batches = Mechanism(steps(0.64, 1, 4000), Randomness()), []
    for _ in range(4000):
        mechanism.step(100, lambda units, clip: batches.append(units) or np.zeros(1))
    sizes = np.array([len(batch) for batch in batches])
    assert sizes.mean() == pytest.approx(64, abs=0.5)
    assert sizes.var() == pytest.approx(100 * 0.64 * 0.36, rel=0.15)
    assert np.bincount(np.concatenate(batches)) / 4000 == pytest.approx(0.64, abs=0.05)


def test_a_mechanism_takes_no_more_steps_than_were_charged():
    mechanism = Mechanism(steps(1, 1, 1), Randomness())
    mechanism.step(1, lambda units, clip: np.zeros(1))
    with pytest.raises(RuntimeError, match="more steps"):
        mechanism.step(1, lambda units, clip: np.zeros(1))


@pytest.mark.parametrize(("sigma", "clip"), [(3, 0.5), (0.2, 2), (700, 1e-3)])
def test_released_numbers_lie_on_a_grid_that_no_exact_value_shifts(sigma, clip):
    release = steps(1, sigma, 1).model_copy(update={"clip": clip})
    exact = np.sqrt(2) * np.arange(5000)
    released = Mechanism(release, Randomness()).step(1, lambda units, clip: exact)
    spacing = 2.0 ** np.floor(np.log2(sigma * clip / 256))
    assert np.array_equal(released % spacing, np.zeros(5000))
    assert (released - exact).std() == pytest.approx(sigma * clip, rel=0.06)


def test_the_noise_has_no_last_value():
    """52 bits end at 8.21 deviations, beyond which an output would prove a unit's presence."""
    words = [bytes(8), bytes(8), bytes(8), (2**63).to_bytes(8, "little")]
    (draw,) = Randomness(lambda size: words.pop(0)).normal(1)
    assert draw == pytest.approx(stats.norm.ppf(2.0**-79))
