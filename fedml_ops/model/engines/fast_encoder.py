"""The fast engine for encoders: packed tokens, cached lower layers, and few gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import Corpus, Rows
from fedml_ops.model.engines.base import Cache, Tensors
from fedml_ops.model.engines.encoder import EncoderEngine, Loss
from fedml_ops.model.engines.heads import centred_logits, stock_logits
from fedml_ops.model.engines.packed_encoder import PackedEncoder
from fedml_ops.model.engines.passes import Pass
from fedml_ops.model.engines.products import Arithmetic
from fedml_ops.model.engines.rounding import Rounding
from fedml_ops.protocol.recipe import Compute, ModelSpec


class FastEncoder(Rounding, EncoderEngine):
    """`auto` rounds only LoRA's steps. Features and predictions are those of a served model."""

    name = "fast"

    def __init__(
        self, backbone: Backbone, spec: ModelSpec, compute: Compute, loss: Loss, cache: Cache | None
    ) -> None:
        super().__init__(backbone, spec, compute, loss)
        self._choose_arithmetic(compute.precision)
        self._training.cache = (
            cache  # Only now, or it would answer for the kernels that are checked.
        )
        self._reading = self._training
        if compute.precision == "auto":
            self._reading = PackedEncoder(backbone, spec, Arithmetic("fp32", None), cache)

    def _use(self, arithmetic: Arithmetic) -> None:
        self._training = PackedEncoder(self.backbone, self.spec, arithmetic, None)

    def _frozen_features(self, corpus: Corpus, rows: Rows) -> Tensor:
        return self._reading.frozen_features(corpus, rows)

    def _features(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        pooled = self._reading.pooled(corpus, rows, Pass.of(self.spec, weights))
        return pooled.to(self.backbone.dtype)

    def _logits(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        logits = self._forward(self._reading, corpus, rows, Pass.of(self.spec, weights))
        return logits.to(self.backbone.dtype)

    def _weighted_gradients(
        self, corpus: Corpus, rows: Rows, weights: Tensors, trained: Sequence[str], shares: Tensor
    ) -> Sequence[Tensor]:
        current = Pass.of(self.spec, weights, trained, dropout=True)
        logits = self._forward(self._training, corpus, rows, current)
        loss = (self.loss.losses(logits, self._labels(corpus, rows)) * shares).sum()
        return torch.autograd.grad(loss, [current.weights[name] for name in trained])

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
        logits = self._forward(self._training, corpus, rows, current)
        errors = self.loss.errors(logits.detach(), self._labels(corpus, rows))
        return [corpus.chunk_sums(g, rows) for g in current.gradients(trained, logits, errors)]

    def _forward(self, encoder: PackedEncoder, corpus: Corpus, rows: Rows, current: Pass) -> Tensor:
        pooled = encoder.pooled(corpus.chunks, corpus.chunks_of(rows), current)
        if self.spec.head == "stock":
            return corpus.chunk_means(stock_logits(pooled, current, self.backbone), rows)
        return corpus.chunk_means(centred_logits(pooled, current), rows)
