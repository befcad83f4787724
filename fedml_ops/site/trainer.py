"""DP-SGD at one site."""

import numpy as np
import torch
from numpy.typing import NDArray

from fedml_ops.durable import Arrays
from fedml_ops.model.classifier import is_lora
from fedml_ops.model.corpus import Rows
from fedml_ops.privacy.noise import Mechanism
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.recipe import Phase
from fedml_ops.tasks.learner import Learner


class LocalTrainer:
    """Trains through one phase. The optimiser sees noised gradients only, and keeps its state."""

    def __init__(self, learner: Learner, phase: Phase, declared_units: int) -> None:
        self._learner, self._phase, self._declared_units = learner, phase, declared_units
        classifier = learner.engine.classifier
        self._trained = {
            name: torch.zeros_like(classifier.weights[name])
            for name in classifier.trained_names(lora=phase.lora)
        }
        rates = {False: phase.learning_rate, True: phase.lora_learning_rate}
        self._rates = [rates[is_lora(name)] for name in self._trained]
        groups = [{"params": [weight]} for weight in self._trained.values()]
        self._optimizer = (torch.optim.AdamW if phase.optimizer == "adamw" else torch.optim.SGD)(
            groups
        )

    def state(self) -> Arrays:
        """The optimiser's, for `restore`."""
        return {
            f"{index}.{name}": value.cpu().numpy().copy()
            for index, values in self._optimizer.state_dict()["state"].items()
            for name, value in values.items()
        }

    def restore(self, state: Arrays) -> None:
        saved = self._optimizer.state_dict()
        for key, value in state.items():
            index, name = key.split(".")
            saved["state"].setdefault(int(index), {})[name] = torch.tensor(value)
        self._optimizer.load_state_dict(saved)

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

        def clipped_sum(units: Rows, clip: float | None) -> NDArray[np.floating]:
            total = self._learner.gradient_sum(units, weights, list(self._trained), clip)
            return total.cpu().numpy()

        # The drawn batch's size is private, so the divisor is the expected one.
        expected_batch = mechanism.release.sampling_rate * self._declared_units
        sizes = [weight.numel() for weight in self._trained.values()]
        for step in range(mechanism.release.steps):
            factor = self._phase.rate_factor(rounds_done + step / mechanism.release.steps)
            for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
                group["lr"] = factor * rate
            noised = mechanism.step(self._learner.records.units, clipped_sum)
            gradient = before.new_tensor(noised / expected_batch)
            for weight, part in zip(self._trained.values(), gradient.split(sizes), strict=True):
                weight.grad = part.view_as(weight)
            self._optimizer.step()
        after = torch.cat([weight.flatten() for weight in self._trained.values()])
        return (after - before).float().cpu().numpy()
