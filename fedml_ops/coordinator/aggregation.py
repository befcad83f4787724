"""FedAvg, weighted by the sites' units, with momentum at the coordinator."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedml_ops.protocol.messages import Weights


def weighted_mean(
    vectors: Mapping[str, NDArray[np.floating]], units: Mapping[str, int]
) -> NDArray[np.float32]:
    """Sums in the order of the names, so that the order of replies cannot change the result."""
    total = sum(units[name] for name in vectors)
    mean = np.zeros(len(next(iter(vectors.values()))))
    for name in sorted(vectors):
        mean += vectors[name] * (units[name] / total)
    return mean.astype(np.float32)


class ServerOptimizer:
    """Applies one phase's averaged updates to the weights that it trains."""

    def __init__(self, weights: Weights, trained: Sequence[str], momentum: float) -> None:
        self._sizes = {name: weights[name].size for name in trained}
        self._momentum = np.float32(momentum)
        self.velocity = np.zeros(sum(self._sizes.values()), np.float32)

    def step(self, weights: Weights, update: NDArray[np.float32]) -> Weights:
        """New weights. Those that are not trained stay the same objects."""
        self.velocity = self._momentum * self.velocity + update
        parts = np.split(self.velocity, np.cumsum(list(self._sizes.values()))[:-1])
        return weights | {
            name: weights[name] + part.reshape(weights[name].shape)
            for name, part in zip(self._sizes, parts, strict=True)
        }
