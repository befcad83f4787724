"""A site's home is copied in mid-run. Later its process is killed, and restarts from the copy."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

import fedml_ops
from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.config.settings import Settings
from fedml_ops.coordinator.channel import Channel, ReceiptKeeper
from fedml_ops.protocol import messages
from fedml_ops.protocol.masking import unmasked
from fedml_ops.protocol.messages import Message
from fedml_ops.runs.preparation import prepare
from fedml_ops.runs.sites import open_sites
from fedml_ops.site.keys import site_key
from fedml_ops.site.ledger import Ledger
from tests.forks import forking
from tests.support import Follower
from tests.transport.parties import Link, SiteProcess

pytest.importorskip("flwr")
pytestmark = forking
SITES = ("ward", "icu")


@pytest.fixture(scope="module")
def pair(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("pair")
    with ExitStack() as processes:
        processes.callback((link := Link(folder, SITES)).kill)
        homes = {name: Settings(site_home=folder / "sites" / name / "home") for name in SITES}
        keys, sites = {name: site_key(home, name).public_key for name, home in homes.items()}, {}
        for seed, name in enumerate(SITES):
            trust = {"peers": keys, "honest_sites": 2, "budget": {"epsilon": 30}}
            Ledger(ledger := tmp_path_factory.mktemp(name) / "ledger.db")
            sites[name] = SiteProcess(link.site_file(name, tiny_model, 100, seed, **trust), ledger)
            processes.callback(sites[name].kill)
        for site in sites.values():
            site.wait_for("Connected")
        pipeline = link.pipeline(tiny_model, SITES, deadline=200)
        pipeline["model"]["rank"], pipeline["training"] = 0, {"rounds": 4, "local_steps": 1}
        pipeline["privacy"] = {"epsilon": 3, "delta": 1e-5, "centre_share": 0}
        yield SimpleNamespace(icu=sites["icu"], pipeline=pipeline, keys=keys)


def restart_from(copy, site):
    site.kill()
    shutil.rmtree(site.folder / "home")
    shutil.copytree(copy, site.folder / "home")
    site.hold()
    site.start()


@pytest.mark.parametrize("honest_sites", [1, 2])
@pytest.mark.exhaustive(routine=["2"])
def test_it_releases_nothing_until_it_is_repaired(pair, tmp_path, monkeypatch, honest_sites):
    icu, copy = pair.icu, tmp_path / "copy"

    class Copier(Follower):
        def on_round(self, record):
            if record.round == 1:
                shutil.copytree(icu.folder / "home", copy)

    icu.hold(4)
    with ThreadPoolExecutor() as pool:
        options = {"overrides": {"privacy.honest_sites": honest_sites}, "listener": Copier()}
        running = pool.submit(fedml_ops.run, pair.pipeline, **options)
        icu.wait_until_held()
        made = icu.charged(run_id := options["listener"].run_id)
        restart_from(copy, icu)
    with pytest.raises(fedml_ops.RefusedError, match=r"'icu'.*ledger repair"):
        running.result()
    assert max(release.round for release in icu.charged(run_id)) == 1
    with pytest.raises(fedml_ops.RefusedError, match="No run meets the policy"):
        fedml_ops.register("m", policy={"epsilon": 30, "delta": 1e-5}, run_id=run_id)

    with monkeypatch.context() as patch:
        patch.setenv("FEDML_OPS_SITE_HOME", str(icu.folder / "home"))
        patch.setenv("FEDML_OPS_HOME", str(tmp_path / "elsewhere"))
        fedml_ops.repair_ledger(reports=[tmp_path / "mlruns/receipts/sites.json"])
    assert icu.charged(run_id)[: len(made)] == made
    assert fedml_ops.dry_run(pair.pipeline).sites["icu"].before.epsilon > 2.5


def test_a_step_that_is_asked_for_again_has_new_masks_and_the_same_sum(pair, tmp_path):
    """The coordinator shows no receipt, so the site cannot know that it is a copy."""
    loaded = load_pipeline(pair.pipeline, {"privacy.honest_sites": 2})
    run = prepare(loaded, open_sites(loaded, Settings.load()))
    channel, terms = Channel(run.sites.transport, ReceiptKeeper(None)), {"roster": SITES}
    opening = messages.Open(
        run_id="x", run_name="x", recipe=run.plan.recipe, rounds=(1, 2, 3, 4), **terms
    )

    def ask(header, arrays=None):
        return channel.ask(dict.fromkeys(SITES, Message(header, arrays or {})))

    def agree_keys():
        offers = {name: reply.header.offer for name, reply in ask(opening).items()}
        ask(messages.Peers(run_id="x", offers=offers))

    def step():
        return ask(messages.Train(run_id="x", round=1), dict(run.weights))

    agree_keys()
    first = step()
    shutil.copytree(pair.icu.folder / "home", tmp_path / "copy")
    restart_from(tmp_path / "copy", pair.icu)
    assert isinstance(step()["icu"].header, messages.NeedsKeys)
    agree_keys()
    second = step()
    shares = [[answers[name].arrays["masked"] for name in SITES] for answers in (first, second)]
    assert (shares[0][1] != shares[1][1]).all()
    assert np.array_equal(unmasked(shares[0], 1), unmasked(shares[1], 1))
    assert len(pair.icu.charged("x")) == 1
    ask(messages.Close(run_id="x"))
