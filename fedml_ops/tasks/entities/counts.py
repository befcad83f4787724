"""The counts behind the scores of spans, and their bound.

Each type has its exact spans that were found, missed and wrongly given. One more class has the same
for words, whatever their type. A long note is scaled down, so that no unit adds more than the clip.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedml_ops.protocol.scores import Estimate, Scales, Scores
from fedml_ops.serving.spans import Marks
from fedml_ops.tasks import intervals
from fedml_ops.tasks.base import Floats, Labels

SQUARED_BOUND = 16
"""Of the norm of a record's cells."""
_BOUNDS = np.sqrt(SQUARED_BOUND * np.array([0.7, 0.3]))
"""Its parts: of spans, and of words."""
SCALES: Scales = (1, math.sqrt(3 / SQUARED_BOUND), math.sqrt(3 / SQUARED_BOUND))
"""Of right and wrong, which add up to 1, and of the cells: 1 + 3 is 2²."""
_MOST_CLUSTERING = 4
"""A note's spans are often right or wrong together, so up to this many count as one sample."""


def accuracies(truth: Labels, predicted: Labels) -> Floats:
    """Of the words that either marks, the share with the right type. It is 1 if there are none."""

    def share(one: Marks, other: Marks) -> float:
        marked = {word for word, _ in one.words + other.words}
        return len({*one.words} & {*other.words}) / len(marked) if marked else 1

    return np.fromiter(map(share, truth, predicted), np.float64)


def cells(
    truth: Labels, given: Sequence[Labels], shares: Floats, classes: int, *, bounded: bool
) -> Floats:
    """A column for each type, then one for words. A row for each set of markers but the empty one.

    Counted from 1, a row's binary digits say who marked what it counts. The first is the truth's.
    """
    total = np.zeros((2 ** (1 + len(given)) - 1, classes + 1))
    for share, *markers in zip(shares.tolist(), truth, *given, strict=True):
        own = np.zeros_like(total)
        for span, code in _codes(marks.spans for marks in markers).items():
            own[code - 1, span.type] += 1
        for code in _codes(dict(marks.words) for marks in markers).values():
            own[code - 1, -1] += 1
        for part, bound in zip((own[:, :-1], own[:, -1]), _BOUNDS, strict=True) if bounded else ():
            part *= bound / max(bound, np.linalg.norm(part))
        total += share * own
    return total


def _codes(marked: Iterable[Iterable[Any]]) -> Counter[Any]:
    codes = Counter[Any]()
    for digit, items in enumerate(reversed(list(marked))):
        codes.update(dict.fromkeys(items, 2**digit))
    return codes


def outcomes(
    truth: Labels, predicted: Labels, shares: Floats, classes: int, *, bounded: bool
) -> Floats:
    """The rows are hits, misses and false alarms."""
    return cells(truth, [predicted], shares, classes, bounded=bounded)[::-1]


def span_scores(
    accuracy: Estimate,
    hits: Floats,
    misses: Floats,
    alarms: Floats,
    hit_noise: float,
    noise: float,
    units: float,
) -> Scores:
    """As `intervals.class_scores`, of which the last class is words."""
    by_unit = (hits + misses)[:-1].sum() / units
    each = min(max(by_unit, 1), _MOST_CLUSTERING)
    (found, missed, wrong), noises = (
        np.array([hits, misses, alarms])[:, :-1] / each,
        (hit_noise / each, noise / each),
    )
    usual = intervals.class_scores(accuracy, found, missed, wrong, *noises, math.inf)
    together = math.sqrt(len(found)) * noises[0], math.sqrt(len(found)) * noises[1]
    words = max(1, (hits[-1] + misses[-1]) / units)
    metrics = {name: usual[name] for name in ("accuracy", "micro_f1", "macro_f1", "worst_recall")}
    metrics |= {
        "micro_precision": intervals.ratio(found.sum(), wrong.sum(), *together),
        "micro_recall": intervals.ratio(found.sum(), missed.sum(), *together),
        "word_recall": intervals.ratio(hits[-1], misses[-1], hit_noise, noise, clustering=words),
    }
    pairs = zip(found.tolist(), ((missed + wrong) / 2).tolist(), strict=True)
    f1 = tuple(intervals.ratio(*pair, noises[0], noises[1] / math.sqrt(2)) for pair in pairs)
    return Scores(metrics=metrics, by_class=usual.by_class | {"f1": f1})
