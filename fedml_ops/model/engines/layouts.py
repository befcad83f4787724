"""Where each record's tokens are in a packed [tokens, features] matrix."""

from collections.abc import Callable
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from fedml_ops.model.corpus import Rows
from fedml_ops.model.engines.products import EXACT, Arithmetic, wide_product, widened


class Layout:
    """A record meets the same arithmetic, to the last bit, whatever else is in its micro-batch.

    Coarse rounding turns a last bit into a whole step. If that bit depended on the batch, one unit
    would move the gradients of all the others, past the clip. So every matrix has `arithmetic.rows`
    rows, a record is never padded to another's length, and pooled vectors are in float64.
    """

    def __init__(self, lengths: Rows, arithmetic: Arithmetic = EXACT) -> None:
        self.lengths, self.records, self.tokens = lengths, len(lengths), int(lengths.sum())
        self._shapes = [(len([*same]), length) for length, same in groupby(lengths.tolist())]
        rows = arithmetic.rows or 0
        if arithmetic.halves and self.tokens <= rows // 2:
            rows //= 2
        self._filler, self._alone = max(0, rows - self.tokens), arithmetic.alone

    @staticmethod
    def one_each(vectors: Tensor) -> "Layout":
        return Layout(np.ones(len(vectors), np.int64))

    def of(self, rows: Tensor) -> "Layout":
        """That of a module's input. An expert reads only some of a lone record's tokens."""
        if len(rows) == self.tokens + self._filler:
            return self
        if self.records > 1:
            raise ValueError("a module reads the tokens of several records in an order of its own")
        return Layout(np.array([len(rows)]))

    @property
    def positions(self) -> Rows:
        """Of each token within its record."""
        return np.concatenate([np.arange(length) for length in self.lengths])

    def filled(self, tokens: Tensor) -> Tensor:
        """The packed matrix that holds these tokens."""
        if not self._filler:
            return tokens
        return torch.cat([tokens, tokens.new_zeros(self._filler, *tokens.shape[1:])])

    def pool(self, packed: Tensor, token: int | None) -> Tensor:
        """Each record's mean, or its one `token`, which counts from the end if it is negative."""
        if token is None:
            return torch.cat([run.mean(1, dtype=torch.float64) for run in self._runs(packed)])
        places = self.lengths.cumsum() - self.lengths + token % self.lengths
        return packed.index_select(0, torch.from_numpy(places).to(packed.device)).double()

    def by_run(
        self, function: Callable[..., Tensor], *packed: Tensor, alone: bool = False
    ) -> Tensor:
        """Packs what `function` makes of [records, length, ...] tensors."""
        runs = [self._runs(each) for each in packed]
        if alone or self._alone:
            runs = [[one for run in each for one in run.split(1)] for each in runs]
        parts = [function(*run).flatten(0, 1) for run in zip(*runs, strict=True)]
        return torch.cat([*parts, parts[0].new_zeros(self._filler, *parts[0].shape[1:])])

    def outer_sums(self, left: Tensor, right: Tensor) -> Tensor:
        """For each record, the sum over its tokens of the outer product of two packed tensors."""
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
