"""How an encoder reads a text: in windows, whose states are pooled. Training uses it too."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def windows(owners: Sequence[int | None], *, length: int, most: int) -> list[list[int]]:
    """The positions of the tokens in each of at most `most` windows of at most `length`.

    `owners` says for each token which text of a pair it is from, or None for a special token.
    Every window has the special tokens and the start of the shorter text. The longer text is
    divided evenly among them, and loses its middle if it does not fit.
    """
    if len(owners) <= length:
        return [list(range(len(owners)))]
    special, *texts = (
        [at for at, owner in enumerate(owners) if owner == wanted] for wanted in (None, 0, 1)
    )
    shorter, longer = sorted(texts, key=len)
    frame = special + shorter[: (length - len(special)) // 2]
    room = max(1, length - len(frame))
    if (excess := len(longer) - most * room) > 0:
        middle = (most * room + 1) // 2
        del longer[middle : middle + excess]
    count = math.ceil(len(longer) / room)
    ends = [len(longer) * part // count for part in range(count + 1)]
    return [sorted(frame + longer[ends[part] : ends[part + 1]]) for part in range(count)]


def pooled(
    states: "Iterable[Tensor]", pool: "Callable[[Tensor], Tensor]", *, first_token: bool
) -> "Tensor":
    """`pool` makes one vector a record of a state's tokens. The first token's may follow it."""
    return join([v for state in states for v in (pool(state), state[:, 0])[: 1 + first_token]])


def join(vectors: "Sequence[Tensor]") -> "Tensor":
    """The features, of length 1, in which each of `vectors` has the same weight."""
    import torch

    parts = [torch.nn.functional.normalize(part, dim=-1) for part in vectors]
    return torch.cat(parts, -1) / len(parts) ** 0.5
