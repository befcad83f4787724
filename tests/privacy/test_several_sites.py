"""A person at several sites, priced by dp-accounting from the mechanism itself."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.stats import binom

from fedml_ops.privacy import accounting
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.calibration import calibrate
from tests.privacy.releases import steps

DELTA = 1e-5


def at(sites, release, **more):
    return release.model_copy(update={"sites_per_person": sites, **more})


def loss(rate, sigma, count):
    return pld.from_gaussian_mechanism(sigma, sampling_prob=rate).self_compose(count)


@pytest.mark.parametrize("sites", [2, 4])
def test_with_own_noise_full_batches_cost_the_composition_of_the_sites(sites):
    true = loss(1, 5, 10 * sites).get_epsilon_for_delta(DELTA)
    assert accounting.epsilon([at(sites, steps(1, 5, 10))], DELTA) == pytest.approx(true, abs=1e-3)


def test_sites_that_sample_differently_stay_within_the_target_in_any_pair():
    plans = []
    for rate, count in ((0.01, 500), (0.3, 20), (1, 5)):
        release = (at(2, steps(rate, 0, count)),)
        plans.append(
            loss(rate, calibrate(release, epsilon=3, delta=DELTA, accountant="pld"), count)
        )
    pairs = combinations_with_replacement(plans, 2)
    costs = [a.compose(b).get_epsilon_for_delta(DELTA) for a, b in pairs]
    assert min(costs) > 2
    assert max(costs) <= 3.001


@pytest.mark.parametrize(("sites", "honest"), [(2, 4), (4, 4), (3, 2)])
def test_with_shared_noise_the_sites_add_inside_one_gaussian(sites, honest):
    share = at(sites, steps(1, 4, 1), honest_sites=honest)
    deviation = 4 * max(sites, honest) ** 0.5
    true = pld.from_gaussian_mechanism(deviation, sensitivity=sites).get_epsilon_for_delta(DELTA)
    assert accounting.epsilon([share.assuming(honest)], DELTA) == pytest.approx(true, abs=1e-3)


def test_sampled_shares_are_priced_above_their_mixture_of_gaussians():
    share, drawn = at(2, steps(0.2, 2, 30), honest_sites=4), np.arange(3)
    mixture = pld.from_mixture_gaussian_mechanism(
        2 * 4**0.5, drawn, binom.pmf(drawn, 2, 0.2), value_discretization_interval=1e-2
    )
    true = mixture.self_compose(30).get_epsilon_for_delta(DELTA)
    assert true <= accounting.epsilon([share.assuming(4)], DELTA) < 1.25 * true


def test_a_budget_is_charged_for_every_site_of_a_person():
    budget, release = Budget.of(4, DELTA), steps(0.1, 2, 10)
    assert budget.price([at(3, release)]) == pytest.approx(3 * budget.price([release]))
