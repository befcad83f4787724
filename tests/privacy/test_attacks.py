import pytest

from fedml_ops.privacy import accounting, attacks
from fedml_ops.privacy.attacks import TradeOff
from tests.privacy.releases import plan, steps
from tests.support import reference


def trade_off(releases):
    return TradeOff.of_plans([plan(tuple(releases))])


def test_bounds_match_the_reference_table():
    table = reference("attack_bounds.csv")
    assert len(table) == 15
    for row in table:
        if row["mechanism"] == "any":
            curve = TradeOff.of_guarantee(float(row["epsilon"]), float(row["delta"]))
        else:
            release = steps(float(row["q"]), float(row["sigma"]), int(row["steps"]))
            curve = trade_off([release])
        assert curve.advantage == pytest.approx(float(row["max_advantage"]), abs=2e-4), row
        for rate in (0.001, 0.01, 0.1):
            expected = float(row[f"bound_at_{rate}"])
            assert curve.true_positive_rate(rate) == pytest.approx(expected, 1e-3, 1e-5), row


@pytest.mark.parametrize(
    ("mu", "epsilon"),
    [
        (attacks.mu_for_advantage(0.1), 0.932),
        (attacks.mu_for_rates(true_positive_rate=0.05, false_positive_rate=0.01), 2.823),
        (attacks.mu_for_rates(true_positive_rate=0.1, false_positive_rate=1e-4), 12.79),
    ],
)
def test_goals_become_epsilon(mu, epsilon):
    assert accounting.gaussian_epsilon(mu**2, 1e-5) == pytest.approx(epsilon, rel=1e-3)


def test_plans_are_as_exposed_as_their_most_exposed_side():
    quiet, loud = steps(1, 8, 1), steps(1, 2, 1, kind="metrics")
    curve = TradeOff.of_plans([plan((quiet,)), plan((quiet, loud))])
    assert curve.advantage == trade_off([loud]).advantage


def test_no_noise_bounds_nothing_and_no_release_reveals_nothing():
    for curve in (trade_off([steps(1, 0, 1)]), TradeOff.of_guarantee(float("inf"), 0)):
        assert (curve.advantage, curve.true_positive_rate(0.01)) == (1, 1)
    nothing = trade_off([])
    assert (nothing.advantage, nothing.true_positive_rate(0.01)) == (0, pytest.approx(0.01))
