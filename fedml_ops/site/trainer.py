"""DP-SGD at one site."""

from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray

from fedml_ops.model.corpus import Rows
from fedml_ops.model.optimizer import PhaseOptimizer
from fedml_ops.privacy.noise import Mechanism
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.recipe import Phase
from fedml_ops.tasks.learner import Learner


class LocalTrainer:
    """Trains through one phase. The optimiser sees noised gradients only, and keeps its state."""

    def __init__(self, learner: Learner, phase: Phase, declared_units: int) -> None:
        self._learner, self._declared_units = learner, declared_units
        self.optimizer = PhaseOptimizer(learner.engine.network, phase)
        self._trained = self.optimizer.trained

    def update(
        self, start: Weights, mechanism: Mechanism, rounds_done: int = 0
    ) -> NDArray[np.float32]:
        """Takes the release's steps from `start`. Returns the trained weights' change, flat.

        `rounds_done` counts the phase's earlier rounds, whether or not this site joined them.
        """
        weights = self._learner.engine.tensors(start)
        before = torch.cat([weights[name].flatten() for name in self._trained])
        for name, weight in self._trained.items():
            weights[name] = weight.copy_(weights[name])

        turns = count(rounds_done * mechanism.release.steps)

        def clipped_sum(units: Rows, clip: float | None) -> NDArray[np.floating]:
            total = self._learner.gradient_sum(
                units, weights, list(self._trained), clip, next(turns)
            )
            return total.cpu().numpy()

        # The drawn batch's size is private, so the divisor is the expected one.
        expected_batch = mechanism.release.sampling_rate * self._declared_units
        for step in range(mechanism.release.steps):
            noised = mechanism.step(self._learner.records.units, clipped_sum)
            self.optimizer.step(
                noised / expected_batch, rounds_done + step / mechanism.release.steps
            )
        after = torch.cat([weight.flatten() for weight in self._trained.values()])
        return (after - before).float().cpu().numpy()
