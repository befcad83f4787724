"""The small centred head.

A transformer's features share one large common direction, which would use up the clipping norm.
So the head sees features that are pooled, centred and scaled to length 1, and it is one linear
layer that starts at zero.
"""

from torch import Tensor
from torch.nn import functional

CENTRE, WEIGHT = "head.centre", "head.weight"

BIAS_INPUT = 0.15
"""The constant feature that stands for the bias. At 1 it would take half of each clipped step."""


def mean_over_tokens(hidden: Tensor, mask: Tensor) -> Tensor:
    return (hidden * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)


def inputs(pooled: Tensor, centre: Tensor) -> Tensor:
    return functional.pad(functional.normalize(pooled - centre, dim=1), (0, 1), value=BIAS_INPUT)


def errors(logits: Tensor, labels: Tensor) -> Tensor:
    """The gradient of each record's cross-entropy by its logits."""
    return logits.softmax(1) - functional.one_hot(labels, logits.shape[1])
