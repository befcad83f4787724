"""The engines that run the PEFT model itself, and so any encoder: Opacus's hooks, and a loop."""

import warnings
from collections.abc import Sequence

import torch
from opacus import GradSampleModule
from torch import Tensor

from fedml_ops.model.corpus import Corpus, Rows
from fedml_ops.model.engines.base import Engine, Tensors


class OpacusEngine(Engine):
    name = "opacus"

    def _frozen_features(self, corpus: Corpus, rows: Rows) -> Tensor:
        with self.classifier.eval().adapted.disable_adapter():
            return self.classifier.pooled(**corpus.padded(rows, self.backbone.device))

    def _features(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        self.classifier.eval().load(weights)
        return self.classifier.pooled(**corpus.padded(rows, self.backbone.device))

    def _logits(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        self.classifier.eval().load(weights)
        return self.classifier.forward(**corpus.padded(rows, self.backbone.device))

    def _losses(
        self, corpus: Corpus, rows: Rows, weights: Tensors, trained: Sequence[str]
    ) -> tuple[Tensor, list[Tensor]]:
        leaves = self._prepare(weights, trained, dropout=True)
        return self._forward(corpus, rows), leaves

    def _record_gradients(
        self,
        corpus: Corpus,
        rows: Rows,
        weights: Tensors,
        trained: Sequence[str],
        *,
        dropout: bool = True,
    ) -> list[Tensor]:
        leaves = self._prepare(weights, trained, dropout=dropout)
        hooked = GradSampleModule(self.classifier, loss_reduction="sum", strict=False)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook is firing")
                self._forward(corpus, rows).sum().backward()
            samples = [getattr(leaf, "grad_sample", None) for leaf in leaves]
        finally:
            hooked.to_standard_module()
            self.classifier.zero_grad()
        return [
            leaf.new_zeros(len(rows), *leaf.shape)
            if sample is None
            else corpus.chunk_sums(sample, rows)
            for leaf, sample in zip(leaves, samples, strict=True)
        ]

    def _prepare(self, weights: Tensors, trained: Sequence[str], *, dropout: bool) -> list[Tensor]:
        """Opacus hooks only modules in training mode. The backbone's dropout stays off."""
        self.classifier.load(weights)
        for name, weight in self.classifier.weights.items():
            weight.requires_grad_(name in trained)
        for name, module in self.classifier.named_modules():
            is_trained = any(weight.requires_grad for weight in module.parameters(recurse=False))
            module.training = is_trained or (dropout and ".lora_dropout." in name)
        return [self.classifier.weights[name] for name in trained]

    @torch.enable_grad()
    def _forward(self, corpus: Corpus, rows: Rows) -> Tensor:
        batch = corpus.chunks.padded(corpus.chunks_of(rows), self.backbone.device)
        logits = corpus.chunk_means(self.classifier.forward(**batch), rows)
        return self.loss.losses(logits, self._labels(corpus, rows))


class LoopEngine(OpacusEngine):
    """Plain autograd, a record at a time: for modules that a batch shares, as DeBERTa's are."""

    name = "loop"
    _one_at_a_time = True

    def _record_gradients(
        self,
        corpus: Corpus,
        rows: Rows,
        weights: Tensors,
        trained: Sequence[str],
        *,
        dropout: bool = True,
    ) -> list[Tensor]:
        leaves = self._prepare(weights, trained, dropout=dropout)
        by_record = [
            torch.autograd.grad(self._forward(corpus, row), leaves, materialize_grads=True)
            for row in rows[:, None]
        ]
        return [torch.stack(gradients) for gradients in zip(*by_record, strict=True)]
