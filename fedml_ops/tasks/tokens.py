"""A generative model's loss and token accuracy, as bounded sums over units.

Each is a mean over a record's target, then over a unit's records, and then over units.
"""

import numpy as np
from numpy.typing import NDArray

from fedml_ops.protocol.scores import MOST_LOSS, Estimate, Scales, Scores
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
    """For public records only, whose loss needs no bound. The intervals are as wide as a site's."""
    (accuracies, shares), count = bounded(outputs), len(outputs)
    accuracy = intervals.share(accuracies.sum(), count, 0)
    mean = float(np.nan_to_num(outputs[:, 0], nan=MOST_LOSS, posinf=1e9).mean(dtype=np.float64))
    down, up = loss((2 * shares - 1).sum(), count, 0).errors
    return Scores(
        accuracy=accuracy.value,
        accuracy_noise=0,
        accuracy_interval=accuracy.interval,
        loss=mean,
        loss_interval=(mean - down, mean + up),
    )
