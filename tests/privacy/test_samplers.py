import math
from functools import cache

import numpy as np
import pytest
from dp_accounting import NeighboringRelation
from dp_accounting.pld import privacy_loss_distribution as pld
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats
from scipy.optimize import brentq

from fedml_ops.privacy import accounting, losses, renyi
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.calibration import calibrate
from fedml_ops.privacy.noise import Mechanism, Randomness
from fedml_ops.privacy.pairs import worst_case
from fedml_ops.protocol.release import Charge, Release, SitePlan, SiteSize
from tests.support import reference

SAMPLERS = ["poisson", "truncated", "fixed"]
ADJACENCIES = ["add_remove", "replace_one"]
FLIP_ORDERS = tuple(1 + np.logspace(-1, 1.5, 500))


def release(sampler, adjacency="add_remove", *, n=10_000, batch=200, cap=None, sigma=0, steps=1):
    sizes = {"fixed": batch, "truncated": cap or math.ceil(1.3 * batch)}
    return Release(
        kind="gradient",
        round=1,
        steps=steps,
        sampler=sampler,
        sampling_rate=1 if sampler == "full" else batch / n,
        sigma=sigma,
        clip=1,
        adjacency=adjacency,
        **({"units": n, "max_batch": sizes[sampler]} if sampler in sizes else {}),
    )


def test_epsilon_matches_the_reference_table():
    table = [
        row
        for row in reference("epsilon.csv")
        if row["sampler"] == "fixed" or row["adjacency"] == "replace_one"
    ]
    assert len(table) == 5
    for row in table:
        sizes = {"batch": round(10_000 * float(row["q"])), "steps": int(row["steps"])}
        releases = [release(row["sampler"], row["adjacency"], sigma=float(row["sigma"]), **sizes)]
        delta, birrell = float(row["delta"]), row["epsilon_birrell_replace_one"]
        orders = FLIP_ORDERS if birrell else renyi.ORDERS
        by_renyi = renyi.to_epsilon(renyi.taylor_divergence(releases, orders), delta, orders)
        assert by_renyi == pytest.approx(float(birrell or row["epsilon_rdp_orders_to_1024"]), 1e-5)
        assert accounting.epsilon(releases, delta) == pytest.approx(float(row["epsilon_pld"]), 1e-3)


@pytest.mark.parametrize(
    ("column", "sampler", "adjacency", "accountant"),
    [
        ("poisson_addremove_pld", "poisson", "add_remove", "pld"),
        ("poisson_addremove_rdp", "poisson", "add_remove", "rdp"),
        ("fixed_addremove_pld", "fixed", "add_remove", "pld"),
        ("fixed_addremove_rdp", "fixed", "add_remove", "fsrdp"),
        ("fixed_replace_pld", "fixed", "replace_one", "pld"),
        ("fixed_replace_fsrdp", "fixed", "replace_one", "fsrdp"),
        ("poisson_replace_pld", "poisson", "replace_one", "pld"),
    ],
)
def test_sigma_matches_the_reference_table(column, sampler, adjacency, accountant):
    table = reference("fixed_size.csv")
    assert len(table) == 6
    for row in table:
        sizes = {key: int(row[key]) for key in ("n", "batch", "steps")}
        target = {key: float(row[key]) for key in ("epsilon", "delta")}
        found = calibrate((release(sampler, adjacency, **sizes),), accountant=accountant, **target)
        assert found == pytest.approx(float(row[f"sigma_{column}"]), rel=2e-3), row


def test_every_noise_level_of_flip_is_reproduced():
    @cache
    def least_sigma(sampler, n, epsilon):
        def excess(sigma):
            step = release(sampler, "replace_one", n=n, batch=550, sigma=sigma)
            rho = renyi.taylor_divergence([step], FLIP_ORDERS) * 20 * n / 550
            return 1 - epsilon / renyi.to_epsilon(rho, 1 / n, FLIP_ORDERS)

        return brentq(excess, 0.5, 10, xtol=1e-4)

    samplers = {"rdp": "poisson", "fsrdp": "fixed"}
    errors = [
        least_sigma(samplers[row["accountant"]], int(row["n"]), float(row["epsilon"]))
        - float(row["sigma"])
        for row in reference("flip_noise.csv")
    ]
    assert len(errors) == 192
    assert np.abs(errors).max() < 0.01


@pytest.mark.parametrize(
    ("sampler", "accountant"), [("truncated", "pld"), ("fixed", "pld"), ("fixed", "fsrdp")]
)
@settings(max_examples=8)
@given(st.sampled_from(ADJACENCIES), st.integers(500, 5000), st.floats(2, 8), st.integers(1, 20))
def test_epsilon_is_monotone(sampler, accountant, adjacency, batch, sigma, steps):
    def cost(**changed):
        sizes = {"batch": batch, "sigma": sigma, "steps": steps} | changed
        return accounting.epsilon([release(sampler, adjacency, **sizes)], 1e-5, accountant)

    assert cost(sigma=1.2 * sigma) < cost() < min(cost(steps=2 * steps), cost(batch=batch + 500))


def test_a_cap_on_poisson_batches_costs_almost_no_noise():
    capped = (release("truncated", cap=260, steps=500),)
    sigma = calibrate(capped, epsilon=3, delta=1e-5, accountant="pld")
    assert sigma == pytest.approx(0.971, abs=1e-3)


@pytest.mark.parametrize(
    ("adjacency", "relation"),
    [
        ("add_remove", NeighboringRelation.ADD_OR_REMOVE_ONE),
        ("replace_one", NeighboringRelation.REPLACE_ONE),
    ],
)
def test_truncation_agrees_with_dp_accounting(adjacency, relation):
    theirs = pld.from_truncated_subsampled_gaussian_mechanism(
        500, 0.1, 55, 2.0, value_discretization_interval=1e-3, neighboring_relation=relation
    )
    ours = release("truncated", adjacency, n=500, batch=50, cap=55, sigma=2, steps=20)
    expected = theirs.self_compose(20).get_epsilon_for_delta(1e-5)
    assert accounting.epsilon([ours], 1e-5) == pytest.approx(expected, rel=1e-3)


@given(batch=st.integers(1, 1000), sigma=st.floats(0.4, 10), replaces=st.booleans())
def test_a_poisson_steps_profile_is_that_of_dp_accounting_in_both_orders(batch, sigma, replaces):
    step = release("poisson", ADJACENCIES[replaces], n=1000, batch=batch, sigma=sigma)
    relations = NeighboringRelation.ADD_OR_REMOVE_ONE, NeighboringRelation.REPLACE_ONE
    theirs = pld.from_gaussian_mechanism(
        sigma,
        sampling_prob=step.sampling_rate,
        value_discretization_interval=0.02,
        neighboring_relation=relations[replaces],
    )
    ours, epsilons = losses._step(worst_case(step), 0.02), np.linspace(-3, 8, 200)
    for order in ("_pmf_remove", "_pmf_add"):
        found, expected = (
            getattr(d, order).get_delta_for_epsilon(epsilons) for d in (ours, theirs)
        )
        assert found == pytest.approx(expected, rel=1e-6, abs=1e-12)


@pytest.mark.parametrize("adjacency", ADJACENCIES)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_filters_divergence_is_that_of_the_privacy_profile(sampler, adjacency):
    """E[e^((α−1)L)] = α(α−1) ∫ e^((α−1)ε) δ(ε) dε ties the two computations together."""
    step = release(sampler, adjacency, n=200, batch=40, cap=45, sigma=3)
    epsilons = np.linspace(-4, 4, 16_001)
    removal = losses.compose(losses.distinct_steps([step]), 1)._pmf_remove
    above_identity = removal.get_delta_for_epsilon(epsilons) - np.maximum(0, -np.expm1(epsilons))
    for order in (1.5, 2.0, 3.9):
        area = integrate.trapezoid(np.exp((order - 1) * epsilons) * above_identity, epsilons)
        expected = math.log1p(order * (order - 1) * area) / (order - 1)
        assert renyi.divergence([step], (order,))[0] == pytest.approx(expected, rel=2e-3)


@given(
    sampler=st.sampled_from(["full", *SAMPLERS]),
    batch=st.integers(1, 990),
    sigma=st.floats(0.5, 20),
)
def test_a_replace_one_price_also_pays_for_add_remove(sampler, batch, sigma):
    orders = (1.1, 2.0, 3.9, 17.8, 64.0)
    low, high = (release(sampler, a, n=1000, batch=batch, sigma=sigma) for a in ADJACENCIES)
    charged = renyi.divergence([high], orders)
    assert (renyi.divergence([low], orders) <= charged * (1 + 1e-9)).all()
    assert (
        renyi.divergence([low], orders) <= renyi.taylor_divergence([high], orders) * (1 + 1e-9)
    ).all()


def test_a_budget_charges_each_run_for_its_own_sampler_and_adjacency():
    budget = Budget.of(8, 1e-5)

    def used(*releases):
        return budget.used([Charge(str(i), "ward", "", (r,)) for i, r in enumerate(releases)])

    poisson, fixed = (release(name, sigma=2, steps=500) for name in ("poisson", "fixed"))
    full, replaced = (release("full", adjacency, sigma=4) for adjacency in ADJACENCIES)
    often_cut = release("truncated", cap=200, sigma=2, steps=500)
    assert used(fixed) == pytest.approx(used(release("poisson", sigma=1, steps=500)))
    assert used(replaced) == pytest.approx(4 * used(full))
    assert used(often_cut) > 3 * used(poisson)
    assert used(poisson, replaced, fixed) == pytest.approx(
        sum(map(used, (poisson, replaced, fixed)))
    )


def batches(step, count):
    mechanism, drawn = Mechanism(step.model_copy(update={"steps": count}), Randomness()), []
    for _ in range(count):
        mechanism.step(step.units, lambda units, clip: drawn.append(units) or np.zeros(1))
    return drawn


def test_fixed_batches_are_uniform_subsets_drawn_afresh():
    drawn = [tuple(batch) for batch in batches(release("fixed", n=6, batch=3, sigma=1), 4000)]
    assert all(len(set(batch)) == 3 for batch in drawn)
    counts = np.unique(drawn, axis=0, return_counts=True)[1]
    assert len(counts) == 20
    assert stats.chisquare(counts).pvalue > 1e-7


def test_truncated_batches_are_poisson_batches_cut_at_random():
    drawn = batches(release("truncated", n=20, batch=10, cap=11, sigma=1), 4000)
    sizes = np.array([len(batch) for batch in drawn])
    assert sizes.max() == 11
    assert (sizes == 11).mean() == pytest.approx(stats.binom.sf(10, 20, 0.5), abs=0.045)
    assert stats.chisquare(np.bincount(np.concatenate(drawn))).pvalue > 1e-7


def test_a_truncated_batch_is_not_drawn_from_more_units_than_were_priced():
    mechanism = Mechanism(release("truncated", sigma=1), Randomness())
    with pytest.raises(RuntimeError, match="more units"):
        mechanism.step(mechanism.release.units + 1, lambda units, clip: np.zeros(1))


@pytest.mark.parametrize(
    ("sampler", "change"),
    [
        ("fixed", {"sampling_rate": 0.01}),
        ("truncated", {"max_batch": None}),
        ("poisson", {"max_batch": 260}),
    ],
)
def test_a_release_cannot_describe_one_sampler_and_run_another(sampler, change):
    with pytest.raises(ValueError, match=f"a {sampler} batch"):
        Release(**release(sampler).model_dump() | change)


@pytest.mark.parametrize(
    ("accountant", "reused", "message"),
    [("rdp", "add_remove", "no analysis"), ("pld", "replace_one", "one adjacency")],
)
def test_a_plan_has_one_analysis(accountant, reused, message):
    with pytest.raises(ValueError, match=message):
        SitePlan(
            site="ward",
            size=SiteSize(train=10_000, validation=0),
            unit="record",
            validation_share=0,
            delta=1e-5,
            accountant=accountant,
            releases=(release("fixed", sigma=2),),
            reused=(release("full", reused, sigma=9),),
        )
