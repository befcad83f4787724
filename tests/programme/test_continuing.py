"""`model.start_from`, and the lineage that it leaves."""

import shutil
from itertools import chain

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian, get_sigma_gaussian
from dp_accounting.pld import PLDAccountant

import fedml_ops
from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.model import head
from fedml_ops.model.adapter import adapter_weights
from fedml_ops.protocol.reports import SignedModel
from fedml_ops.registry.trained import open_model
from fedml_ops.runs.preparation import prepare
from fedml_ops.runs.sites import local_sites
from tests.bench import Bench
from tests.support import SIGNS, Follower, interrupt

TWICE = get_epsilon_gaussian(get_sigma_gaussian(2, 1e-5) / 2**0.5, 1e-5)


def prepared(pipeline, overrides=None):
    loaded = load_pipeline(pipeline, overrides)
    return prepare(loaded, local_sites(loaded))


@pytest.mark.exhaustive(routine=["centred"])
@pytest.mark.parametrize("kind", ["centred", "stock"])
def test_a_child_keeps_the_weights_and_adds_lora_labels_and_sites(kind, consortium):
    two = ("critical", "normal")
    first = consortium.pipeline({"north": [consortium.extract(range(80), two)]}, labels=two)
    first["model"] = {"name": str(consortium.model), "head": kind, "rank": 2 * (kind == "stock")}
    parent = fedml_ops.run(first)
    old = adapter_weights(open_model(parent).adapter)

    second = consortium.pipeline({"north": range(100, 180), "west": range(200, 280)}, parent.run_id)
    start = prepared(second, {"model.rank": 2})
    rows = head.WEIGHT if kind == "centred" else "base_model.model.classifier.weight"
    assert np.array_equal(start.weights[rows][[2, 0]], old[rows])
    assert all(
        np.array_equal(start.weights[n], old[n])
        for n in old
        if "centre" in n or (kind == "stock" and "lora" in n)
    )
    assert not start.plan.recipe.centre_radii

    child = fedml_ops.run(second, overrides={"model.rank": 2})
    third = consortium.pipeline({"west": range(300, 380)}, f"runs:/{child.run_id}")
    assert fedml_ops.run(third, overrides={"training.metric": "macro_f1"}).labels == tuple(SIGNS)
    for overrides, message in (
        ({"model.rank": 4}, "model.rank is 4, but model.start_from has 2"),
        ({"model.layers": 1}, "must include all"),
        ({"data.labels": [*SIGNS, "x"], "task": "multilabel"}, "has `task: classify`"),
    ):
        with pytest.raises(fedml_ops.InputError, match=message):
            fedml_ops.dry_run(third, overrides=overrides)
    with pytest.raises(fedml_ops.InputError, match="has the label 'warning'"):
        fedml_ops.dry_run(first, overrides={"model": {"start_from": child.run_id}})


def test_a_child_pays_for_its_parent_wherever_a_unit_may_be_in_both(
    consortium, tmp_path, monkeypatch
):
    parent = fedml_ops.run(consortium.pipeline({"north": range(80)}))
    consortium.register(parent)
    fedml_ops.export("triage", tmp_path / "out", form="merged")

    def cost(sites, epsilon=2, **data):
        plan = fedml_ops.dry_run(consortium.pipeline(sites, str(tmp_path / "out"), epsilon, **data))
        return {name: pytest.approx(site.epsilon, abs=2e-3) for name, site in plan.sites.items()}

    assert cost({"south": range(79, 160), "north": range(200, 280)}) == {"south": 2, "north": TWICE}
    assert cost({"south": range(79, 160)}, id="north") == {"south": TWICE}
    assert cost({"north": range(200, 280)}, epsilon=0.5, id="other") == {"north": 2}
    apart = consortium.pipeline({"north": range(200, 280)}, "triage", id="other")
    assert fedml_ops.dry_run(apart, overrides={"privacy.delta": 1e-7}).delta == 1e-5
    # A ledger that does not know the parent cannot tell.
    monkeypatch.setenv("FEDML_OPS_SITE_HOME", str(tmp_path / "elsewhere"))
    fedml_ops.declare_new_sites("north")
    assert cost({"north": range(200, 280), "new": range(300, 380)}) == {"north": TWICE, "new": 2}
    assert cost({"other": range(200, 280)}) == {"other": TWICE}

    payload = tmp_path / "out/data/classifier"
    copy = shutil.copytree(payload / "merged", tmp_path / "copy")
    for folder in (tmp_path / "out", payload / "merged", payload / "adapter", copy):
        with pytest.raises(fedml_ops.InputError, match="would shed its ε"):
            fedml_ops.dry_run(
                consortium.pipeline({"north": range(80)}), overrides={"model.name": str(folder)}
            )


def test_stand_in_data_costs_a_child_nothing_and_a_run_without_noise_everything(consortium):
    exact = {"overrides": {"privacy": "off"}, "allow_non_private": True}
    public = fedml_ops.run(consortium.pipeline({"a": range(500, 560)}, public=True), **exact)
    child = fedml_ops.run(consortium.pipeline({"north": range(80)}, public.run_id))
    assert consortium.register(child).certificate.epsilon == pytest.approx(2, abs=1e-3)

    naked = fedml_ops.run(consortium.pipeline({"south": range(100, 180)}), **exact)
    pipeline = consortium.pipeline({"west": range(200, 280)}, naked.run_id)
    assert fedml_ops.dry_run(pipeline).epsilon == np.inf
    with pytest.raises(fedml_ops.RefusedError, match=r"of its ancestor \w+, it is not private"):
        fedml_ops.dry_run(pipeline, policy={"epsilon": 8, "delta": 1e-5})


def test_a_site_refuses_a_parent_that_is_not_as_signed(consortium):
    parent = fedml_ops.run(consortium.pipeline({"north": range(80)}))
    pipeline = consortium.pipeline({"north": range(80)}, parent.run_id)

    run = prepared(pipeline)
    name = "0/head.safetensors"
    sent = run.coordinator.session._requests["north"].arrays
    sent[name] = sent[name][::-1]
    with pytest.raises(fedml_ops.RefusedError, match="not the one that its sites signed"):
        run.coordinator.open("swapped")

    run = prepared(pipeline)
    report = run.coordinator.lineage[0].sites["north"].report
    report["plan"]["releases"][-2]["sigma"] *= 2
    Bench.sign_again(signed := {"north": run.coordinator.lineage[0].sites["north"].model_dump()})
    cheaper = SignedModel(run_id=parent.run_id, round=parent.round, sites=signed)
    run.coordinator.session._terms["lineage"] = (cheaper,)
    with pytest.raises(fedml_ops.RefusedError, match="the ledger has other releases"):
        run.coordinator.open("cheaper")

    run = prepared(pipeline)
    run.coordinator.open("other weights")
    weights = run.weights | {head.WEIGHT: run.weights[head.WEIGHT] + 1}
    with pytest.raises(fedml_ops.RefusedError, match="not those of the parent"):
        next(run.coordinator.rounds(weights, run.engine.network))
    assert run.coordinator.session.close()["north"].read().charged == ()


def test_a_lineage_cannot_be_cut(consortium, client):
    runs, bench, champion = [], Bench(None, client), "models:/triage@champion"
    for _ in range(3):
        pipeline = consortium.pipeline({"north": range(80)}, champion if runs else None)
        pipeline["training"]["rounds"] = 2
        with interrupt(Follower, "on_round"):
            fedml_ops.run(pipeline, listener=(follower := Follower()))
        runs.append(fedml_ops.resume(follower.run_id))
        consortium.register(runs[-1], promote=True)
    events = chain(*fedml_ops.verify(champion).certificate.dp_events().values())
    rechecked = max(PLDAccountant().compose(event).get_epsilon(1e-5) for event in events)
    assert runs[2].epsilon == pytest.approx(rechecked, abs=2e-3)
    assert runs[2].parent == "models:/triage/2"
    assert runs[0].run_id in (bench.model(3) / "MODEL_CARD.md").read_text()

    def cheaper(certificate):
        certificate["lineage"][0]["sites"]["north"]["report"]["plan"]["releases"].pop()

    def signed_again(certificate):
        cheaper(certificate)
        bench.sign_again(certificate["lineage"][0]["sites"])

    file = bench.model(3) / "certificate.json"
    whole = file.read_text()
    for change, reason in (
        (lambda c: c.pop("lineage"), "lineage was cut"),
        (lambda c: c["lineage"].pop(0), "lineage was cut"),
        (lambda c: c["lineage"].pop(), "lineage was changed"),
        (lambda c: c["lineage"].reverse(), "lineage was cut"),
        (lambda c: c["lineage"][1].update(round=1 + c["lineage"][1]["round"] % 2), "was changed"),
        (cheaper, "signature does not fit"),
        (signed_again, "lineage was changed"),
        (lambda c: c.update(epsilon=2), "gives epsilon as 2"),
    ):
        bench.edit(file, change)
        with pytest.raises(fedml_ops.RefusedError, match=reason):
            fedml_ops.verify(champion)
        file.write_text(whole)


@pytest.mark.exhaustive
def test_a_search_continues_a_model_within_a_budget_for_each_unit(consortium):
    first = consortium.pipeline({"north": range(80)}, epsilon=3, spent_units="leave_out")
    fedml_ops.set_budget(first, epsilon=4)
    parent = fedml_ops.run(first).run_id
    pipeline = consortium.pipeline({"north": range(60, 140)}, parent, spent_units="leave_out")
    search = {"pipeline": pipeline, "trials": 2, "space": {"privacy.epsilon": [1.9, 2]}}
    found = fedml_ops.run_search(search | {"budget": {"epsilon": 3.5}, "sampler": "random"})
    assert [trial.state for trial in found.history] == ["finished"] * 2
    assert (found.spent.epsilon < 3.5, found.total.epsilon) == (True, 4)
