"""Scores of spans: exact on public records, and bounded for each unit at a site."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import classification_report

from fedml_ops.privacy.releases import METRICS_CLIP
from fedml_ops.serving.spans import Marks, Span, column_of
from fedml_ops.tasks import TASKS
from fedml_ops.tasks.base import CountLayout
from fedml_ops.tasks.paired import PairedLayout, exact_pair
from fedml_ops.tasks.scores import estimate_scores

TASK, TYPES, LENGTH = TASKS["entities"], "abc", 60
WORDS = np.c_[np.arange(LENGTH), np.arange(LENGTH) + 1]


def notes(count, random, errors=(0.2,)):
    """True spans of two words each, then each model's, which gets some of them wrong."""

    def wrong(span):
        moved = span._replace(end=span.end - 1), span._replace(type=(span.type + 1) % 3)
        return [[], *([each] for each in moved)][random.integers(3)]

    truth = [
        [Span(3 * at, 3 * at + 2, random.integers(3)) for at in range(random.integers(LENGTH // 3))]
        for _ in range(count)
    ]
    given = (
        [
            [x for s in spans for x in (wrong(s) if random.random() < rate else [s])]
            for spans in truth
        ]
        for rate in errors
    )
    return [column_of([Marks.of(WORDS, spans) for spans in each]) for each in (truth, *given)]


def tags(marks):
    found = ["O"] * LENGTH
    for start, end, kind in marks.spans:
        found[start:end] = [f"{'BI'[at > start]}-{TYPES[kind]}" for at in range(start, end)]
    return found


def test_public_scores_equal_seqevals():
    truth, predicted = notes(40, np.random.default_rng(0))
    scores = TASK.exact_scores(truth, predicted, 3)
    true, found = ([*map(tags, each)] for each in (truth, predicted))
    report = classification_report(true, found, output_dict=True)
    for ours, theirs in (("precision", "precision"), ("recall", "recall"), ("f1", "f1-score")):
        assert scores[f"micro_{ours}"].value == pytest.approx(report["micro avg"][theirs])
        by_type = [estimate.value for estimate in scores.by_class[ours]]
        assert by_type == pytest.approx([report[kind][theirs] for kind in TYPES])
    assert scores["macro_f1"].value == pytest.approx(report["macro avg"]["f1-score"])
    is_true, is_found = (np.array(each) != "O" for each in (true, found))
    assert scores["word_recall"].value == pytest.approx(is_found[is_true].mean())


spans = st.builds(
    lambda start, length, kind: Span(start, min(LENGTH, start + length), kind),
    *(st.integers(0, LENGTH - 1), st.integers(1, 9), st.integers(0, 2)),
)
marks = st.sets(spans, max_size=40).map(lambda spans: Marks.of(WORDS, spans))


@given(st.lists(st.tuples(marks, marks, marks, marks), min_size=1, max_size=3), st.booleans())
def test_a_unit_adds_at_most_the_clip(records, is_flawless):
    truth, *answers = map(column_of, zip(*records, strict=True))
    answers = [truth] * 3 if is_flawless else answers
    shares = np.full(len(records), 1 / len(records))
    for by_class in (False, True):
        own = TASK.counts(truth, answers[0], shares, CountLayout(TASK, 3, by_class))
        layout = PairedLayout.for_task(TASK, 3, "micro_f1" if by_class else "accuracy", 3)
        paired = layout.count(truth, answers, shares, bounded=True)
        assert max(map(np.linalg.norm, (own, paired))) <= METRICS_CLIP + 1e-9


def test_noised_intervals_hold_the_true_scores():
    random, layout = np.random.default_rng(0), CountLayout(TASK, 3, by_class=True)
    truth, predicted = notes(2000, random)
    exact = TASK.exact_scores(truth, predicted, 3)
    each = np.array(
        [TASK.counts(truth[[at]], predicted[[at]], np.ones(1), layout) for at in range(2000)]
    )
    drawn = (each[random.integers(2000, size=200)].sum(0) for _ in range(100))
    runs = [estimate_scores([layout.counts(200, random.normal(x, 4), 4)]) for x in drawn]
    for name in ("micro_f1", "micro_precision", "micro_recall", "word_recall", "macro_f1"):
        assert sum(run[name].low <= exact[name].value <= run[name].high for run in runs) >= 92
        assert np.mean([run[name].high - run[name].low for run in runs]) < 0.25


def test_a_pair_has_each_models_scores_and_their_difference():
    truth, *answers = notes(300, np.random.default_rng(0), errors=(0.4, 0.1))
    records = type("Records", (), {"labels": truth, "shares": np.ones(300)})
    paired = exact_pair(TASK, records, answers, "micro_f1", 3)
    worse, better = (TASK.exact_scores(truth, each, 3) for each in answers)
    for name in (metric.name for metric in TASK.metrics if metric.is_trainable):
        assert paired.scores(1)[name].value == pytest.approx(better[name].value)
        difference = paired.difference(1, name)
        assert difference.value == pytest.approx(better[name].value - worse[name].value)
        assert difference.low > 0
