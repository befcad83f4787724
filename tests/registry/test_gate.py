"""What the gate refuses, and why."""

import shutil

import pytest

import fedml_ops
from fedml_ops.protocol.messages import Message, Train
from fedml_ops.reporting import figures
from fedml_ops.site.ledger import Reservation
from fedml_ops.transport import LocalTransport
from tests.support import write_notes, write_yaml


def louder(record):
    """Claims a hundred times the noise that the sites added."""
    for signed in record["sites"].values():
        for release in signed["report"]["plan"]["releases"]:
            release["sigma"] *= 100


def test_edited_metrics_tags_and_summaries_do_not_let_a_run_pass(bench, trained):
    run = trained.run_id
    for key in ("epsilon", "total_epsilon", "site/site-1/epsilon", "site/site-2/epsilon"):
        bench.client.log_metric(run, key, 0.5, step=99)
    bench.client.set_tag(run, "fedml_ops.unit", "group:patient")
    bench.edit(bench.record(run), lambda record: record.update(epsilon=0.5))

    reason = bench.refusal(limits={"epsilon": 1, "unit": "group"})

    assert "above epsilon = 1" in reason
    assert float(reason.partition("its ε is ")[2].partition(",")[0]) == pytest.approx(8, abs=0.01)
    assert "it protects each record" in reason


def test_changed_records_are_refused(bench, restore, trained, quick):
    run, other = trained.run_id, bench.run()
    folder, record = bench.artifacts(run), bench.record(run)

    def report(document):
        return document["sites"]["site-1"]["report"]

    def without_round_two(document):
        plan = report(document)["plan"]
        plan["releases"] = [release for release in plan["releases"] if release["round"] != 2]
        report(document)["charged"] = list(range(len(plan["releases"])))

    def without_rows(document):
        document["rounds"] = [row for row in document["rounds"] if row["round"] != 2]

    def edit(change):
        return lambda: bench.edit(record, change)

    def swap(path):
        return lambda: shutil.copytree(
            bench.artifacts(other) / "adapter", folder / path, dirs_exist_ok=True
        )

    def swap_rounds():
        for round in (1, 2, 3):
            swap(f"rounds/00{round}/adapter")()

    cases = [
        (edit(without_round_two), "its signature does not fit"),
        (edit(without_rows), "a release of round 2 was removed"),
        (lambda: shutil.rmtree(folder / "rounds/002"), "round 2 was removed"),
        (edit(louder), "its signature does not fit"),
        (edit(lambda d: d["rounds"][-1].update(sigma=50)), "a release of round 3 was changed"),
        (edit(lambda d: d["sites"].pop("site-2")), "the report of site 'site-2' is missing"),
        (edit(lambda d: d["sites"].clear()), "no site signed"),
        (swap("adapter"), "its adapter was swapped"),
        (swap_rounds, "was swapped or removed"),
        (lambda: (folder / "adapter/extra.bin").write_text("x"), "its adapter was swapped"),
        (lambda: shutil.copy(bench.record(other), record), "signed for another run"),
        (lambda: record.write_text("{"), "privacy.json is damaged"),
        (record.unlink, "it has no privacy.json"),
    ]
    for change, expected in cases:
        restore(folder)
        change()
        assert expected in bench.refusal(run)
    restore(folder)
    assert bench.register(run, dry_run=True).certificate.run_id == run


def test_reports_signed_by_someone_else_fail_the_ledger_and_pinned_keys(
    bench, monkeypatch, tmp_path, trained
):
    run = trained.run_id
    pinned = {"site_keys": fedml_ops.site_keys("site-1", "site-2")}
    assert not any("pins" in n for n in bench.register(limits=pinned, dry_run=True).notes)

    def forge(record):
        louder(record)
        bench.sign_again(record["sites"])
        for row in record["rounds"]:
            row["sigma"] *= 100

    bench.edit(bench.record(run), forge)
    assert "the ledger charged site 'site-1' for other releases" in bench.refusal()
    monkeypatch.setenv("FEDML_OPS_SITE_HOME", str(tmp_path / "another machine"))
    assert "did not sign with a key that site_keys pins" in bench.refusal(limits=pinned)


def test_a_run_that_is_going_or_was_interrupted_is_refused_whatever_its_status(bench):
    class Interrupter(fedml_ops.RunListener):
        def on_start(self, run_id):
            self.run = run_id

        def on_round(self, record):
            self.while_going = bench.refusal(self.run)
            if record.round == 2:
                raise KeyboardInterrupt

    listener = Interrupter()
    with pytest.raises(KeyboardInterrupt):
        bench.run(listener=listener)

    assert "it is still running" in listener.while_going
    assert "it ended as KILLED" in bench.refusal()
    bench.client.set_terminated(listener.run, "FINISHED")
    assert "unfinished: site 'site-1' stopped at round 2 of 3" in bench.refusal()


def test_a_site_that_missed_a_round_is_certified_for_its_whole_plan(bench, monkeypatch):
    exchange = LocalTransport.exchange

    def losing_one(self, requests, needed):
        header = Message.decode(next(iter(requests.values()))).header
        is_lost = isinstance(header, Train) and header.round == 2
        return exchange(self, {"site-1": requests["site-1"]} if is_lost else requests, needed)

    monkeypatch.setattr(LocalTransport, "exchange", losing_one)
    monkeypatch.setattr("fedml_ops.coordinator.channel._enough", lambda _, replies, needed: replies)
    bench.register(bench.run())

    certificate = fedml_ops.verify("triage").certificate
    report = certificate.sites["site-2"].read()
    assert len(report.charged) == len(report.plan.releases)
    assert certificate.site_epsilons["site-2"] == pytest.approx(8, abs=0.01)


def test_a_report_that_skips_a_release_is_refused(bench, monkeypatch, tmp_path, quick):
    charged = Reservation.charged.fget
    skipping = property(lambda own: tuple(at for at in charged(own) if at != 3))
    monkeypatch.setattr(Reservation, "charged", skipping)
    run = bench.run()
    monkeypatch.setenv("FEDML_OPS_SITE_HOME", str(tmp_path / "coordinator"))
    assert "signed no charge for 1 of its releases" in bench.refusal(run)


def test_runs_without_a_real_guarantee_are_refused(bench, quick):
    loose = {"limits": {"epsilon": 100, "delta": 0.1}}
    large_delta = bench.run({"privacy.delta": 0.02})
    assert "δ = 0.02 is above 1/n for site 'site-1' of 120" in bench.refusal(large_delta, **loose)
    assert "its δ is 0.02, above delta = 1e-05" in bench.refusal(large_delta)
    repeatable = bench.run({"privacy.repeatable_noise": True})
    assert "its noise is repeatable" in bench.refusal(repeatable, **loose)
    control = bench.run({"privacy": "off"}, allow_non_private=True)
    assert "it is not private" in bench.refusal(control, **loose)

    reason = bench.refusal()
    assert f"Nearest miss: {large_delta}" in reason
    assert reason.count("Also refused") == 2


def test_public_data_needs_the_policys_leave(bench, quick):
    run = bench.run({"data.public": True})
    assert "its data is marked public" in bench.refusal()

    bench.register(run, limits={"allow_public_data": True, "total_epsilon": 8})

    certificate = fedml_ops.verify("triage").certificate
    assert certificate.epsilon == pytest.approx(8, abs=0.01)
    assert certificate.public_data
    assert "marked public" in certificate.assumptions[-1]


def test_the_total_counts_every_run_up_to_registration(bench, monkeypatch, tmp_path, quick):
    limits = {"epsilon": 3, "total_epsilon": 4}
    winner = bench.run({"privacy.epsilon": 3})
    assert bench.register(winner, limits=limits, dry_run=True).certificate.total.epsilon <= 3

    for _ in range(2):  # Deleting the losers from MLflow does not take back what they released.
        bench.client.delete_run(bench.run({"privacy.epsilon": 3, "name": "elsewhere"}))

    reason = bench.refusal(winner, limits=limits)
    assert "the total ε of the 3 runs" in reason
    assert "above total_epsilon = 4" in reason
    unlimited = bench.register(winner, limits={"epsilon": 3}, dry_run=True).certificate
    assert unlimited.epsilon <= 3 < 5 < unlimited.total.epsilon
    assert not unlimited.total.certified
    assert f"is {figures.epsilon(unlimited.total.epsilon)}, above" in reason
    barely = limits | {"total_epsilon": unlimited.total.epsilon}
    assert "by the ledger's filter" in bench.refusal(winner, limits=barely)

    monkeypatch.setenv("FEDML_OPS_SITE_HOME", str(tmp_path / "another machine"))
    assert "cannot be judged without the ledger" in bench.refusal(winner, limits=limits)
    assert "did not pay for the run" in " ".join(bench.register(winner, dry_run=True).notes)


def test_require_budget_takes_only_a_budget_that_came_first(bench, tmp_path, quick):
    limits = {"total_epsilon": 12, "require_budget": True}
    file = write_yaml(tmp_path / "pipeline.yaml", bench.pipeline)
    late = bench.run()
    fedml_ops.set_budget(file, epsilon=12)
    assert "require_budget asks for a budget" in bench.refusal(late, limits=limits)

    bench.pipeline["data"]["files"] = [str(write_notes(tmp_path / "more.csv", 240, seed=1))]
    bench.pipeline["data"]["id"] = "more"
    fedml_ops.set_budget(write_yaml(file, bench.pipeline), epsilon=12)
    early = bench.run()
    assert "has a budget of ε = 12" in bench.refusal(early, limits=limits | {"total_epsilon": 11})
    bench.register(early, limits=limits)
    total = fedml_ops.verify("triage").certificate.total
    assert (total.certified, total.limit) == (True, 12)


def test_a_site_with_its_own_ledger_shows_its_total_by_a_signed_budget(
    bench, monkeypatch, tmp_path, quick
):
    fedml_ops.set_budget(write_yaml(tmp_path / "pipeline.yaml", bench.pipeline), epsilon=12)
    bench.run()
    monkeypatch.setenv("FEDML_OPS_SITE_HOME", str(tmp_path / "another machine"))
    limits = {"total_epsilon": 12, "require_budget": True}

    assert "signed no budget within" in bench.refusal(limits=limits | {"total_epsilon": 11})
    assert "the policy sets a unit" in bench.refusal(limits=limits | {"unit": "record"})
    bench.register(limits=limits)
    total = fedml_ops.verify("triage").certificate.total
    assert (total.certified, total.limit) == (True, 12)


def test_a_total_for_patients_is_void_after_a_run_that_protected_rows(bench, quick):
    limits = {"unit": "group:Patient", "total_epsilon": 30}
    by_patient = bench.run({"data.group": "patient", "data.id": "ward"})
    assert bench.register(limits=limits, dry_run=True).certificate.unit == "group:patient"
    bench.run({"data.id": "ward"})
    assert "protected only each record" in bench.refusal(by_patient, limits=limits)


def test_each_limit_gives_its_own_reason(bench, trained):
    cases = {
        "min_sites": (3, "its number of sites is 2, below min_sites = 3"),
        "min_units_per_site": (500, "is 120, below min_units_per_site = 500"),
        "min_accuracy": (1, "min_accuracy = 1"),
        "min_recall": ({"critical": 1}, "its recall of 'critical'"),
        "min_site_accuracy": (1, "its accuracy at site 'site-"),
        "max_traffic_mb": (0.001, "its busiest site's traffic"),
        "max_size_mb": (0.01, "its size as adapter"),
        "max_latency_ms": (1e-6, "its latency as adapter"),
    }
    for key, (limit, expected) in cases.items():
        reason = bench.refusal(limits={key: limit})
        assert expected in reason
        assert ";" not in reason
    assert "min_recall names 'critcal'" in bench.refusal(limits={"min_recall": {"critcal": 0.1}})


def test_the_signed_traffic_is_what_the_coordinator_counted_less_the_opening(bench, trained):
    run = trained.run_id
    report = bench.register(dry_run=True).certificate.sites["site-1"].read()
    history = bench.client.get_metric_history
    counted = sum(
        m.value for way in ("up", "down") for m in history(run, f"site/site-1/bytes_{way}")
    )
    assert counted - 12_000 < report.traffic <= counted
