"""The fast engine for causal models: packed tokens, and gradients for trained weights only."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from fedml_ops.common.errors import cause_of
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import Corpus, PackedRowSize, Rows
from fedml_ops.model.devices import repeatable_kernels
from fedml_ops.model.engines.base import Tensors
from fedml_ops.model.engines.decoder import DecoderEngine
from fedml_ops.model.engines.layouts import Layout
from fedml_ops.model.engines.packed import LogitCurve, PackedDecoder
from fedml_ops.model.engines.passes import Pass
from fedml_ops.model.engines.products import EXACT, Arithmetic
from fedml_ops.model.engines.rounding import Rounding, UnsupportedModelError
from fedml_ops.model.engines.vocabulary import Shortlist, Vocabulary
from fedml_ops.protocol.recipe import Compute, ModelSpec
from fedml_ops.serving import writing

_SHORT, _FEWEST_TARGETS = 12, 128
_SAME_LOSS = 1e-3
"""In nats, between two fp32 passes. Real models show about 1e-5."""
_STORED_MULTIPLE = 16


class FastDecoder(Rounding, DecoderEngine):
    """int8 is too coarse for a score, so it takes the steps alone.

    Raises:
        UnsupportedModelError: It differs from the library on records of up to `longest` tokens.
    """

    name = "fast"

    def __init__(
        self,
        backbone: Backbone,
        spec: ModelSpec,
        compute: Compute,
        *,
        checkpoints: bool = False,
        longest: int | None = None,
    ) -> None:
        super().__init__(backbone, spec, compute)
        self.checkpoints, self._multiple = checkpoints, 1
        self._choose_packing(longest or spec.max_length)
        self._choose_arithmetic(compute.precision)

    @torch.no_grad()
    def _choose_packing(self, longest: int) -> None:
        """Records share a row only if nothing but attention lets tokens meet.

        Convolutions, state spaces, experts and rotary frequencies that follow the longest position
        all do. Such a model takes one record at a time, with the library's own attention.
        """
        short, weights = min(_SHORT, longest), self._random_weights()
        corpus = self._invented_rows([longest, short])
        self.network.eval().load(weights)
        expected = torch.cat([self._plain_losses(corpus, row) for row in range(2)])
        layers = self.backbone.model.get_decoder()
        has_matrices_only = all(weight.ndim <= 2 for weight in layers.parameters())
        fault = "its loss is not the library's"
        for packs in (True, False) if has_matrices_only else (False,):
            self._packs, self.one_at_a_time = packs, not packs
            try:
                self._exact = PackedDecoder(self.backbone, "fp32", packs=packs)
                batches = [np.arange(2)] if packs else np.arange(2)[:, None]
                found = [self._exact_states(corpus, rows, weights) for rows in batches]
                states, targets = (torch.cat(parts) for parts in zip(*found, strict=True))
                losses = self._vocabulary_in("fp32").scores(states, targets)[:, 0]
                if torch.allclose(losses, expected, rtol=_SAME_LOSS, atol=_SAME_LOSS) and (
                    not packs or self._ignores_neighbours(states, longest, short, weights)
                ):
                    return
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Each architecture fails in its own way.
                fault = cause_of(error)
        raise UnsupportedModelError(self.backbone.name, fault)

    def _plain_losses(self, corpus: Corpus, row: int) -> Tensor:
        is_target = corpus.is_target[corpus.starts[row] : corpus.starts[row + 1]].tolist()
        ids = corpus.tokens_of(row)[0].tolist()
        return writing.target_scores(self.network.adapted, ids, is_target)[:, 0]

    def _ignores_neighbours(
        self, states: Tensor, longest: int, short: int, weights: Tensors
    ) -> bool:
        """Whether the short record's last bits stay as they are behind as many other tokens."""
        half = longest // 2
        others = self._invented_rows([half + 1, longest - half, short])
        count = int(others.target_lengths[-1])
        again, _ = self._exact_states(others, np.arange(3), weights)
        return torch.equal(states[-count:], again[-count:])

    def _exact_states(self, corpus: Corpus, rows: Rows, weights: Tensors) -> tuple[Tensor, Tensor]:
        with self._pass(self._exact, EXACT, corpus, rows, Pass.of(self.spec, weights)) as found:
            return found

    def _use(self, arithmetic: Arithmetic) -> None:
        backbone, precision = self.backbone, arithmetic.precision
        model = PackedDecoder(
            backbone, precision, packs=self._packs, checkpoints=self.checkpoints, like=self._exact
        )
        self._training = model, arithmetic
        self._reading = self._training if precision == "bf16" else (self._exact, EXACT)
        self._vocabulary = self._vocabulary_in(self._reading[1].precision)
        is_plain = self._exact.curve == LogitCurve(1, None)
        if precision in ("int8", "mixed"):
            self._for_errors = Shortlist(backbone) if is_plain else self._vocabulary_in(precision)
        else:
            self._for_errors = self._vocabulary
        # A GPU starts one kernel for each length in a micro-batch, so there are to be few.
        self._multiple = _STORED_MULTIPLE if self._packs and backbone.is_stored else 1

    def _vocabulary_in(self, precision: str) -> Vocabulary:
        at_once = max(_FEWEST_TARGETS, self.tokens // 8)
        return Vocabulary(self.backbone, self._exact.curve, precision, at_once)

    def _limit(self, rows: int) -> PackedRowSize:
        return PackedRowSize(self.tokens, super()._limit(rows).rows, self._multiple)

    def _token_scores(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        with self._pass(*self._reading, corpus, rows, Pass.of(self.spec, weights)) as found:
            return self._vocabulary.scores(*found)

    def _weighted_gradients(
        self, corpus: Corpus, rows: Rows, weights: Tensors, trained: Sequence[str], shares: Tensor
    ) -> Sequence[Tensor]:
        current = Pass.of(self.spec, weights, trained, dropout=True)
        leaves = [current.weights[name] for name in trained]
        with self._pass(*self._training, corpus, rows, current) as (states, targets):
            errors = self._errors(states, targets, corpus, rows, shares)
            return torch.autograd.grad(states, leaves, errors, materialize_grads=True)

    def _record_gradients(
        self,
        corpus: Corpus,
        rows: Rows,
        weights: Tensors,
        trained: Sequence[str],
        *,
        dropout: bool = True,
    ) -> list[Tensor]:
        current = Pass.of(self.spec, weights, trained, dropout=dropout, by_record=True)
        ones = weights[trained[0]].new_ones(len(rows))
        with self._pass(*self._training, corpus, rows, current) as (states, targets):
            errors = self._errors(states, targets, corpus, rows, ones)
            return current.gradients(trained, states, errors)

    def _errors(
        self, states: Tensor, targets: Tensor, corpus: Corpus, rows: Rows, shares: Tensor
    ) -> Tensor:
        """The gradient of the records' weighted losses by the targets' states."""
        counts = self._target_counts(corpus, rows)
        factors = (shares / counts).repeat_interleave(counts, output_size=len(targets))
        return self._for_errors.errors(states, targets) * factors[:, None]

    @contextmanager
    def _pass(
        self,
        model: PackedDecoder,
        arithmetic: Arithmetic,
        corpus: Corpus,
        rows: Rows,
        current: Pass,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The states that predict a target token, and the tokens.

        To fill its places, a record repeats a token. No token attends to those that follow it.
        """
        device, real = self.backbone.device, corpus.lengths[rows] - 1
        lengths = self._limit(1).taken(corpus.lengths[rows])
        layout = Layout(lengths, arithmetic)
        steps, ends = layout.positions, np.repeat(real, lengths)
        positions = np.minimum(steps, ends - 1)
        places = np.repeat(corpus.starts[rows], lengths) + positions
        is_read = (steps < ends) & corpus.is_target[places + 1]
        ids, at, read, targets = (
            torch.from_numpy(array).long().to(device)
            for array in (
                corpus.tokens[0, places],
                positions,
                np.flatnonzero(is_read),
                corpus.tokens[0, places[is_read] + 1],
            )
        )
        try:
            with repeatable_kernels(device if self._packs else torch.device("cpu")):
                states = model.states(layout.filled(ids), layout.filled(at), layout, current)
                yield states.index_select(0, read), targets
        finally:
            model.finish()
