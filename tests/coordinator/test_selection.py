import json
from collections import Counter

import numpy as np
import pytest

import fedml_ops
from fedml_ops.common.errors import InputError, RefusedError
from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.coordinator import selection
from fedml_ops.privacy.accounting import plan_epsilon
from fedml_ops.site.ledger import Booking, DataIdentity, Ledger
from fedml_ops.tracking.privacy_record import PrivacyRecord
from tests.privacy.releases import plan, steps

SIZES = {f"s{i}": 100 * (i + 1) for i in range(8)}


@pytest.fixture
def recipe(pipeline):
    def build(kind):
        keys = {"rounds": 24, "head_rounds": 16, "site_fraction": 0.25, "site_selection": kind}
        return fedml_ops.dry_run(pipeline | {"training": keys}).recipe

    return build


def teams(schedule):
    return [[name for name in schedule if round in schedule[name]] for round in range(1, 25)]


def test_balancing_by_size_evens_the_rounds_and_the_turns(recipe):
    balanced, drawn = (selection.schedule(recipe(kind), SIZES) for kind in ("size", "random"))

    def spread(schedule):
        return np.std([sum(SIZES[name] for name in team) for team in teams(schedule)])

    assert {len(team) for team in teams(balanced)} == {2}
    assert {len(rounds) for rounds in balanced.values()} == {6}
    assert spread(balanced) < spread(drawn) / 3


def test_balancing_by_labels_mixes_each_round_and_keeps_each_phases_turns(recipe):
    recipe = recipe("labels")
    planned = selection.schedule(recipe, SIZES)
    left = {name for team in teams(planned)[:2] for name in team}
    histograms = {name: [100, -3] if name in left else [-2, 100] for name in SIZES}
    moved = selection.by_labels(recipe, planned, histograms)
    assert sum(len(left & set(team)) == 1 for team in teams(moved)) >= 22
    for name in SIZES:
        turns = (Counter(map(recipe.phase_index, s[name])) for s in (planned, moved))
        assert next(turns) == next(turns)


def test_a_reservation_moves_releases_but_never_adds_or_repeats_one():
    first = steps(1, 5, 1)
    later = first.model_copy(update={"round": 2})
    reservation = Ledger(None).reserve(
        Booking(DataIdentity("a"), plan((first,)), "run", "run", "ward")
    )
    for releases in ((first, later), (steps(1, 4, 1),)):
        with pytest.raises(RefusedError, match="keeps the number"):
            reservation.reschedule(plan(releases))
    reservation.reschedule(plan((later,)))
    assert reservation.charge(0) == later
    with pytest.raises(RefusedError, match="before the first round"):
        reservation.reschedule(plan((first,)))


@pytest.mark.exhaustive(routine=["truncated-pld-add_remove"])
@pytest.mark.parametrize(
    ("sampler", "accountant", "adjacency"),
    [("fixed", "fsrdp", "replace_one"), ("truncated", "pld", "add_remove")],
)
def test_a_run_keeps_each_sites_own_settings(pipeline, client, sampler, accountant, adjacency):
    overrides = {
        "data.partition.sites": 4,
        "training": {"rounds": 2, "head_rounds": 0, "local_steps": 2, "batch_size": 12},
        "training.sampler": sampler,
        "training.site_selection": "labels",
        "training.site_fraction": 0.5,
        "privacy": {"epsilon": 4, "accountant": accountant, "adjacency": adjacency},
        "per_site": {
            "site-1": {"epsilon": 1, "delta": 1e-4, "batch_size": 5},
            "site-2": {"batch_size": "full"},
        },
    }
    result = fedml_ops.run(pipeline, overrides=overrides)

    def artifact(name):
        with open(client.download_artifacts(result.run_id, name), "rb") as file:  # noqa: PTH123
            return file.read()

    record = PrivacyRecord.model_validate_json(artifact("privacy.json"))
    plans = {name: signed.read().charged_plan for name, signed in record.sites.items()}
    own, full, usual = (plans[f"site-{i}"].of_kind("gradient")[0] for i in (1, 2, 3))
    assert (own.sampler, full.sampler, usual.sampler) == (sampler, "full", sampler)
    units = [plans[name].size.train for name in ("site-1", "site-3")]
    assert [own.sampling_rate * units[0], usual.sampling_rate * units[1]] == pytest.approx([5, 12])
    assert [plan_epsilon(p) for p in plans.values()] == pytest.approx([1, 4, 4, 4], abs=0.01)
    assert [p.delta for p in plans.values()] == [1e-4, 1e-5, 1e-5, 1e-5]
    assert (result.delta, {p.adjacency for p in plans.values()}) == (1e-4, {adjacency})

    histograms = json.loads(artifact("label_histogram.json"))["sites"]
    for name, site in plans.items():
        (charged,) = site.of_kind("histogram")
        assert histograms[name]["noise"] == charged.deviation > 0
        assert not all(count.is_integer() for count in histograms[name]["values"])
    for name in ("label_distribution", "class_coverage"):
        assert artifact(f"plots/{name}.png").startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"training.sampler": "fixed", "privacy.accountant": "rdp"}, "use pld or fsrdp"),
        ({"training.sampler": "truncated", "privacy.accountant": "rdp"}, "no analysis"),
        ({"privacy.accountant": "fsrdp"}, "use pld or rdp"),
        ({"training.sampler": "shuffle"}, "training.sampler"),
        ({"training.sampler": "fixed", "data.round_sizes_to": 10}, "exact size"),
        ({"training.max_batch_size": 10}, "sampler: truncated"),
        ({"training.site_selection": "size"}, "site_fraction below 1"),
    ],
)
def test_what_has_no_analysis_cannot_be_configured(pipeline, overrides, message):
    with pytest.raises(InputError, match=message):
        load_pipeline(pipeline, overrides)


def test_settings_for_an_unknown_site_are_refused(pipeline):
    with pytest.raises(InputError, match=r"no site 'site1'\. Did you mean site-1"):
        fedml_ops.dry_run(pipeline | {"per_site": {"site1": {"epsilon": 1}}})
