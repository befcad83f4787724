"""Shared noise when sites are lost."""

import numpy as np
import pytest
from dp_accounting.pld import PLDAccountant

import fedml_ops
from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.planning import recipes
from fedml_ops.privacy.noise import Mechanism
from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import Message
from fedml_ops.protocol.release import Release
from fedml_ops.runs.preparation import prepare
from fedml_ops.runs.sites import local_sites
from fedml_ops.transport import LocalTransport

POLICY = {"epsilon": 3, "delta": 1e-5, "honest_sites": 4, "min_accuracy": 0.01}


@pytest.fixture
def shared(pipeline, monkeypatch):
    """Five sites, of which two may be lost."""
    monkeypatch.setattr(recipes, "may_lose", lambda pipeline: 2)
    pipeline["data"]["partition"] = {"sites": 5}
    pipeline["model"]["rank"] = 0
    pipeline["training"] = {"rounds": 4, "aggregations": 2, "local_steps": 1}
    pipeline["privacy"] |= {"epsilon": 3, "honest_sites": 4, "centre_share": 0}
    return pipeline


def silence(monkeypatch, **spans):
    """Each site answers nothing from the (round, step) at the start of its span until its end."""
    exchange, now = LocalTransport.exchange, [(0, 0)]

    def partly(transport, requests, needed=None):
        header = Message.decode(next(iter(requests.values()))).header
        if isinstance(header, messages.Train | messages.Evaluate):
            now[0] = header.round, getattr(header, "step", 99)
        away = {f"site-{name[1:]}" for name, (start, end) in spans.items() if start <= now[0] < end}
        return exchange(transport, {n: r for n, r in requests.items() if n not in away})

    monkeypatch.setattr(LocalTransport, "exchange", partly)


@pytest.mark.parametrize("sites_per_person", [1, 2])
def test_whoever_is_missing_the_honest_survivors_add_the_noise_that_is_priced(sites_per_person):
    terms = {"honest_sites": 7, "sites_per_person": sites_per_person}
    share = Release(kind="gradient", round=1, sigma=2, clip=1, may_lose=3, **terms)
    for honest in range(1, 9):
        added = [
            share.without(lost).sigma ** 2 * max(1, (min(honest, 7) - lost) / sites_per_person)
            for lost in range(4)
        ]
        assert share.assuming(honest).sigma ** 2 == pytest.approx(min(added))
    whole = share.model_copy(update={"may_lose": 0})
    assert [share.assuming(n) == whole.assuming(n) for n in (1, 4, 7)] == [True, False, True]


def test_a_run_outlives_a_lost_site_and_one_that_comes_back(shared, monkeypatch, tmp_path):
    made, step = [], Mechanism.step

    def noting(mechanism, *arguments):
        made.append(mechanism.release)
        return step(mechanism, *arguments)

    with monkeypatch.context() as outage:
        silence(outage, s1=((1, 1), (9, 0)), s2=((2, 0), (3, 0)))
        outage.setattr(Mechanism, "step", noting)
        run = fedml_ops.run(shared)
    assert not run.unsigned
    assert ("Missing sites", "site-1 in rounds 1–4; site-2 in rounds 2–3") in [*run.report()]
    sigmas = np.array([release.sigma for release in made if release.kind == "gradient"])
    # Both steps in which a site was lost were made by the others, and not again.
    expected = np.repeat([4, 4, 3, 2, 3], [5, 4, 3, 3 * 3, 4 * 2])
    assert 4 * (sigmas[0] / sigmas) ** 2 == pytest.approx(expected)

    certificate = fedml_ops.register("m", policy=POLICY, run_id=run.run_id).certificate
    assert certificate.absences == {"site-1": (1, 2, 3, 4), "site-2": (2, 3)}
    assert (
        certificate.scores["accuracy"].interval
        == run.rounds[certificate.round - 1].scores["accuracy"].interval
    )
    assert certificate.sites["site-1"].read().is_pledge
    events = certificate.dp_events()["site-1"]
    assert PLDAccountant().compose(events[0]).get_epsilon(1e-5) == pytest.approx(3, abs=2e-3)
    with pytest.raises(fedml_ops.RefusedError, match="is 4, below min_sites"):
        fedml_ops.verify("m", policy=POLICY | {"min_sites": 5})
    assert "site-1 in rounds 1–4" in fedml_ops.report("m", tmp_path / "m.html").read_text()
    short = {"training": {"rounds": 1, "local_steps": 1}, "model.start_from": "m"}
    assert fedml_ops.run(shared, overrides=short).epsilon > 4


def test_a_run_stops_when_too_many_are_lost(shared, monkeypatch):
    silence(monkeypatch, **dict.fromkeys(("s1", "s2", "s3"), ((1, 1), (9, 0))))
    with pytest.raises(fedml_ops.FedmlOpsError, match="No answer from 'site-1', 'site-2'"):
        fedml_ops.run(shared)


def test_a_share_never_enters_a_second_sum_over_other_sites(shared):
    loaded = load_pipeline(shared)
    run = prepare(loaded, local_sites(loaded))
    run.coordinator.open("run")
    session, train = run.coordinator.session, messages.Train(run_id="run", round=1)
    assert all("masked" in a.arrays for a in session.ask(train, weights=run.weights).values())
    session._meet({"site-1"})
    again = session.ask(train, weights=run.weights)
    assert [[*answer.arrays] for answer in again.values()] == 4 * [["lost"]]
    with pytest.raises(fedml_ops.RefusedError, match="not those of the run's roster"):
        session._meet({"site-1", "site-2", "site-3"})
