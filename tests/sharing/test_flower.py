"""Three site processes that mask their sums, and a coordinator that misbehaves."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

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
    folder = tmp_path_factory.mktemp("ring")
    Ledger(folder / "ledger.db")
    with ExitStack() as processes:
        processes.callback((link := Link(folder, SITES)).kill)
        homes = {name: Settings(site_home=folder / "sites" / name / "home") for name in SITES}
        keys = {name: site_key(home, name).public_key for name, home in homes.items()}
        sites = {}
        for seed, name in enumerate(SITES):
            trust = {"peers": keys, "honest_sites": 3, "budget": {"epsilon": 30}}
            file = link.site_file(name, tiny_model, 100, seed, **trust)
            sites[name] = SiteProcess(file, folder / "ledger.db")
            processes.callback(sites[name].kill)
        for site in sites.values():
            site.wait_for("Connected")
        pipeline = link.pipeline(tiny_model, SITES, deadline=200)
        pipeline["model"]["rank"], pipeline["training"] = 0, {"rounds": 2, "local_steps": 1}
        pipeline["privacy"] = {"epsilon": 3, "delta": 1e-5, "honest_sites": 3, "centre_share": 0}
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
