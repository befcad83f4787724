"""A generative model's loss and token accuracy, as bounded sums over units.

Each is a mean over a record's target, then over a unit's records, and then over units.
"""

import numpy as np
from numpy.typing import NDArray

from fedml_ops.protocol.scores import MOST_LOSS, Estimate, Scales, Scores
from fedml_ops.tasks import intervals
from fedml_ops.tasks.intervals import Floats

SCALES: Scales = (1.47, 1.35, 1)
"""Of right and wrong tokens, and of the loss and what it lacks of `MOST_LOSS`. Each pair adds up
to 1 for a unit, so together their norm is below 2."""


def bounded(outputs: NDArray[np.floating]) -> tuple[Floats, Floats]:
    """Each record's accuracy and its share of `MOST_LOSS`, from 0 to 1 whatever the model did."""
    losses, accuracies = np.asarray(outputs, np.float64).reshape(-1, 2).T
    return np.nan_to_num(accuracies).clip(0, 1), np.nan_to_num(losses / MOST_LOSS, nan=1).clip(0, 1)


def counts(outputs: NDArray[np.floating], shares: Floats) -> Floats:
    accuracies, losses = bounded(outputs)
    pairs = ((accuracies, 1 - accuracies), (losses, 1 - losses))
    return np.array(
        [scale * (shares @ x) for scale, pair in zip(SCALES, pairs, strict=False) for x in pair]
    )


def loss(lead: float, units: float, noise: float) -> Estimate:
    """From the sum of the units' losses, each from −1 to 1.

    No numbers from 0 to 1 vary more than a coin with their mean does, so the interval is a share's.
    """
    return intervals.scaled(intervals.share((units + lead) / 2, units, noise / 2), MOST_LOSS)


def exact_scores(outputs: NDArray[np.floating]) -> Scores:
    """For public records only, whose loss needs no bound. The intervals are as wide as a site's."""
    (accuracies, shares), count = bounded(outputs), len(outputs)
    accuracy = intervals.share(accuracies.sum(), count, 0)
    mean = float(np.nan_to_num(outputs[:, 0], nan=MOST_LOSS, posinf=1e9).mean(dtype=np.float64))
    down, up = loss((2 * shares - 1).sum(), count, 0).errors
    exact = Estimate.of(mean, (mean - down, mean + up), span=MOST_LOSS)
    return Scores(metrics={"accuracy": accuracy, "loss": exact})
