import re

import numpy as np
import pytest

from fedml_ops.common.errors import InputError
from fedml_ops.site.data import vitals
from fedml_ops.tasks import TASKS

SENTENCE = re.compile(
    r"Heart rate (\d+) bpm, blood pressure (\d+)/(\d+) mmHg, temperature (\d\d\.\d) °C, "
    r"oxygen saturation (\d+)%\."
)


def test_the_default_cohort(load):
    dataset = load(synthetic="vitals")
    assert dataset.labels == ("normal", "warning", "critical")
    assert [(len(s.train), len(s.validation)) for s in dataset.sites.values()] == [(40, 10)] * 3
    ward = dataset.sites["ward"]
    assert np.bincount([*ward.train.labels, *ward.validation.labels]).tolist() == [30, 15, 5]
    assert np.bincount(dataset.public_test.labels).tolist() == [218, 186, 196]
    assert not set(dataset.public_test.texts) & set(ward.train.texts)


def test_records_depend_on_the_seed_alone(load):
    three = load(synthetic="vitals").sites
    five = load(synthetic="vitals", partition={"sites": 5}, key=b"other").sites
    assert list(five) == ["ward", "step-down", "icu", "ward-2", "step-down-2"]
    assert five["ward"].train.texts == three["ward"].train.texts != five["ward-2"].train.texts
    assert load(synthetic="vitals", seed=1).sites["ward"].train.texts != three["ward"].train.texts


@pytest.mark.parametrize(
    ("shares", "means", "deviations"),
    [
        ((1, 0, 0), [74, 118, 76, 36.7, 98], [7, 8, 5, 0.25, 1]),
        ((0, 1, 0), [101, 142, 89, 37.9, 94], [9, 10, 6, 0.35, 1.5]),
        ((0, 0, 1), [129, 163, 101, 39.1, 88], [12, 13, 8, 0.5, 2.5]),
    ],
)
def test_readings_follow_their_class(shares, means, deviations):
    records = vitals.draw(4000, shares, np.random.default_rng(0), TASKS["classify"])
    readings = np.array([SENTENCE.fullmatch(text).groups() for (text,) in records.texts], float)
    assert np.abs((readings.mean(axis=0) - means) / deviations).max() < 0.07
    assert readings.std(axis=0) == pytest.approx(deviations, rel=0.07)
    assert readings[:, -1].max() <= 100


@pytest.mark.parametrize(
    "section",
    [
        {"group": "patient"},
        {"text": "note"},
        {"labels": ["a", "b"]},
        {"id": "cohort"},
        {"sample": 10},
        {"public_test": "/test.csv"},
        {"partition": {"kind": "linear"}},
    ],
)
def test_keys_that_would_be_ignored_are_refused(load, section):
    with pytest.raises(InputError, match=rf"data\.{next(iter(section))}"):
        load(synthetic="vitals", **section)


def test_a_cohort_past_the_limit_is_refused(load):
    with pytest.raises(InputError, match="limited to 10,000,000"):
        load(synthetic="vitals", records_per_site=10**6, partition={"sites": 11})
