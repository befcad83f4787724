"""A generative model's loss and token accuracy, as bounded sums over units.

Each is a mean over a record's target, then over a unit's records, and then over units.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fedml_ops.protocol.scores import MOST_LOSS, Z_95, Estimate, Scales, Scores
from fedml_ops.tasks import intervals
from fedml_ops.tasks.intervals import Floats

SCALES: Scales = (1.4, 1.3, 0.59)
"""Of accuracy and loss, each from −1 to 1, and of the unit itself. Their norm is below 2."""


def bounded(outputs: NDArray[np.floating]) -> tuple[Floats, Floats]:
    """Each record's accuracy and its share of `MOST_LOSS`, from 0 to 1 whatever the model did."""
    losses, accuracies = np.asarray(outputs, np.float64).reshape(-1, 2).T
    return np.nan_to_num(accuracies).clip(0, 1), np.nan_to_num(losses / MOST_LOSS, nan=1).clip(0, 1)


def counts(outputs: NDArray[np.floating], shares: Floats) -> Floats:
    accuracies, losses = bounded(outputs)
    return np.multiply(
        SCALES, [shares @ (2 * accuracies - 1), shares @ (2 * losses - 1), shares.sum()]
    )


def loss(lead: float, units: float, noise: float) -> Estimate:
    """From the sum of the units' losses, each from −1 to 1.

    No numbers from 0 to 1 vary more than a coin with their mean does, so the interval is a share's.
    """
    share = intervals.share((units + lead) / 2, units, noise / 2)
    return Estimate(**{end: MOST_LOSS * figure for end, figure in share})


def exact_scores(outputs: NDArray[np.floating]) -> Scores:
    """For public records only. The loss has no bound here, and the records' own spread is known."""
    losses, accuracies = np.nan_to_num(outputs.astype(np.float64), posinf=1e9).T
    accuracy, margin = accuracies.mean(), Z_95 / math.sqrt(len(outputs))
    accuracy_ends, loss_ends = (
        (v.mean() - margin * v.std(), v.mean() + margin * v.std()) for v in (accuracies, losses)
    )
    return Scores(
        accuracy=accuracy,
        accuracy_noise=0,
        accuracy_interval=tuple(np.clip(accuracy_ends, 0, 1)),
        loss=losses.mean(),
        loss_interval=tuple(np.maximum(loss_ends, 0)),
    )
