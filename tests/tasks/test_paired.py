import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedml_ops.privacy.releases import METRICS_CLIP
from fedml_ops.protocol.scores import Counts
from fedml_ops.tasks import TASKS
from fedml_ops.tasks.base import CountLayout
from fedml_ops.tasks.paired import PairedLayout
from fedml_ops.tasks.scores import estimate_scores
from tests.support import ROOT

Setting = runpy.run_path(str(ROOT / "benchmarks/promotion.py"))["Setting"]


@given(
    st.sampled_from([TASKS["classify"], TASKS["multilabel"]]),
    st.sampled_from(["accuracy", "macro_f1"]),
    st.integers(1, 4),
    st.integers(2, 30),
    st.integers(1, 3),
    st.integers(0, 1000),
)
def test_a_unit_adds_at_most_the_clip(task, metric, models, classes, records, seed):
    random = np.random.default_rng(seed)
    truth, *answers = (
        task.flags(task.random_labels([()] * records, classes, random)[0], classes)
        for _ in range(models + 1)
    )
    layout = PairedLayout(models, metric, classes, task.most_flags(classes))
    counts = layout.count(truth, answers, np.full(records, 1 / records), bounded=True)
    assert 0 < np.linalg.norm(counts) <= METRICS_CLIP + 1e-9


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 1000))
def test_a_unit_adds_at_most_the_clip_for_generative_models(models, records, seed):
    extremes = [-1, 0, 0.5, 1, 8, np.inf, np.nan]
    outputs = list(np.random.default_rng(seed).choice(extremes, (models, records, 2)))
    layout, truth = PairedLayout(models, "accuracy", 0, 0), np.zeros((records, 0), bool)
    counts = layout.count(truth, outputs, np.full(records, 1 / records), bounded=True)
    assert 0 < np.linalg.norm(counts) <= METRICS_CLIP + 1e-9


@pytest.mark.parametrize(
    "setting",
    [
        Setting(60, 1),
        Setting(300, 1),
        Setting(1000, 8, churn=0.15),
        Setting(300, 3, "macro_f1"),
        Setting(1000, 50, "macro_f1", 12),
        Setting(1000, 3, "micro_f1", 6),
    ],
)
def test_an_equal_challenger_is_seldom_promoted(setting):
    assert setting.promotions(0, 400)[0] <= 0.05


def test_pairing_finds_a_gain_that_two_scores_miss():
    paired, unpaired = Setting(1500, 3).promotions(0.026, 200)
    assert paired > 0.8 > 0.6 > unpaired


@pytest.mark.parametrize("accuracy", [0.3, 0.9])
@pytest.mark.parametrize("attendance", ["counted_by_class", "counted"])
def test_an_interval_holds_the_accuracy_of_those_who_took_part(attendance, accuracy):
    random, layout, covered = np.random.default_rng(0), CountLayout(TASKS["classify"], 3, True), []
    for _ in range(300):
        truth = random.integers(3, size=400)
        predicted = np.where(random.random(400) < accuracy, truth, (truth + 1) % 3)
        exact = layout.task.counts(truth, predicted, np.ones(400), layout)
        values = tuple(exact + random.normal(0, 8, len(exact)))
        counts = Counts(
            units=600, values=values, noise=8, scales=layout.scales, attendance=attendance
        )
        low, high = estimate_scores([counts])["accuracy"].interval
        covered.append(low <= accuracy <= high and high - low < 0.45)
    assert np.mean(covered) >= 0.92
