import runpy

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedml_ops.coordinator.events import RoundRecord, SiteRound, chosen_round
from fedml_ops.privacy.releases import METRICS_CLIP
from fedml_ops.protocol.release import Release
from fedml_ops.protocol.scores import Counts, Estimate, Scores
from fedml_ops.tasks import TASKS, intervals
from fedml_ops.tasks.base import CountLayout
from fedml_ops.tasks.scores import estimate_scores
from fedml_ops.tracking.names import score_metrics
from tests.support import ROOT

TASK = TASKS["classify"]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=50))
def test_one_unit_adds_no_more_than_the_clip(pairs):
    labels, predicted = np.array(pairs).T
    shares = np.full(len(labels), 1 / len(labels))
    for by_class in (False, True):
        counts = TASK.counts(labels, predicted, shares, CountLayout(TASK, 5, by_class))
        assert np.linalg.norm(counts) <= METRICS_CLIP + 1e-12


@pytest.mark.parametrize(
    ("classes", "units", "skewed"), [(2, 30, False), (6, 400, True), (77, 2000, False)]
)
def test_intervals_hold_as_often_as_they_say(classes, units, skewed):
    benchmark = runpy.run_path(ROOT / "benchmarks/intervals.py")
    cells = benchmark["population"](classes, 0.8, skewed=skewed)
    found = benchmark["simulate"](cells, units, tries=150 if classes > 9 else 600)
    assert 0.92 <= found["accuracy"] <= 0.985
    assert min(found["macro_f1"], found["recall"], found["worst_recall"]) >= 0.9
    assert units < 400 or (abs(found["bias"]) <= 0.02 and found["width"] < 0.3)


def test_an_interval_has_the_sampling_error_and_a_drowned_score_is_unknown():
    def scores(noise):
        values = (2**0.5 * 118, 250, 8, 130, 10, 10, 130)
        return estimate_scores([Counts(units=398, values=values, noise=noise)])

    wilson = scipy.stats.binomtest(258, 398).proportion_ci(method="wilson")
    assert scores(0)["accuracy"].interval == pytest.approx(tuple(wilson), abs=1e-5)
    common, rare = scores(8).by_class["recall"]
    assert (str(common)[:7], str(rare)) == ("0.658 [", "unknown [0.000, 1.000]")
    logged = score_metrics(scores(8), ("common", "rare"))
    assert (np.isnan(logged["recall/rare"]), logged["recall_high/rare"]) == (True, 1)


def test_exact_scores_are_scikit_learns():
    labels, predicted = np.random.default_rng(0).integers(0, 4, (2, 200))
    scores = TASK.exact_scores(labels, predicted, 4)
    assert scores["accuracy"].value == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert scores["macro_f1"].value == pytest.approx(
        metrics.f1_score(labels, predicted, average="macro")
    )
    recalls = [recall.value for recall in scores.by_class["recall"]]
    assert recalls == pytest.approx(metrics.recall_score(labels, predicted, average=None))
    assert scores["majority_share"].value == np.bincount(labels).max() / 200


@pytest.mark.parametrize("classes", [2, 100])
def test_the_noise_on_accuracy_is_as_stated_whatever_the_number_of_classes(classes):
    random = np.random.default_rng(0)
    draws = [
        estimate_scores(
            [Counts(units=100, values=tuple(random.normal(0, 4, 1 + 3 * classes)), noise=4)]
        )
        for _ in range(400)
    ]
    assert draws[0]["accuracy"].noise == pytest.approx(0.01414, abs=1e-5)
    assert np.std([draw["accuracy"].value for draw in draws]) == pytest.approx(0.01414, rel=0.1)


@pytest.mark.parametrize(
    ("accuracies", "noise", "chosen"),
    [([0.82, 0.7, 0.8], 0.01, 3), ([0.9, 0.7, 0.8], 0.01, 1), ([0.8, 0.7, 0.8], 0, 3)],
)
def test_the_last_round_wins_unless_beaten_by_more_than_the_noise(accuracies, noise, chosen):
    rounds = []
    for number, accuracy in enumerate(accuracies, 1):
        scores = Scores(metrics={"accuracy": Estimate.of(accuracy, noise=noise)})
        sites = {"ward": SiteRound.model_construct(scores=scores, releases=())}
        rounds.append(RoundRecord.model_construct(round=number, scores=scores, sites=sites))
    assert chosen_round(rounds).round == chosen


def test_losing_a_site_does_not_undo_the_training_since():
    def record(number, accuracy, absent=()):
        scores = Scores(metrics={"accuracy": Estimate.of(accuracy)})
        planned = (Release(kind="metrics", round=number, sigma=1, clip=1),)
        sites = {
            name: SiteRound.model_construct(scores=name not in absent and scores, releases=planned)
            for name in "abc"
        }
        return RoundRecord.model_construct(round=number, scores=scores, sites=sites, absent=absent)

    assert chosen_round([record(1, 0.6), record(2, 0.7, "c"), record(3, 0.8, "c")]).round == 3


def test_a_score_that_noise_has_pushed_to_one_is_unknown():
    lucky = intervals.noised_ratio(50, -15, (10, 10))
    assert (lucky.value, lucky.low > 0.5, lucky.known) == (1, True, None)
