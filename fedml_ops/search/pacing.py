"""How much of a budget the next trial may take.

The ledger's filter is what keeps a search within its budget. Pacing only spreads the budget over
the trials. Its currency is μ² of the full-batch run that takes as much of the filter, since that
adds up over trials, and is the same for budgets that count at different Rényi orders.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedml_ops.privacy.gaussian import gaussian_epsilon, gaussian_mu_squared
from fedml_ops.search.space import Choices, Dimension

BURST = 3.0
"""A trial may take this many times an even share of what is left."""
_HEADROOM = 1.25
"""Sampled batches may cost the filter this much more than full ones with the same ε."""


def epsilon_within(mu_squared: float, delta: float) -> float:
    """An ε whose full-batch run costs under `mu_squared`, even when rounded to four digits."""
    return 0.999 * gaussian_epsilon(mu_squared, delta)


@dataclass(frozen=True)
class Pace:
    left: float
    """For all trials to come; infinite if no budget binds them together."""
    trials: int
    """How many are still to start."""
    epsilons: Dimension
    delta: float
    most_epsilon: float
    """What the file allows any one trial."""

    @property
    def least(self) -> float:
        """The price of a full-batch trial with the space's lowest ε."""
        return gaussian_mu_squared(self.epsilons.low, self.delta)

    @property
    def fits(self) -> bool:
        return self.least <= self.left and self.epsilons.low <= self.most_epsilon

    @property
    def allowance(self) -> float:
        """The next trial's budget: at most three even shares, less the later trials' minimum."""
        trials, cheapest = max(1, self.trials), _HEADROOM * self.least
        paced = min(BURST * self.left / trials, self.left - (trials - 1) * cheapest)
        return min(self.left, max(paced, cheapest))

    @property
    def largest_epsilon(self) -> float:
        if math.isinf(self.left):
            return self.most_epsilon
        return min(self.most_epsilon, epsilon_within(self.allowance, self.delta))

    @property
    def trials_that_fit(self) -> int:
        """Were each to cost the mean of what it is allowed."""
        pace, count = self, 0
        while pace.trials > 0 and pace.fits:
            epsilons = _spread(self.epsilons.up_to(pace.largest_epsilon))
            price = np.mean([gaussian_mu_squared(value, self.delta) for value in epsilons])
            # Long searches are forecast a tenth at a time.
            step = max(1, int(min(pace.trials, pace.left / price) / 10))
            pace = replace(pace, left=pace.left - step * float(price), trials=pace.trials - step)
            count += step
        return count


def _spread(dimension: Dimension) -> Sequence[float]:
    if isinstance(dimension, Choices):
        return dimension.values
    grid = np.geomspace if dimension.log else np.linspace
    return grid(dimension.low, dimension.high, 11)[1::2].tolist()
