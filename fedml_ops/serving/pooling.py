"""From an encoder's hidden states to the features that the centred head reads."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def pooled(
    states: "Iterable[Tensor]", pool: "Callable[[Tensor], Tensor]", *, first_token: bool
) -> "Tensor":
    """`pool` makes one vector a record of a state's tokens. The first token's may follow it."""
    return join([v for state in states for v in (pool(state), state[:, 0])[: 1 + first_token]])


def join(vectors: "Sequence[Tensor]") -> "Tensor":
    """The features, of length 1, in which each of `vectors` has the same weight."""
    import torch

    parts = [torch.nn.functional.normalize(part) for part in vectors]
    return torch.cat(parts, 1) / len(parts) ** 0.5
