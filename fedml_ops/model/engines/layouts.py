"""Where each record's tokens are in a packed [tokens, features] matrix."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedml_ops.model.corpus import Rows
from fedml_ops.model.engines.products import Arithmetic, wide_product, widened


class Layout:
    """Moves between packed [tokens, ...] and padded [records, longest, ...] tensors.

    A record is pooled as the mean of its tokens, or as the one at `token`: 0, or counted back
    from -1.
    """

    def __init__(self, lengths: Rows, device: torch.device, token: int | None = None) -> None:
        self.token, self.tokens = token, int(lengths.sum())
        self.records, self.longest = len(lengths), int(lengths.max())
        self.is_even = bool(lengths.min() == self.longest)
        self._lengths = torch.from_numpy(lengths).to(device)[:, None]
        positions = torch.arange(self.longest, device=device)
        self.mask = positions < self._lengths
        self._real = self.mask.flatten().nonzero()[:, 0]
        # Padding repeats the record's own last token, so not even a NaN can cross between records.
        starts = self._lengths.cumsum(0) - self._lengths
        self._source = (starts + positions.minimum(self._lengths - 1)).flatten()

    @staticmethod
    def one_each(vectors: Tensor) -> "Layout":
        return Layout(np.ones(len(vectors), np.int64), vectors.device)

    def pad(self, packed: Tensor) -> Tensor:
        spread = packed if self.is_even else packed.index_select(0, self._source)
        return spread.unflatten(0, (self.records, self.longest))

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return self.filled(flat if self.is_even else flat.index_select(0, self._real))

    def filled(self, tokens: Tensor) -> Tensor:
        """The packed matrix that holds these tokens."""
        return tokens

    def pool(self, packed: Tensor) -> Tensor:
        if self.token == 0:
            return self.first_tokens(packed)
        if self.token:
            return packed.index_select(0, self._lengths.cumsum(0)[:, 0] + self.token)
        shares = self.mask.to(packed.dtype) / self._lengths
        return (shares[:, None] @ self.pad(packed))[:, 0]

    def first_tokens(self, packed: Tensor) -> Tensor:
        return packed.index_select(0, self._source[:: self.longest])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: "Layout") -> Tensor:
        """Of packed [tokens, heads, features]. The keys and values are laid out as `context`."""
        mask = None if context.is_even else context.mask[:, None, None]
        padded = self.pad(query), context.pad(key), context.pad(value)
        return self.pack(attention(*padded, attn_mask=mask).flatten(2))

    def outer_sums(self, left: Tensor, right: Tensor) -> Tensor:
        """For each record, the sum over its tokens of the outer product of two packed tensors."""
        if left.shape[1] > right.shape[1]:
            return self.outer_sums(right, left).mT
        return (self.pad(left) * self.mask[..., None]).mT @ self.pad(right)


class FixedLayout(Layout):
    """A record meets the same arithmetic, to the last bit, whatever else is in its micro-batch.

    Coarse rounding turns a last bit into a whole step. If that bit depended on the batch, one unit
    would move the gradients of all the others, past the clip. So every matrix has `rows` rows, a
    record is never padded to another's length, and what has a row for each record is in float64.
    """

    def __init__(
        self, lengths: Rows, device: torch.device, token: int | None, arithmetic: Arithmetic
    ) -> None:
        super().__init__(lengths, device, token)
        self.is_even = False
        self._shapes = [(len([*same]), length) for length, same in groupby(lengths.tolist())]
        rows = arithmetic.rows or 0
        rows //= 2 if arithmetic.halves and self.tokens <= rows // 2 else 1
        self._filler, self._arithmetic = max(0, rows - self.tokens), arithmetic

    def of(self, rows: Tensor) -> "FixedLayout":
        """That of a module's input. An expert reads only some of a lone record's tokens."""
        if len(rows) == self.tokens + self._filler:
            return self
        if self.records > 1:
            raise ValueError("a module reads the tokens of several records in an order of its own")
        return FixedLayout(np.array([len(rows)]), rows.device, None, Arithmetic("fp32", None))

    def filled(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens, tokens.new_zeros(self._filler, *tokens.shape[1:])])

    def pool(self, packed: Tensor) -> Tensor:
        if self.token is not None:
            return super().pool(packed).double()
        return torch.cat([run.mean(1, dtype=torch.float64) for run in self._runs(packed)])

    def first_tokens(self, packed: Tensor) -> Tensor:
        return super().first_tokens(packed).double()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Layout) -> Tensor:
        return self.by_run(attention, *map(widened, (query, key, value))).flatten(1)

    def by_run(
        self, function: Callable[..., Tensor], *packed: Tensor, alone: bool = False
    ) -> Tensor:
        """Packs what `function` makes of [records, length, ...] tensors."""
        is_alone = alone or self._arithmetic.alone
        runs = [self._runs(each) for each in packed]
        runs = (
            [[one for run in each for one in run.split(1)] for each in runs] if is_alone else runs
        )
        parts = [function(*run).flatten(0, 1) for run in zip(*runs, strict=True)]
        return torch.cat([*parts, parts[0].new_zeros(self._filler, *parts[0].shape[1:])])

    def outer_sums(self, left: Tensor, right: Tensor) -> Tensor:
        if left.is_cpu:
            left, right = widened(left), widened(right)
        kind = torch.promote_types(left.dtype, torch.float32)
        sums = left.new_empty(self.records, left.shape[1], right.shape[1], dtype=kind)
        parts = sums.split([count for count, _ in self._shapes])
        for part, one, other in zip(parts, self._runs(left), self._runs(right), strict=True):
            wide_product(one.mT, other, out=part)
        return sums

    def _runs(self, packed: Tensor) -> list[Tensor]:
        """Views of [records, length, ...], one for each run of records of the same length."""
        *parts, _ = packed.split(
            [*(count * length for count, length in self._shapes), self._filler]
        )
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]


def layout_of(
    lengths: Rows, device: torch.device, arithmetic: Arithmetic, token: int | None = None
) -> Layout:
    if arithmetic.rows is None:
        return Layout(lengths, device, token)
    return FixedLayout(lengths, device, token, arithmetic)


def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Of [records, tokens, heads, features], with the options of torch's own function."""
    is_grouped = query.shape[2] > key.shape[2]
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    attended = functional.scaled_dot_product_attention(
        query, key, value, enable_gqa=is_grouped, **options
    )
    return attended.transpose(1, 2)
