"""A budget follows the protected unit, and every total comes from one function."""

import json

import pytest
from typer.testing import CliRunner

import fedml_ops
from fedml_ops import InputError, RefusedError
from fedml_ops.cli import app
from fedml_ops.protocol.release import Charge, SitePlan
from tests.support import note_rows, write_notes, write_rows, write_yaml

GUARANTEE = {"total_epsilon": 8, "require_budget": True}


@pytest.fixture
def pipeline(pipeline):
    pipeline["model"]["rank"] = 0
    return pipeline | {"training": {"rounds": 1, "local_steps": 2}, "privacy": {"epsilon": 1}}


@pytest.fixture
def extract(pipeline, tmp_path):
    """A pipeline file on new notes about the patients with these ids."""

    def write(number, ids, column="patient", **data):
        rows = [(id, *row[1:]) for id, row in zip(ids, note_rows(len(ids), number), strict=True)]
        file = write_rows(tmp_path / f"extract-{number}.csv", rows, (column, "note", "acuity"))
        data = pipeline["data"] | {"files": str(file), "group": column} | data
        return write_yaml(tmp_path / f"extract-{number}.yaml", pipeline | {"data": data})

    return write


def at_sites(pipeline, tmp_path, seeds, **data):
    sites = {name: str(write_notes(tmp_path / f"{name}.csv", 60, s)) for name, s in seeds.items()}
    own = {key: pipeline["data"][key] for key in ("text", "label", "labels", "group")}
    return pipeline | {"data": own | {"sites": sites} | data}


def patients(form="MRN-{:04}", numbers=range(60)):
    return [form.format(number) for number in numbers]


def test_a_spent_budget_binds_every_later_extract_of_its_patients(bench, extract):
    first = extract(1, patients())
    fedml_ops.set_budget(first, epsilon=1)
    fedml_ops.run(first)
    for later in (
        extract(2, patients()),
        extract(3, patients(), column="Person ID"),
        extract(4, patients(" mrn-{:04} ")),
        extract(5, patients("MRN{}")),
        extract(6, patients(numbers=range(59, 500))),
    ):
        with pytest.raises(RefusedError, match="lifetime budget of ε = 1"):
            fedml_ops.dry_run(later, overrides={"name": "another study"})
    assert fedml_ops.dry_run(extract(8, patients(numbers=range(60, 120)), id="other")).epsilon <= 1


def test_three_extracts_of_the_same_patients_are_certified_at_their_sum(bench, extract):
    runs = [fedml_ops.run(extract(number, patients())) for number in (1, 2, 3)]
    total = bench.register(runs[-1].run_id, dry_run=True).certificate.total
    assert total.epsilon == runs[-1].total.epsilon == pytest.approx(1.83, abs=0.01)
    assert len(fedml_ops.budget()) == 1


def test_an_account_of_single_records_learns_whose_they_were(bench, extract):
    grouped = extract(1, patients())
    fedml_ops.run(grouped, overrides={"data.group": "none"})
    fedml_ops.run(grouped)
    total = fedml_ops.run(extract(2, patients())).total
    assert len(fedml_ops.budget()) == 1
    assert total.epsilon > 1.83
    assert "different units" in total.reason


@pytest.mark.parametrize("ids", [["MRN-7", "mrn 7"], ["943 476", "943476"]])
def test_two_spellings_of_one_id_do_not_make_two_units(extract, ids):
    with pytest.raises(InputError, match="spell them alike"):
        fedml_ops.check(extract(1, [*patients("p{}"), *ids]))


def test_a_site_without_a_budget_is_named_before_spending_and_everywhere_after(
    bench, pipeline, tmp_path
):
    three = {"north": 1, "south": 2, "east": 3}
    fedml_ops.set_budget(
        write_yaml(tmp_path / "three.yaml", at_sites(pipeline, tmp_path, three)), epsilon=8
    )
    four = write_yaml(tmp_path / "four.yaml", at_sites(pipeline, tmp_path, three | {"west": 4}))
    printed = CliRunner().invoke(app, ["run", str(four), "--dry-run"]).output
    assert "guaranteed" not in printed
    assert "an estimate: for site 'west', no budget was set beforehand" in printed
    assert "account 'west', which has no budget" in printed

    planned, result = fedml_ops.dry_run(four).total, fedml_ops.run(four)
    shown = json.loads(CliRunner().invoke(app, ["budget", "show", str(four), "--json"]).output)
    logged = bench.client.get_run(result.run_id).data
    assert planned == result.total == bench.register(dry_run=True).certificate.total
    assert (shown["total"]["epsilon"], shown["total"]["certified"]) == (planned.epsilon, False)
    assert logged.metrics["total_epsilon"] == planned.epsilon
    assert logged.tags["fedml_ops.total_epsilon_is"] == "estimate"

    fedml_ops.set_budget(four, epsilon=8)
    reason = bench.refusal(limits=GUARANTEE)
    assert "has none" not in reason
    assert "releases were made before the budget applied" in reason


def test_patients_at_two_sites_are_refused_unless_their_ids_are_local(bench, pipeline, tmp_path):
    two = at_sites(pipeline, tmp_path, {"north": 1, "south": 2}, group="patient")
    south = tmp_path / "south.csv"
    south.write_text(south.read_text().replace("p2-7,", "P1-07,"))
    with pytest.raises(InputError, match=r"hold the same patient, 'p1-7'.*data\.local_ids"):
        fedml_ops.run(two)
    assert fedml_ops.budget() == []

    result = fedml_ops.run(two, overrides={"data.local_ids": True})
    assert result.total.epsilon == result.epsilon
    assert len(fedml_ops.budget()) == 2


def test_sites_that_hold_the_same_records_must_declare_it(bench, pipeline, tmp_path):
    twins = at_sites(pipeline, tmp_path, {"north": 1, "south": 1})
    with pytest.raises(InputError, match=r"60 of 60 records.*privacy\.sites_per_person"):
        fedml_ops.run(twins)
    result = fedml_ops.run(twins, overrides={"privacy.sites_per_person": 2})
    assert bench.register(dry_run=True).certificate.sites_per_person == 2
    assert result.total.epsilon == pytest.approx(1, abs=0.01)


def test_a_new_validation_share_costs_each_run_its_dearer_side(bench):
    bench.run()
    total = fedml_ops.run(bench.pipeline, overrides={"data.validation": 0.3}).total
    assert total.epsilon == pytest.approx(1.47, abs=0.01)
    assert bench.register(dry_run=True).certificate.total == total


def test_no_meaning_hides_in_an_accounts_name(bench, tmp_path):
    bench.register(bench.run({"data.id": "synthetic-0123abcd"}))
    other = {
        "data.id": "synthetic-4567abcd",
        "data.files": str(write_notes(tmp_path / "b.csv", 99, 5)),
    }
    assert "has other data" in bench.register(bench.run(other), dry_run=True).decision


def test_pricing_a_run_reads_each_earlier_reservation_once(bench, monkeypatch):
    bench.run(sites := {"data.partition.sites": 12})
    parse, parsed = SitePlan.model_validate_json, []
    monkeypatch.setattr(SitePlan, "model_validate_json", lambda s: parsed.append(s) or parse(s))
    prices = []
    monkeypatch.setattr(
        "fedml_ops.protocol.charges.Charge", lambda *a, **k: prices.append(1) or Charge(*a, **k)
    )
    fedml_ops.dry_run(bench.pipeline, overrides=sites)
    assert len(parsed) <= 12
    assert len(prices) <= 3 * 12


def test_a_sites_account_lasts_through_an_extract_of_new_patients(bench, pipeline, tmp_path):
    first = at_sites(pipeline, tmp_path, {"north": 1, "south": 2}, group="patient")
    fedml_ops.set_budget(first, epsilon=8)
    fedml_ops.run(first)
    second = at_sites(pipeline, tmp_path, {"north": 3, "south": 4}, group="patient")
    assert "`data.id: {south: NAME}`" in "".join(fedml_ops.dry_run(second).warnings)
    assert fedml_ops.run(second).total.certified
    assert [(s.account, len(s.runs)) for s in fedml_ops.budget()] == [("north", 2), ("south", 2)]
    with pytest.raises(InputError, match="id names 'west'"):
        fedml_ops.dry_run(second, overrides={"data.id": {"west": "north"}})


def test_a_budget_for_patients_refuses_records_as_units_and_not_a_renamed_column(bench, extract):
    fedml_ops.set_budget(first := extract(1, patients()), epsilon=8)
    run = fedml_ops.run(first)
    with pytest.raises(RefusedError, match=r"Set data\.group: patient"):
        fedml_ops.dry_run(first, overrides={"data.group": "none"})
    fedml_ops.run(extract(2, patients(), column="MRN"))
    limits = GUARANTEE | {"unit": "group:patient"}
    assert bench.register(run.run_id, limits=limits, dry_run=True).certificate.total.certified
