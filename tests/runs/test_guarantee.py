"""The privacy rules, on whole runs."""

import csv
import hashlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedml_ops
from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.config.settings import Settings
from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import Message
from fedml_ops.runs.preparation import prepare
from fedml_ops.runs.sites import local_sites
from fedml_ops.site.ledger import Ledger
from fedml_ops.site.site import Site


@pytest.fixture
def wire(monkeypatch):
    """Every request and reply, with the number of charges that were durable as it left."""
    seen, handle = [], Site.handle

    def watched(site, request):
        reply = handle(site, request)
        histories = Ledger(Settings.load().ledger_location).histories()
        charges = sum(len(line.positions) for history in histories for line in history.entries)
        seen.append((request, reply, charges))
        return reply

    monkeypatch.setattr(Site, "handle", watched)
    return seen


def rewrite(path, change):
    with Path(path).open(newline="") as file:
        header, *rows = csv.reader(file)
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([header, *change(rows)])


def releases(wire):
    decoded = [(Message.decode(reply), len(reply), charges) for _, reply, charges in wire]
    return [row for row in decoded if isinstance(row[0].header, messages.Released)]


def test_each_release_is_charged_before_it_leaves_and_nothing_of_a_record_is_kept(
    pipeline, client, wire
):
    secret, file = "zebulon-quarrington", pipeline["data"]["files"][0]
    rewrite(file, lambda rows: [(secret + p, f"{secret} {n}", a) for p, n, a in rows])
    result = fedml_ops.run(pipeline, overrides={"data.group": "patient"})

    sent = releases(wire)
    assert [charges for _, _, charges in sent] == list(range(1, len(sent) + 1))
    names = {name for message, _, _ in sent for name in message.arrays}
    assert names == {"shift", "update", "seconds", "counts", "latency", "memory"}
    before_closing = wire[: -len(result.sites)]
    assert result.bytes == sum(len(request) + len(reply) for request, reply, _ in before_closing)
    stored = [path for path in Path(os.environ["FEDML_OPS_HOME"]).rglob("*") if path.is_file()]
    stored.append(Settings.load().ledger_location)
    blobs = [path.read_bytes() for path in stored] + [b for a, r, _ in wire for b in (a, r)]
    file_hash = hashlib.sha256(Path(file).read_bytes()).hexdigest()
    assert len(stored) > 20
    assert not any(word.encode() in blob for blob in blobs for word in (secret, file_hash))
    assert Settings.load().site_home.stat().st_mode & 0o777 == 0o700


def test_message_sizes_do_not_depend_on_the_records(pipeline, client, wire):
    pipeline["training"] = {"rounds": 2, "head_rounds": 1, "local_steps": 2}
    fedml_ops.run(pipeline, overrides={"training.top_k": 0.1})
    first = [size for _, size, _ in releases(wire)]
    wire.clear()
    rewrite(pipeline["data"]["files"][0], lambda rows: [(p, n * 3, "normal") for p, n, _ in rows])
    fedml_ops.run(pipeline, overrides={"training.top_k": 0.1})
    assert [size for _, size, _ in releases(wire)] == first


def test_released_counts_carry_the_noise_that_was_charged(pipeline, client, wire, quick):
    """No record has any of the extra labels, so what is counted for them is noise alone."""
    pipeline["data"]["labels"] += [f"unused {i}" for i in range(400)]
    plan = fedml_ops.dry_run(pipeline).sites["site-2"].plan
    fedml_ops.run(pipeline)
    hits_and_misses = releases(wire)[-1][0].arrays["counts"][2:].reshape(3, -1)[:2, 3:]
    assert hits_and_misses.std() == pytest.approx(plan.releases[-1].deviation, rel=0.15)


@pytest.mark.parametrize("repeatable", [False, True])
def test_the_seed_repeats_a_run_only_on_request(pipeline, client, repeatable, quick):
    overrides = {"privacy.repeatable_noise": repeatable, "data.validation": 0, "model.rank": 2}
    runs = [fedml_ops.run(pipeline, overrides=overrides).run_id for _ in range(2)]
    heads = [Path(client.download_artifacts(run, "adapter/head.safetensors")) for run in runs]
    assert (heads[0].read_bytes() == heads[1].read_bytes()) == repeatable
    assert (
        client.get_run(runs[0]).data.tags["fedml_ops.repeatable_noise"] == str(repeatable).lower()
    )


def test_renaming_reordering_and_a_new_store_do_not_reset_a_budget(
    pipeline, client, tmp_path, monkeypatch, quick
):
    fedml_ops.set_budget("notes-2026", epsilon=10)
    fedml_ops.run(pipeline, overrides={"data.id": "notes-2026"})
    copy = shutil.copy(pipeline["data"]["files"][0], tmp_path / "other.csv")
    rewrite(copy, lambda rows: rows[::-2])
    monkeypatch.setenv("FEDML_OPS_HOME", str(tmp_path / "elsewhere"))
    overrides = {"data.files": str(copy), "data.partition.sites": 3}
    with pytest.raises(fedml_ops.RefusedError, match=r"set `data\.id: notes-2026`"):
        fedml_ops.run(pipeline, overrides=overrides)
    with pytest.raises(fedml_ops.RefusedError, match="has a lifetime budget of ε = 10"):
        fedml_ops.run(pipeline, overrides=overrides | {"data.id": "notes-2026"})
    assert not (tmp_path / "elsewhere").exists()


def test_small_samples_of_one_file_share_its_account(pipeline, client, quick):
    for seed in (1, 2):
        fedml_ops.run(pipeline, overrides={"data.sample": 20, "seed": seed})
    assert len(fedml_ops.budget()) == 1


def test_privacy_off_needs_its_flag_and_no_budget(pipeline, client):
    pipeline |= {"privacy": "off"}
    with pytest.raises(fedml_ops.RefusedError, match="--allow-non-private"):
        fedml_ops.run(pipeline)
    fedml_ops.set_budget("notes", epsilon=100)
    with pytest.raises(fedml_ops.RefusedError, match="Turn privacy on"):
        fedml_ops.run(pipeline, overrides={"data.id": "notes"}, allow_non_private=True)


def test_public_data_trains_with_noise_is_scored_exactly_and_costs_nothing(pipeline, client, quick):
    result = fedml_ops.run(pipeline, overrides={"data.public": True})
    assert result.sites["site-1"].sigma > 0
    assert (result.accuracy_noise, result.total.epsilon, fedml_ops.budget()) == (0, 0, [])
    assert 7.99 < result.epsilon <= 8


def test_a_synthetic_cohort_gets_a_fresh_account_for_each_run(pipeline, client, quick):
    results = [fedml_ops.run(pipeline | {"data": {"synthetic": "vitals"}}) for _ in range(2)]
    assert all(result.total.epsilon <= 8 for result in results)
    assert len(fedml_ops.budget()) == 2


def test_a_large_delta_draws_a_warning_and_sizes_can_be_rounded(pipeline):
    plan = fedml_ops.dry_run(pipeline, overrides={"privacy.delta": 0.05, "data.round_sizes_to": 50})
    assert any("above 1/n" in warning for warning in plan.warnings)
    assert {site.plan.size.train for site in plan.sites.values()} == {100}


def test_a_site_makes_no_release_that_its_plan_does_not_pay_for(pipeline, wire, monkeypatch):
    loaded, sites, handle = load_pipeline(pipeline), [], Site.handle
    monkeypatch.setattr(Site, "handle", lambda s, r: sites.append(s) or handle(s, r))
    prepared = prepare(loaded, local_sites(loaded))
    prepared.coordinator.open("run")

    def train(round, scale=1):
        weights = {name: w * np.float32(scale) for name, w in prepared.weights.items()}
        return sites[0].handle(Message(messages.Train(run_id="run", round=round), weights).encode())

    assert train(1) == train(1)
    assert wire[-1][2] == 4  # The three steps of the centre were skipped, and are charged.
    with pytest.raises(fedml_ops.RefusedError, match="twice"):
        train(1, scale=2)
    with pytest.raises(fedml_ops.RefusedError, match="round 4"):
        train(4)
