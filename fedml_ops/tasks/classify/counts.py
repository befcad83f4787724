"""The sums over records that a site releases. `scores` has their layout and their bounds."""

import numpy as np
from numpy.typing import NDArray

from fedml_ops.protocol.reports import Counts, Scores
from fedml_ops.tables.records import Records
from fedml_ops.tasks.classify.scores import ACCURACY_WEIGHT, estimate_scores


def count(records: Records, predicted: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
    sizes = np.diff(records.offsets)
    shares = np.repeat(1 / sizes, sizes)
    right = shares * (predicted == records.labels)
    wrong = shares - right
    return np.concatenate(
        [
            [ACCURACY_WEIGHT * (right.sum() - wrong.sum())],
            np.bincount(records.labels, right, classes),
            np.bincount(records.labels, wrong, classes),
            np.bincount(predicted, wrong, classes),
        ]
    )


def label_counts(records: Records, classes: int) -> NDArray[np.float64]:
    """Units by label. A unit with several records divides its 1 among their labels."""
    sizes = np.diff(records.offsets)
    return np.bincount(records.labels, np.repeat(1 / sizes, sizes), classes).astype(np.float64)


def exact_scores(records: Records, predicted: NDArray[np.int64], classes: int) -> Scores:
    """For public records only."""
    values = tuple(count(records, predicted, classes))
    return estimate_scores([Counts(units=records.units, values=values, noise=0)])
