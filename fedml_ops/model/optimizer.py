"""One phase's optimiser. It sees noised gradients only: at a site, or at the coordinator."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from fedml_ops.common.durable import Arrays
from fedml_ops.model.networks import AdaptedModel, is_lora
from fedml_ops.protocol.recipe import Phase

_USUAL_BETAS, _CAUSAL_BETAS = (0.9, 0.999), (0.6, 0.999)
"""A causal model goes far in few steps, and the usual momentum lags behind it."""


class PhaseOptimizer:
    """It moves `trained` in place."""

    def __init__(self, network: AdaptedModel, phase: Phase) -> None:
        self._phase, names = phase, network.trained_names(lora=phase.lora)
        self.trained = {name: torch.zeros_like(network.weights[name]) for name in names}
        self._rates = [
            phase.lora_learning_rate if is_lora(n) else phase.learning_rate for n in names
        ]
        betas = _CAUSAL_BETAS if network.spec.head == "causal" else _USUAL_BETAS
        adam = partial(torch.optim.AdamW, betas=betas)
        kind = adam if phase.optimizer == "adamw" else torch.optim.SGD
        self._optimizer = kind([{"params": [weight]} for weight in self.trained.values()])

    def state(self) -> Arrays:
        """For `restore`."""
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

    def step(self, gradient: NDArray[np.float64], done: float) -> None:
        """`gradient` spans the trained weights end to end. See `Phase.rate_factor` for `done`."""
        factor, weights = self._phase.rate_factor(done), list(self.trained.values())
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = factor * rate
        parts = weights[0].new_tensor(gradient).split([weight.numel() for weight in weights])
        for weight, part in zip(weights, parts, strict=True):
            weight.grad = part.view_as(weight)
        self._optimizer.step()
