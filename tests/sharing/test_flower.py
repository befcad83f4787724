"""Three site processes that mask their sums, and a coordinator that misbehaves."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from dp_accounting.pld import PLDAccountant

import fedml_ops
from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.config.settings import Settings
from fedml_ops.coordinator.channel import Channel, ReceiptKeeper
from fedml_ops.model import head
from fedml_ops.protocol import messages
from fedml_ops.protocol.masking import KeyOffer, unmasked
from fedml_ops.protocol.messages import Message
from fedml_ops.runs.preparation import prepare
from fedml_ops.runs.sites import open_sites
from fedml_ops.site.keys import site_key
from fedml_ops.site.ledger import Ledger
from tests.forks import forking
from tests.transport.parties import Link, SiteProcess

pytest.importorskip("flwr")
pytestmark = forking
SITES = ("ward", "icu", "clinic")


@pytest.fixture(scope="module")
def ring(tmp_path_factory, tiny_model):
    with ring_of(SITES, tmp_path_factory.mktemp("ring"), tiny_model, 3) as found:
        yield found


@contextmanager
def ring_of(names, folder, tiny_model, honest):
    Ledger(folder / "ledger.db")
    with ExitStack() as processes:
        processes.callback((link := Link(folder, names)).kill)
        homes = {name: Settings(site_home=folder / "sites" / name / "home") for name in names}
        keys = {name: site_key(home, name).public_key for name, home in homes.items()}
        sites = {}
        for seed, name in enumerate(names):
            trust = {"peers": keys, "honest_sites": honest, "budget": {"epsilon": 30}}
            file = link.site_file(name, tiny_model, 100, seed, **trust)
            sites[name] = SiteProcess(file, folder / "ledger.db")
            processes.callback(sites[name].kill)
        for site in sites.values():
            site.wait_for("Connected")
        pipeline = link.pipeline(tiny_model, names, deadline=200)
        pipeline["model"]["rank"], pipeline["training"] = 0, {"rounds": 2, "local_steps": 1}
        pipeline["privacy"] = {
            "epsilon": 3,
            "delta": 1e-5,
            "honest_sites": honest,
            "centre_share": 0,
        }
        yield SimpleNamespace(sites=sites, pipeline=pipeline, keys=keys)


@pytest.mark.exhaustive
def test_a_site_is_killed_in_mid_aggregation_and_the_run_goes_on(ring):
    icu = ring.sites["icu"]
    icu.hold(2)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(fedml_ops.run, ring.pipeline)
        icu.wait_until_held()
        icu.kill()
        icu.hold()
        icu.start()
    result = running.result()

    for site in ring.sites.values():
        charged = [r.round for r in site.charged(result.run_id) if r.kind == "gradient"]
        assert charged == [1, 2]
    policy = {"epsilon": 3, "delta": 1e-5, "honest_sites": 3, "site_keys": ring.keys}
    policy |= {"total_epsilon": 30, "require_budget": True}
    certificate = fedml_ops.register("m", policy=policy, run_id=result.run_id).certificate
    assert certificate.scores["accuracy"].interval == result.accuracy_interval
    assert fedml_ops.evaluate(ring.pipeline, "m").models[0].overall.scores["accuracy"].noise < 0.3


@pytest.mark.exhaustive
def test_one_of_five_sites_is_killed_for_good_and_another_is_paused(tmp_path, tiny_model):
    with ring_of("abcde", tmp_path, tiny_model, 4) as ring, ThreadPoolExecutor() as pool:
        a, b, c, *_ = ring.sites.values()
        for site, round in ((a, 2), (b, 3), (c, 4)):
            site.hold(round)
        keys = {"training.rounds": 6, "federation.min_sites": 3}
        running = pool.submit(fedml_ops.run, ring.pipeline, overrides=keys)
        a.wait_until_held()
        a.kill()
        b.wait_until_held()
        os.kill(b.fork.pid, signal.SIGSTOP)
        c.wait_until_held()
        b.hold()
        os.kill(b.fork.pid, signal.SIGCONT)
        b.wait_for("train, round 3")
        time.sleep(8)  # For its next heartbeat.
        c.hold()
        result = running.result()
    policy = {"epsilon": 3, "delta": 1e-5, "honest_sites": 4, "site_keys": ring.keys}
    policy |= {"total_epsilon": 30, "require_budget": True, "min_accuracy": 0.01}
    certificate = fedml_ops.register("m", policy=policy, run_id=result.run_id).certificate
    assert certificate.absences == {"a": (2, 3, 4, 5, 6), "b": (3, 4)}
    for honest, stated in ((4, certificate.epsilon), (1, certificate.epsilon_alone)):
        events = (event for both in certificate.dp_events(honest).values() for event in both)
        found = max(PLDAccountant().compose(event).get_epsilon(1e-5) for event in events)
        assert found == pytest.approx(stated, abs=2e-3)


def test_a_coordinator_that_misbehaves_is_refused_or_gets_no_sum(ring):
    two = {"data.sites": {"ward": "ward.csv", "icu": "icu.csv"}, "privacy.honest_sites": 2}
    loaded = load_pipeline(ring.pipeline)
    run = prepare(loaded, open_sites(loaded, Settings.load()))
    channel, recipe = Channel(run.sites.transport, ReceiptKeeper(None)), run.plan.recipe

    def ask(header, arrays=None, sites=SITES):
        return channel.ask(dict.fromkeys(sites, Message(header, arrays or {})))

    def opening(*roster):
        return messages.Open(run_id="x", run_name="x", recipe=recipe, rounds=(1, 2), roster=roster)

    def refused(reason, *request):
        with pytest.raises(fedml_ops.RefusedError, match=reason):
            ask(*request, sites=["ward"])

    refused("to mask with 'ghost'", opening(*SITES, "ghost"))
    refused("a run without clinic", opening("ward", "icu"))
    assert fedml_ops.dry_run(ring.pipeline, overrides=two).honest_sites == 2

    offers = {name: reply.header.offer for name, reply in ask(opening(*SITES)).items()}
    train, weights = messages.Train(run_id="x", round=1), dict(run.weights)
    assert ask(train, weights, ["ward"])["ward"] == Message(messages.NeedsKeys())
    signature = site_key(Settings.load(), "icu").sign(KeyOffer.document("x", "icu", "ab" * 32))
    forged = KeyOffer(key="ab" * 32, signature=signature)
    refused("not signed by the key", messages.Peers(run_id="x", offers=offers | {"icu": forged}))
    fewer = {name: offers[name] for name in SITES[:2]}
    refused("not those of the run's roster", messages.Peers(run_id="x", offers=fewer))

    ask(messages.Peers(run_id="x", offers=offers))
    other = weights | {head.WEIGHT: weights[head.WEIGHT] + 1}
    answers = ask(train, weights, SITES[:2]) | ask(train, other, SITES[2:])
    with pytest.raises(fedml_ops.RefusedError, match="do not cancel"):
        unmasked([answer.arrays["masked"] for answer in answers.values()], 1)
    replayed = ask(train, weights, ["ward"])["ward"].arrays["masked"]
    assert np.array_equal(replayed, answers["ward"].arrays["masked"])
    refused("does not pay for it twice", train, other)
    ask(messages.Close(run_id="x"))
