import math

import dp_accounting
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedml_ops.common.errors import InputError
from fedml_ops.privacy import accounting, losses
from fedml_ops.privacy.calibration import Stage, calibrate, calibrate_stages
from fedml_ops.privacy.releases import default_delta
from fedml_ops.protocol.release import Release
from tests.privacy.releases import steps
from tests.support import reference


def test_epsilon_matches_the_reference_table():
    table = [
        row
        for row in reference("epsilon.csv")
        if row["sampler"] != "fixed" and row["adjacency"] == "add_remove"
    ]
    assert len(table) > 20
    for row in table:
        releases = [steps(float(row["q"]), float(row["sigma"]), int(row["steps"]))]
        for accountant, column in (("pld", "epsilon_pld"), ("rdp", "epsilon_rdp_orders_to_1024")):
            found = accounting.epsilon(releases, float(row["delta"]), accountant)
            assert found == pytest.approx(float(row[column]), rel=1e-3), row


def test_sigma_matches_the_reference_table():
    table = [row for row in reference("sigma.csv") if int(row["steps"]) <= 500]
    assert len(table) > 5
    for row in table:
        releases = (steps(float(row["q"]), 0, int(row["steps"])),)
        target = {"epsilon": float(row["epsilon"]), "delta": float(row["delta"])}
        for accountant, column in (("pld", "sigma_pld"), ("rdp", "sigma_rdp_orders_to_1024")):
            found = calibrate(releases, accountant=accountant, **target)
            assert found == pytest.approx(float(row[column]), rel=2e-3), row


@pytest.mark.parametrize(("q", "sigma", "count"), [(0.4, 0.9186, 15), (0.02, 1.0, 500)])
def test_agrees_with_opacus_and_dp_accounting(q, sigma, count):
    from opacus.accountants import PRVAccountant, RDPAccountant

    ours = {
        name: accounting.epsilon([steps(q, sigma, count)], 1e-5, name) for name in ("pld", "rdp")
    }
    rdp, prv = RDPAccountant(), PRVAccountant()
    rdp.history = prv.history = [(sigma, q, count)]
    event = dp_accounting.PoissonSampledDpEvent(q, dp_accounting.GaussianDpEvent(sigma))
    pld = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3).compose(event, count)

    assert ours["rdp"] == pytest.approx(rdp.get_epsilon(1e-5), rel=1e-6)
    assert ours["pld"] == pytest.approx(prv.get_epsilon(1e-5), abs=0.015)
    assert ours["pld"] == pytest.approx(pld.get_epsilon(1e-5), abs=0.003)


def test_full_batches_are_priced_as_one_exact_gaussian():
    assert accounting.epsilon([steps(1, 10, 60), steps(1, 10, 40)], 1e-5) == pytest.approx(4.37718)


def test_a_release_without_noise_costs_infinity():
    assert accounting.epsilon([steps(1, 10, 1), steps(0.1, 0, 1)], 1e-5) == math.inf


def test_a_sampler_cannot_be_paired_with_another_rate():
    with pytest.raises(ValueError, match="sampling rate of 1"):
        Release(kind="gradient", round=1, sampler="full", sampling_rate=0.1, sigma=1, clip=1)


@given(
    q=st.floats(0.05, 0.8),
    sigma=st.floats(0.8, 8),
    count=st.integers(1, 40),
    accountant=st.sampled_from(["pld", "rdp"]),
)
def test_epsilon_is_monotone(q, sigma, count, accountant):
    def cost(*arguments):
        return accounting.epsilon([steps(*arguments)], 1e-5, accountant)

    base = cost(q, sigma, count)
    assert cost(q, sigma * 1.2, count) < base < cost(q, sigma, 2 * count)
    assert base < cost(q * 1.2, sigma, count)


@pytest.mark.parametrize("epsilon", [0.05, 100])
@pytest.mark.parametrize(("q", "count"), [(1, 1), (1, 100_000), (0.3, 1), (0.05, 5000)])
def test_calibration_stays_within_extreme_targets(epsilon, q, count):
    sigma = calibrate((steps(q, 0, count),), epsilon=epsilon, delta=1e-5, accountant="pld")
    spent = accounting.epsilon([steps(q, sigma, count)], 1e-5)
    assert spent <= epsilon
    assert spent > 0.99 * epsilon or sigma == pytest.approx(0.25, abs=1e-4)


def test_a_target_that_no_noise_reaches_is_refused():
    with pytest.raises(InputError, match=r"Raise privacy\.epsilon"):
        calibrate((steps(1, 0, 1),), epsilon=1e-4, delta=1e-9, accountant="rdp")


def test_stages_take_their_shares_and_together_the_whole_budget():
    stages = [Stage((steps(1, 0, 3),), 1), Stage((steps(0.2, 0, 20),), 3)]
    first, second = calibrate_stages(stages, epsilon=2, delta=1e-5, accountant="pld")
    whole = accounting.gaussian_mu_squared(2, 1e-5)
    assert accounting.mu_squared([first]) == pytest.approx(whole / 4, rel=1e-3)
    assert 1.998 < accounting.epsilon([first, second], 1e-5) <= 2


@given(st.floats(0, 1000))
def test_epsilon_is_rounded_up(value):
    assert value <= accounting.round_up(value) < value + 1.01e-4


def test_delta_defaults_to_a_tenth_of_one_over_n_at_most():
    assert (default_delta(50), default_delta(1_000_000)) == (1e-5, 1e-7)


@pytest.mark.parametrize("delta", [0.5, 1e-5, 1e-30])
@pytest.mark.parametrize("epsilon", [1e-4, 0.1, 3, 1000])
def test_the_gaussian_curve_is_dp_accountings(epsilon, delta):
    import dp_accounting

    mu_squared = losses.gaussian_mu_squared(epsilon, delta)
    sigma = dp_accounting.get_sigma_gaussian(epsilon, delta)
    assert mu_squared == pytest.approx(sigma**-2, rel=1e-7)
    assert losses.gaussian_epsilon(mu_squared, delta) == pytest.approx(epsilon, rel=1e-7)
