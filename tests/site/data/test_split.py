import hashlib
import hmac

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedml_ops.site.data.identity import Fingerprints
from fedml_ops.site.data.units import group_units, record_units, split
from fedml_ops.tables.records import Records
from fedml_ops.tasks import TASKS
from fedml_ops.tasks.examples import Examples

WORDS = st.lists(st.text("abcdef", min_size=1), max_size=30)


def site_of(words, share=0.5, key=b"secret", label=0):
    records = record_units([(word,) for word in words], [label] * len(words))
    return split(records, share=share, key=key)


def held_out(words, **options):
    return set(site_of(words, **options).validation.identities)


def test_the_hash_is_the_one_that_ledgers_rely_on():
    key = hmac.digest(b"secret", b"validation", "sha256")
    digest = hashlib.blake2b(b"fever at night", key=key, digest_size=8).digest()
    point = int.from_bytes(digest, "little") / 2**64
    spellings = ["fever at night", " \uff26EVER  at\u00a0night\n"]
    assert site_of(spellings, share=point + 1e-9).validation.units == 2
    assert site_of(spellings, share=point - 1e-9).validation.units == 0


@given(WORDS, WORDS, st.randoms())
def test_a_side_depends_on_no_other_row_and_no_label(words, others, random):
    mixed = words + others
    random.shuffle(mixed)
    assert held_out(mixed, label=1) & set(words) == held_out(words)


@given(WORDS, st.floats(0, 1))
def test_the_sides_are_disjoint_and_complete(words, share):
    site = site_of(words, share)
    assert not set(site.train.identities) & set(site.validation.identities)
    assert sorted(site.train.identities + site.validation.identities) == sorted(words)


def test_the_share_is_met_on_average_and_the_key_matters():
    words = [str(number) for number in range(10_000)]
    first, second = held_out(words, share=0.2), held_out(words, share=0.2, key=b"other")
    assert abs(len(first) - 2000) < 160
    assert abs(len(first & second) - 400) < 80
    assert not held_out(words, share=0)


def fingerprints(site, key):
    records = Records.together([site.train, site.validation])
    return np.unique(Fingerprints.of(records, key, grouped=False).texts)


@given(WORDS)
def test_fingerprints_depend_on_the_texts_and_key_alone(words):
    prints = fingerprints(site_of(words), b"key")
    respelled = site_of([f" {word.upper()}" for word in reversed(words)] * 2, share=0.1, label=1)
    assert prints.dtype == np.uint64
    assert len(prints) == len(set(words))
    assert prints.tolist() == sorted(fingerprints(respelled, b"key").tolist())
    assert not set(prints) & set(fingerprints(site_of(words), b"other"))


def test_pairs_are_told_apart_by_where_they_divide():
    assert len(set(record_units([("a b", "c"), ("a", "b c")], [0, 0]).identities)) == 2


def kept(rows, group):
    groups, words, labels = map(list, zip(*rows, strict=True))
    records = group_units(
        Examples([(word,) for word in words], labels, groups, task=TASKS["classify"]), cap=3
    )
    unit = records.select(np.array([records.identities.index(group)]))
    return sorted(zip(unit.texts, unit.labels.tolist(), strict=True))


def rows_of(groups):
    row = st.tuples(st.sampled_from(groups), st.text("aAb", min_size=1), st.integers(0, 1))
    return st.lists(row, min_size=1)


@given(rows_of("p"), rows_of("qr"), st.randoms())
def test_the_cap_depends_on_the_units_own_rows_alone(own, others, random):
    mixed = own + others
    random.shuffle(mixed)
    assert kept(mixed, "p") == kept(own, "p")
    assert len(kept(own, "p")) == min(3, len(own))
