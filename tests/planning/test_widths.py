import math
import statistics

import numpy as np
import pytest

import fedml_ops
from fedml_ops.config.data import DataConfig
from fedml_ops.planning.widths import USABLE, USABLE_AT_A_SITE
from tests.support import write_notes


def width(scores, metric="accuracy"):
    return scores[metric].high - scores[metric].low


@pytest.fixture
def small(quick, tmp_path):
    """450 records at five sites."""
    quick["data"] |= {
        "files": [str(write_notes(tmp_path / "notes.csv", 450))],
        "partition": {"sites": 5},
    }
    return quick | {"training": {}, "privacy": {"epsilon": 3, "delta": 1e-5}}


@pytest.mark.exhaustive(routine=["1"])
@pytest.mark.parametrize("honest_sites", [1, 3])
def test_a_plan_gives_the_widths_that_the_run_then_has(quick, tmp_path, honest_sites):
    rng, path = np.random.default_rng(0), write_notes(tmp_path / "notes.csv", 3000)
    header, *lines = path.read_text().splitlines()
    labels = quick["data"]["labels"]
    noisy = (
        f"{x.rpartition(',')[0]},{rng.choice(labels)}" if rng.random() < 0.35 else x for x in lines
    )
    path.write_text("\n".join([header, *noisy]))
    quick["data"] |= {"partition": {"sites": 3}}
    quick["model"]["pool_layers"], quick["training"] = [0], {"rounds": 3, "aggregations": 4}
    quick["privacy"] |= {"epsilon": 2, "honest_sites": honest_sites}
    planned, run = fedml_ops.dry_run(quick).widths, fedml_ops.run(quick)
    first, _, last = run.rounds
    assert planned.overall["accuracy"] == pytest.approx(width(last.scores), rel=0.25)
    assert 0.7 < planned.overall["macro_f1"] / width(last.scores, "macro_f1") < 2
    assert planned.earlier_rounds == pytest.approx(width(first.scores), rel=0.3)
    at_sites = statistics.mean(width(site.scores) for site in last.sites.values())
    assert planned.sites["site-1"] == pytest.approx(at_sites, rel=0.25)

    pair = [run, fedml_ops.run(quick, overrides={"training.aggregations": 1})]
    evaluation = fedml_ops.evaluate(quick, pair)
    scored = evaluation.models[1].overall
    assert evaluation.widths.overall["accuracy"] == pytest.approx(width(scored.scores), rel=0.25)
    assert evaluation.widths.difference > 0.75 * (scored.difference.high - scored.difference.low)


@pytest.mark.parametrize(("units", "rounds"), [(20, 1), (90, 2), (5000, 10)])
def test_the_default_rounds_are_as_many_as_get_a_usable_score(units, rounds):
    plan = fedml_ops.plan({"records": [units] * 5, "epsilon": 3})
    assert (plan.rounds, plan.aggregations) == (rounds, 40)
    assert (plan.widths.earlier_rounds or 0) <= USABLE
    assert (max(plan.widths.sites.values()) <= USABLE_AT_A_SITE) == (rounds > 1)


@pytest.mark.parametrize(
    ("sizes", "classes", "share"),
    [
        ([30] * 5, 3, 0.2),
        ([90] * 5, 3, 0.3),
        ([400] * 20, 6, 0.2),
        ([2000] * 4, 6, 0.1),
        ([2000] * 4, 28, 0.2),
        ([20_000] * 4, 2, 0.05),
    ],
)
def test_the_default_validation_share_follows_from_the_sizes(sizes, classes, share):
    assert DataConfig(files="a.csv").for_sizes(sizes, classes).validation_share == share
    for stated in ({"validation": 0.2}, {"round_sizes_to": 50}):
        assert DataConfig(files="a.csv", **stated).for_sizes(sizes, classes).validation_share == 0.2


def test_a_small_cohort_is_told_what_would_help_and_by_how_much(small):
    plan = fedml_ops.dry_run(small, overrides={"privacy.epsilon": 1})
    scores, cohort = plan.warnings[-2:]
    assert f"interval will be {plan.widths.overall['accuracy']:.2f} wide" in scores
    shared = fedml_ops.dry_run(small, overrides={"privacy.epsilon": 1, "privacy.honest_sites": 4})
    assert (
        f"privacy.honest_sites: 4`) would make it {shared.widths.overall['accuracy']:.2f}."
        in scores
    )
    assert "450 units are few" in cohort
    assert fedml_ops.plan({"records": [2000] * 5, "epsilon": 3}).warnings == ()


def test_what_cannot_decide_anything_starts_only_with_a_flag(small, client):
    run = fedml_ops.run(small)
    assert [record.scores["accuracy"].is_known for record in run.rounds] == [True, True]
    search = {"pipeline": small, "trials": 4, "sampler": "random", "name": "small"}
    search |= {
        "budget": {"epsilon": 3, "final_share": 0.4},
        "space": {"privacy.epsilon": [0.005, 0.006]},
    }
    search["space"]["training.rounds"] = [1, 2]
    spent, noisy = fedml_ops.budget(), {"privacy.epsilon": 0.05}
    with pytest.raises(fedml_ops.RefusedError, match=r"(?s)--allow-inconclusive.*stand_in"):
        fedml_ops.run_search(search)
    with pytest.raises(fedml_ops.RefusedError, match=r"(?s)could not decide.*--allow-inconclusive"):
        fedml_ops.evaluate(small, run, overrides=noisy)
    assert "--allow-inconclusive" in fedml_ops.plan_search(search).warnings[-1]
    assert fedml_ops.budget() == spent
    assert fedml_ops.evaluate(small, run, overrides=noisy, allow_inconclusive=True).run_id

    result = fedml_ops.run_search(search, allow_inconclusive=True)
    assert (result.recommended, result.final, result.spent.epsilon < 0.5) == (None, None, True)
    assert "no trial is recommended" in result.warning
    assert result.to_frame()["accuracy"].isna().all()
    logged = client.get_run(result.history[0].run_id).data.metrics
    assert all(
        math.isnan(logged[key]) for key in ("accuracy", "site/site-1/accuracy", "trial/accuracy")
    )
    assert logged.keys().isdisjoint({"chosen_accuracy", "baseline_majority"})
