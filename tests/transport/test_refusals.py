"""A site, in a thread, faces a coordinator that asks for too much, over a real link."""

import pickle
import random
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import fedml_ops
from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.config.settings import Settings
from fedml_ops.coordinator.channel import Channel, ReceiptKeeper
from fedml_ops.coordinator.replies import updates, vectors
from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import Message
from fedml_ops.runs.preparation import prepare
from fedml_ops.runs.sites import open_sites
from fedml_ops.site.ledger import Ledger
from fedml_ops.tasks.learner import Learner
from fedml_ops.transport.flower import credentials
from tests.forks import forking
from tests.services import wait_for
from tests.support import Follower, build_tiny_model, coded_notes, write_notes, write_yaml
from tests.transport.parties import COLUMNS, Link

pytest.importorskip("flwr")
from fedml_ops.transport.flower import runtime

pytestmark = forking


@contextmanager
def serving(file):
    """Yields the lines that the site prints."""
    log, stopped = [], threading.Event()

    def say(line):
        if stopped.is_set():
            raise StopIteration
        log.append(line)

    def serve():
        with pytest.raises(StopIteration):
            fedml_ops.serve_site(file, log=say)

    site = threading.Thread(target=serve, daemon=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDML_OPS_SITE_HOME", str(file.parent / "home"))
        site.start()
        wait_for(lambda: any("Connected" in line for line in log) or not site.is_alive())
    try:
        yield log, site
    finally:
        stopped.set()


@pytest.fixture(scope="module")
def ward(tmp_path_factory, tiny_model):
    """Beside it is `coder`, whose records have several labels, and `clinic`, with two extracts."""
    link = Link(tmp_path_factory.mktemp("keys"), ["ward", "coder", "clinic"])
    file = link.site_file("ward", tiny_model, 120, seed=1, budget={"epsilon": 40})
    data = COLUMNS | {"file": "coder.csv", "label": "codes"}
    coded = link.site_file(
        "coder", tiny_model, 0, seed=2, budget={"epsilon": 40}, task="multilabel", data=data
    )
    coded_notes(1000, random.Random(2)).to_csv(coded.with_name("coder.csv"), index=False)
    data = COLUMNS | {"file": ["clinic.csv", "q2.csv"], "group": "patient"}
    keys = {"budget": {"epsilon": 4}, "data": data | {"spent_units": "leave_out"}}
    clinic = link.site_file("clinic", tiny_model, 100, seed=3, **keys)
    write_notes(clinic.with_name("q2.csv"), 100, seed=4)
    threads = []
    try:
        with (
            serving(file) as (log, first),
            serving(coded) as (_, second),
            serving(clinic) as (said, third),
        ):
            threads = [first, second, third]
            ledger = Ledger(file.parent / "home" / "ledger.db")
            yield SimpleNamespace(
                link=link,
                file=file,
                log=log,
                clinic=SimpleNamespace(home=clinic.parent / "home", log=said),
                pipeline=link.pipeline(tiny_model, ["ward"], deadline=120),
                charges=lambda: sum(len(line.positions) for line in ledger.histories()[0].entries),
            )
    finally:
        link.kill()
        for thread in threads:
            thread.join(30)


@pytest.fixture
def prepared(ward):
    pipeline = load_pipeline(ward.pipeline, {"privacy.epsilon": 1})
    prepared = prepare(pipeline, open_sites(pipeline, Settings.load()))
    yield prepared
    prepared.coordinator.session.close()


def ask(prepared, header, arrays=None):
    channel = Channel(prepared.sites.transport, ReceiptKeeper(None))
    return channel.ask({"ward": Message(header, arrays or {})})["ward"]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"privacy.epsilon": 41}, "lifetime budget of ε = 40"),
        ({"per_site.ward.epsilon": 41}, "lifetime budget of ε = 40"),
        ({"privacy.epsilon": 39, "privacy.delta": 0.1}, "lifetime budget of ε = 40"),
        ({"privacy": "off"}, "without privacy"),
        ({"privacy.repeatable_noise": True}, "repeatable noise"),
        ({"data.public": True}, "exact metrics"),
        ({"data.sites.ward": "payroll.csv"}, "to read 'payroll.csv'"),
        ({"data.labels": ["normal", "rare disease"]}, "other labels"),
        ({"data.group": "patient"}, "another unit"),
        ({"data.validation": 0.5}, "split its records anew"),
    ],
)
def test_flower_site_refuses(ward, overrides, reason):
    before = ward.charges()
    with pytest.raises(fedml_ops.RefusedError, match=f"Site 'ward' .*{reason}"):
        fedml_ops.run(ward.pipeline, overrides=overrides, allow_non_private=True)
    assert ward.charges() == before


def test_flower_site_alone_is_told_of_its_long_texts(ward, client):
    follower, short = Follower(), {"model.max_length": 8, "model.long_text": "chunks"}
    fedml_ops.run(
        ward.pipeline,
        overrides=short | {"privacy.epsilon": 1, "training.rounds": 2},
        listener=follower,
    )
    assert any("of 120 texts have over 8 tokens" in line for line in ward.log)
    assert follower.warnings == []


def test_flower_site_refuses_a_model_that_it_did_not_allow(ward, prepared, tmp_path, tiny_model):
    other = build_tiny_model(tmp_path / "other", seed=1)
    with pytest.raises(fedml_ops.RefusedError, match="refuses the model"):
        fedml_ops.run(ward.pipeline, overrides={"model.name": str(other)})
    recipe = prepared.plan.recipe
    for change, reason in [
        ({"targets": ("embeddings.word_embeddings",)}, "modules"),
        ({"rank": 10**6}, "refuses a rank of"),
    ]:
        forged = recipe.model_copy(update={"model": recipe.model.model_copy(update=change)})
        with pytest.raises(fedml_ops.RefusedError, match=reason):
            ask(prepared, messages.Open(run_id="a", run_name="a", recipe=forged, rounds=(1,)))


def test_flower_site_refuses_a_new_lifetime_budget_and_a_sigma(prepared):
    with pytest.raises(fedml_ops.RefusedError, match="lifetime budget"):
        ask(prepared, messages.Inquire(scope="", limit=(1000, 0.1)))
    request = messages.Open(run_id="a", run_name="a", recipe=prepared.plan.recipe, rounds=(1,))
    header = request.model_dump_json().replace('"clip":', '"sigma":0.001,"clip":')
    forged = SimpleNamespace(model_dump_json=lambda: header)
    with pytest.raises(fedml_ops.FedmlOpsError, match="malformed"):
        ask(prepared, SimpleNamespace(model_copy=lambda update: forged))


def test_flower_site_refuses_bad_weights_and_releases_outside_its_plan(ward, prepared):
    prepared.coordinator.open("weights")
    train, weights = messages.Train(run_id="weights", round=1), prepared.weights
    name, before = next(iter(weights)), ward.charges()
    for header, arrays, reason in [
        (train, weights | {name: weights[name].ravel()}, "shapes"),
        (train, weights | {"more": weights[name]}, "shapes"),
        (train, weights | {name: weights[name] * np.nan}, "not finite"),
        (messages.Train(run_id="weights", round=4), weights, "no budget"),
        (messages.Histogram(run_id="weights"), {}, "no budget"),
        (messages.Train(run_id="../other", round=1), weights, "no such run"),
    ]:
        with pytest.raises(fedml_ops.FedmlOpsError, match=reason):
            ask(prepared, header, arrays)
    assert ward.charges() == before

    first, again = (ask(prepared, train, weights).encode() for _ in range(2))
    with pytest.raises(fedml_ops.RefusedError, match="twice"):
        ask(prepared, train, weights | {name: weights[name] + 1})
    assert (first, ward.charges()) == (again, before + 4)  # With the centre, which it skipped.


@pytest.mark.exhaustive
def test_flower_site_keeps_the_runs_of_two_coordinators_apart(ward):
    pipeline = load_pipeline(ward.pipeline, {"privacy.epsilon": 1})
    runs = {id: prepare(pipeline, open_sites(pipeline, Settings.load())) for id in "xy"}
    for id, run in runs.items():
        run.coordinator.open(id)
    rounds = [run.coordinator.rounds(run.weights, run.engine.network) for run in runs.values()]
    interleaved = list(zip(*rounds, strict=True))
    for run, own in zip(runs.values(), zip(*interleaved, strict=True), strict=True):
        signed = run.coordinator.session.close()["ward"].read().adapters
        assert signed == {r.record.round: r.record.adapter_sha256 for r in own}
    assert interleaved[-1][0].adapter != interleaved[-1][1].adapter


def test_flower_site_runs_no_code_from_the_coordinator(ward, prepared, tmp_path):
    marker, folder = tmp_path / "ran", ward.link.folder / "coordinator"
    app = runtime.bundle(
        'project = {name = "probe", version = "1.0.0"}\n[tool.flwr.app]\npublisher = "test"\n'
        'components = {serverapp = "probe:app", clientapp = "probe:app"}',
        probe=f"open({str(marker)!r}, 'w').close()",
    )

    class Marks:
        def __reduce__(self):
            return marker.touch, ()

    grid = runtime.CoordinatorEnd(
        ward.link.control, credentials.authority(folder), credentials.token(folder), app
    )
    sent = grid.send(grid.online()["ward"], pickle.dumps(Marks()), 120)
    reply = wait_for(lambda: dict(grid.collect([sent])))[sent]
    assert "malformed" in Message.decode(reply).header.reason
    assert not marker.exists()


@pytest.mark.parametrize("kind", [ValueError, fedml_ops.InputError])
def test_flower_site_keeps_an_error_about_a_record(ward, client, tmp_path, monkeypatch, kind):
    def fail(learner, *_):
        raise kind(f"cannot read: PLANTED {learner.records.texts[0]}")

    received, decode = [], Message.decode
    monkeypatch.setattr(Learner, "gradient_sum", fail)
    monkeypatch.setattr(Message, "decode", lambda raw: received.append(raw) or decode(raw))
    ward.log.clear()
    with pytest.raises(fedml_ops.FedmlOpsError, match="in the site's own log") as raised:
        fedml_ops.run(ward.pipeline, overrides={"privacy.epsilon": 1})

    assert "PLANTED" in "".join(ward.log)
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"PLANTED" in data for data in [*received, *stored, str(raised.value).encode()])


def test_flower_site_reads_its_records_before_it_dials(ward, tmp_path, tiny_model):
    (tmp_path / "bad.csv").write_text("note,acuity\nfine,normal\nill,PLANTED\n")
    site = {"name": "ward", "coordinator": ward.link.address, "keys": str(ward.file.parent)}
    site |= {"data": {"file": "bad.csv"} | COLUMNS, "models": str(tiny_model)}
    with pytest.raises(fedml_ops.InputError, match="budget: this key is required"):
        fedml_ops.serve_site(write_yaml(tmp_path / "site.yaml", site))
    site["budget"] = {"epsilon": 1}
    with pytest.raises(fedml_ops.InputError, match=r"row 3.*PLANTED"):
        fedml_ops.serve_site(write_yaml(tmp_path / "site.yaml", site))


def test_flower_coordinator_refuses_replies_of_the_wrong_form(monkeypatch):
    def reply(**arrays):
        return {"ward": Message(messages.Released(), arrays)}

    with pytest.raises(fedml_ops.FedmlOpsError, match="'ward' sent counts of shape"):
        vectors(reply(counts=np.zeros(9)), "counts", 10)
    for arrays in (
        {"update": np.zeros(9, "f")},
        {"update": np.full(10, 1e300)},
        {"update": np.full(10, 1e30, "f"), "scale": np.full(1, 1e30, "f")},
    ):
        with pytest.raises(fedml_ops.FedmlOpsError, match="'ward' sent an update"):
            updates(reply(**arrays), 10)
    monkeypatch.setattr(messages, "MOST_BYTES", 1000)
    with pytest.raises(fedml_ops.FedmlOpsError, match="too large"):
        Message.decode(reply(update=np.zeros(1000))["ward"].encode())


def test_flower_doctor_checks_a_site_and_names_those_that_are_away(ward, client, tmp_path):
    assert [checkup.ok for checkup in fedml_ops.doctor(ward.file)] == [True] * 5
    pipeline = ward.pipeline | {"data": {"sites": {"ward": "a.csv", "icu": "b.csv"}}}
    *local, link, device = fedml_ops.doctor(write_yaml(tmp_path / "pipeline.yaml", pipeline))
    assert all(checkup.ok for checkup in local)
    assert (link.ok, device.ok) == (False, False)
    assert "not connected: icu." in link.finding


@pytest.mark.exhaustive
def test_a_site_trains_several_labels_only_if_its_own_file_says_so(ward, tiny_model):
    pipeline = ward.link.pipeline(tiny_model, ["coder"], deadline=120) | {"task": "multilabel"}
    pipeline["data"] |= {"label": "codes", "public_test": coded_notes(200, random.Random(1))}
    pipeline["training"] = {"rounds": 4, "head_rounds": 3}
    result = fedml_ops.run(pipeline)
    assert result.test_micro_f1 > 0.7
    assert result.scores["micro_f1"].value == pytest.approx(result.test_micro_f1, abs=0.15)

    before = ward.charges()
    with pytest.raises(fedml_ops.FedmlOpsError, match="task"):
        fedml_ops.run(ward.pipeline | {"task": "multilabel"})
    assert ward.charges() == before


@pytest.mark.exhaustive
def test_a_real_site_continues_evaluates_and_leaves_out_spent_units(ward, tiny_model, monkeypatch):
    pipeline = ward.link.pipeline(tiny_model, ["clinic"], deadline=120)
    pipeline["data"] |= {"sites": {"clinic": ["q2.csv", "clinic.csv"]}, "group": "patient"}
    pipeline |= {"training": {"rounds": 1}, "privacy": {"epsilon": 3, "delta": 1e-5}}
    pipeline["model"]["rank"] = 0
    policy = {"epsilon": 4, "delta": 1e-5, "total_epsilon": 4, "require_budget": True}
    fedml_ops.register("triage", policy=policy, run_id=fedml_ops.run(pipeline).run_id)

    pipeline["model"] = {"start_from": "triage"}
    plan, child = fedml_ops.dry_run(pipeline), fedml_ops.run(pipeline)
    assert (plan.epsilon, plan.warnings) == (4, ())
    assert any("leaves out 200 of 200 units" in line for line in ward.clinic.log)
    with monkeypatch.context() as at_the_site:
        at_the_site.setenv("FEDML_OPS_SITE_HOME", str(ward.clinic.home))
        used = fedml_ops.usage(unit="p4-1")
    assert (len(used.runs), used.descendants) == (1, (child.run_id,))

    found = fedml_ops.evaluate(pipeline, ["triage", child], overrides={"privacy.epsilon": 1})
    done = fedml_ops.register("triage", policy=policy, run_id=child.run_id, evaluation=found.run_id)
    assert done.decision.startswith(f"in evaluation {found.run_id[:8]}")
    certificate = fedml_ops.verify("models:/triage/2").certificate
    assert (certificate.epsilon, certificate.total.per_unit) == (4, True)
