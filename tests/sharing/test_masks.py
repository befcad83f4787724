"""The masks and the shares of noise, without a model."""

import numpy as np
import pytest
import scipy.stats

import fedml_ops
from fedml_ops.config.settings import Settings
from fedml_ops.privacy.accounting import epsilon
from fedml_ops.privacy.noise import Mechanism, Randomness, grid
from fedml_ops.privacy.releases import evaluation_releases
from fedml_ops.protocol.masking import KeyOffer, unmasked
from fedml_ops.protocol.recipe import PrivacyTarget, Sharing
from fedml_ops.protocol.release import Release, SitePlan, SiteSize
from fedml_ops.site.keys import Masks, site_key

SITES, SIZE = list("abcde"), 50_000
SHARING = Sharing(honest_sites=4, mean_units=100, validation_units=100)
SHARE = Release(kind="gradient", round=1, sigma=3, clip=0.5, honest_sites=4)


def federation(release=SHARE, sharing=SHARING, terms=None, offer_of=None):
    """Each site's masks. Site `a` may get other `terms`, and a site may offer another's key."""
    keys, sites = {name: site_key(Settings.load(), name) for name in SITES}, {}
    facts = {"unit": "record", "validation_share": 0, "delta": 1e-5, "accountant": "pld"}
    for name in SITES:
        plan = SitePlan(
            site=name, size=SiteSize(train=1, validation=0), releases=(release,), **facts
        )
        sites[name] = Masks("run", plan, sharing, keys[name])
    offers = {name: own.offer for name, own in sites.items()}
    for name, other in (offer_of or {}).items():
        signature = keys[name].sign(KeyOffer.document("run", name, offers[other].key))
        offers[name] = KeyOffer(key=offers[other].key, signature=signature)
    for name, own in sites.items():
        agreed = terms if terms and name == "a" else "terms"
        own.meet(offers, SITES, lambda peer: keys[peer].public_key, agreed)
    return sites.__getitem__


def noised(exact, release=SHARE):
    return Mechanism(release, Randomness()).step(1, lambda units, clip: exact)


@pytest.mark.parametrize(("units", "bytes_a_word"), [(100, 4), (10**8, 8)])
def test_masks_cancel_exactly_and_a_message_is_uniform(units, bytes_a_word):
    of = federation(sharing=SHARING.model_copy(update={"mean_units": units}))
    values = [noised(np.linspace(-1, 1, SIZE) * units * SHARE.clip) for _ in SITES]
    sent = [of(name).hide(own, SHARE, "step") for name, own in zip(SITES, values, strict=True)]
    assert sent[0].itemsize == bytes_a_word
    assert np.array_equal(unmasked(sent, grid(SHARE.deviation)), np.sum(values, axis=0))
    for words in (sent[0], sum(sent[1:])):
        for byte in words.view(np.uint8).reshape(-1, bytes_a_word).T:
            assert scipy.stats.chisquare(np.bincount(byte, minlength=256)).pvalue > 1e-7


@pytest.mark.parametrize("change", [{"terms": "other"}, {"label": "other"}, None])
def test_a_site_that_is_told_anything_else_or_is_missing_spoils_the_sum(change):
    of, zeros = federation(terms=change and change.get("terms")), np.zeros(10)
    sent = [of(name).hide(zeros, SHARE, "step") for name in SITES[1:]]
    if change:
        sent.append(of("a").hide(zeros, SHARE, change.get("label", "step")))
    with pytest.raises(fedml_ops.RefusedError, match="do not cancel"):
        unmasked(sent, 1)


def test_the_noise_of_the_sum_and_of_the_honest_shares_is_what_was_priced():
    guarantee = PrivacyTarget(epsilon=3, delta=1e-5, accountant="pld")
    own, share = evaluation_releases(guarantee, SHARING, exact=False)
    of, values = federation(share), [noised(np.zeros(SIZE), share) for _ in SITES]
    sent = [of(name).hide(one, share, "step") for name, one in zip(SITES, values, strict=True)]
    total, priced = unmasked(sent, grid(share.deviation)), share.assuming(4)
    assert (total - values[0]).std() == pytest.approx(priced.deviation, rel=0.02)
    assert total.std() == pytest.approx(priced.deviation * (5 / 4) ** 0.5, rel=0.02)
    assert values[0].std() == pytest.approx(share.assuming(1).deviation, rel=0.02)
    assert 2.99 < epsilon([own, priced], 1e-5) <= 3 < epsilon([own, share], 1e-5)
    assert share.assuming(100) == priced


def test_a_sum_of_rounded_shares_depends_on_the_exact_sum_alone():
    """Even on a grid a hundred times coarser than ours. See `noise.grid`."""
    edges = np.arange(-60, 62) - 0.5

    def distribution(*exact):
        first, second, third = (np.diff(scipy.stats.norm.cdf(edges, x, 2.56)) for x in exact)
        return np.convolve(np.convolve(first, second), third)

    assert np.allclose(distribution(0.5, 0.3, -0.1), distribution(0, 0, 0.7), rtol=0, atol=1e-14)


def test_a_peer_that_offers_anothers_key_uncovers_nothing():
    between = federation(offer_of={"b": "a", "d": "a", "e": "a"})("c")
    assert between.hide(np.zeros(100), SHARE, "step").astype(bool).mean() > 0.9
