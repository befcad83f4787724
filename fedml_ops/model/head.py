"""The small centred head.

A transformer's features share one large common direction, which would use up the clipping norm.
So the head sees features that are pooled, centred and scaled to length 1, and it is one linear
layer that starts at zero.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedml_ops.protocol.messages import Weights

CENTRE, WEIGHT = "head.centre", "head.weight"

BIAS_INPUT = 0.15
"""The constant feature that stands for the bias. At 1 it would take half of each clipped step."""


def mean_over_tokens(hidden: Tensor, mask: Tensor) -> Tensor:
    return (hidden * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)


def inputs(pooled: Tensor, centre: Tensor) -> Tensor:
    return functional.pad(functional.normalize(pooled - centre, dim=-1), (0, 1), value=BIAS_INPUT)


def with_bias(weights: Weights, shift: NDArray[np.float64]) -> Weights:
    """With `shift` added to each class's logit. A stock head's last bias is its classes'."""
    if WEIGHT in weights:
        name, change = WEIGHT, np.zeros_like(weights[WEIGHT])
        change[:, -1] = shift / BIAS_INPUT
    else:
        biases = [n for n, w in weights.items() if n.endswith(".bias") and w.shape == shift.shape]
        if not biases:
            return weights
        name, change = biases[-1], shift.astype(np.float32)
    return weights | {name: weights[name] + change}
