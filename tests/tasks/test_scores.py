import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedml_ops.coordinator.events import RoundRecord, SiteRound, chosen_round
from fedml_ops.privacy.releases import METRICS_CLIP
from fedml_ops.protocol.reports import Counts
from fedml_ops.tables.records import Records
from fedml_ops.tasks.classify.counts import count, exact_scores
from fedml_ops.tasks.classify.scores import estimate_scores


def records(labels, offsets):
    return Records(
        [("",)] * len(labels), np.array(labels), np.array(offsets), [""] * len(offsets[1:])
    )


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=50))
def test_one_unit_adds_no_more_than_the_clip(pairs):
    labels, predicted = np.array(pairs).T
    counts = count(records(labels, [0, len(labels)]), predicted, 5)
    assert np.linalg.norm(counts) <= METRICS_CLIP + 1e-12


def test_exact_scores_are_scikit_learns():
    labels, predicted = np.random.default_rng(0).integers(0, 4, (2, 200))
    scores = exact_scores(records(labels, range(201)), predicted, 4)
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert scores.macro_f1 == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    assert scores.recall == pytest.approx(metrics.recall_score(labels, predicted, average=None))
    assert scores.majority_share == np.bincount(labels).max() / 200


@pytest.mark.parametrize("classes", [2, 100])
def test_the_noise_on_accuracy_is_as_stated_whatever_the_number_of_classes(classes):
    random = np.random.default_rng(0)
    draws = [
        estimate_scores(
            [Counts(units=100, values=tuple(random.normal(0, 4, 1 + 3 * classes)), noise=4)]
        )
        for _ in range(1000)
    ]
    assert draws[0].accuracy_noise == pytest.approx(0.01414, abs=1e-5)
    assert np.std([draw.accuracy for draw in draws]) == pytest.approx(0.01414, rel=0.1)


@pytest.mark.parametrize(
    ("accuracies", "noise", "chosen"),
    [([0.82, 0.7, 0.8], 0.01, 3), ([0.9, 0.7, 0.8], 0.01, 1), ([0.8, 0.7, 0.8], 0, 3)],
)
def test_the_last_round_wins_unless_beaten_by_more_than_the_noise(accuracies, noise, chosen):
    blank = exact_scores(records([0], [0, 1]), np.array([0]), 2)
    rounds = []
    for number, accuracy in enumerate(accuracies, 1):
        scores = blank.model_copy(update={"accuracy": accuracy, "accuracy_noise": noise})
        sites = {"ward": SiteRound.model_construct(scores=scores, releases=())}
        rounds.append(RoundRecord.model_construct(round=number, scores=scores, sites=sites))
    assert chosen_round(rounds).round == chosen
