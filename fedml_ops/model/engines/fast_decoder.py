"""The fast engine for causal models: packed tokens, and gradients for trained weights only."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedml_ops.model.architectures import DecoderParts
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import Corpus, Rows
from fedml_ops.model.engines.base import Tensors
from fedml_ops.model.engines.decoder import DecoderEngine
from fedml_ops.model.engines.layouts import layout_of
from fedml_ops.model.engines.packed_decoder import PackedDecoder, TargetRows
from fedml_ops.model.engines.passes import Pass
from fedml_ops.model.engines.products import Arithmetic
from fedml_ops.model.engines.rounding import Rounding
from fedml_ops.model.engines.vocabulary import Shortlist, Vocabulary
from fedml_ops.protocol.recipe import Compute, ModelSpec


class FastDecoder(Rounding, DecoderEngine):
    """int8 is too coarse for a score, so it takes the steps alone."""

    name = "fast"

    def __init__(
        self, backbone: Backbone, spec: ModelSpec, compute: Compute, parts: DecoderParts
    ) -> None:
        super().__init__(backbone, spec, compute)
        self._parts = parts
        self._choose_arithmetic(compute.precision)

    def _use(self, arithmetic: Arithmetic) -> None:
        backbone, precision = self.backbone, arithmetic.precision
        scored = arithmetic if precision == "bf16" else Arithmetic("fp32", None)
        self._training, self._reading = (
            PackedDecoder(backbone, self._parts, each, self.spec.max_length)
            for each in (arithmetic, scored)
        )
        self._vocabulary = Vocabulary(backbone, scored.precision)
        self._for_errors = (
            Shortlist(backbone) if precision in ("int8", "mixed") else self._vocabulary
        )

    def _token_scores(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        current = Pass.of(self.spec, weights)
        return self._vocabulary.scores(*self._states(self._reading, corpus, rows, current))

    def _weighted_gradients(
        self, corpus: Corpus, rows: Rows, weights: Tensors, trained: Sequence[str], shares: Tensor
    ) -> Sequence[Tensor]:
        current = Pass.of(self.spec, weights, trained, dropout=True)
        leaves = [current.weights[name] for name in trained]
        states, errors = self._errors(corpus, rows, current, shares)
        return torch.autograd.grad(states, leaves, errors)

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
        return current.gradients(trained, *self._errors(corpus, rows, current, ones))

    def _errors(
        self, corpus: Corpus, rows: Rows, current: Pass, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The targets' states, and by those, the gradient of the records' weighted losses."""
        states, targets = self._states(self._training, corpus, rows, current)
        counts = self._target_counts(corpus, rows)
        factors = (shares / counts).repeat_interleave(counts)
        return states, self._for_errors.errors(states, targets) * factors[:, None]

    def _states(
        self, decoder: PackedDecoder, corpus: Corpus, rows: Rows, current: Pass
    ) -> tuple[Tensor, Tensor]:
        """Those that predict a target token, and the tokens. A record's last predicts nothing."""
        lengths, device = corpus.lengths[rows] - 1, self.backbone.device
        layout = layout_of(lengths, device, decoder.rows)
        positions = np.concatenate([np.arange(length) for length in lengths])
        places = np.repeat(corpus.starts[rows], lengths) + positions
        is_read = positions >= np.repeat(lengths - corpus.target_lengths[rows], lengths)
        ids, at, read, targets = (
            torch.from_numpy(array).long().to(device)
            for array in (
                corpus.tokens[0, places],
                positions,
                np.flatnonzero(is_read),
                corpus.tokens[0, places[is_read] + 1],
            )
        )
        predicting = TargetRows(read, layout_of(corpus.target_lengths[rows], device, decoder.rows))
        return decoder(layout.filled(ids), layout.filled(at), layout, predicting, current), targets
