"""The fast engine for taggers. Without LoRA, the words' features come from the cache."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedml_ops.model.corpus import Corpus, Rows
from fedml_ops.model.engines.base import Tensors
from fedml_ops.model.engines.fast_encoder import FastEncoder, Pooler, centred_logits
from fedml_ops.model.engines.layouts import Layout
from fedml_ops.model.engines.passes import Pass
from fedml_ops.model.engines.tagger import TaggerEngine
from fedml_ops.model.networks import has_lora, is_lora


class _TargetReader(Pooler):
    """It gives a row for each target, and pools nothing."""

    @property
    def _frozen_depth(self) -> int:
        return min(super()._frozen_depth, *self.spec.pool_layers)

    def _vectors(self, corpus: Corpus, rows: Rows) -> Rows:
        return corpus.target_lengths[rows]

    def _read(
        self, states: Sequence[Tensor], first: int, corpus: Corpus, rows: Rows, layout: Layout
    ) -> list[Tensor]:
        places = torch.from_numpy(np.flatnonzero(np.hstack([*map(corpus.targets_of, rows)])))
        read = (x for index, x in enumerate(states, first) if index in self.spec.pool_layers)
        return [x.index_select(0, places.to(x.device)).double() for x in read]


class FastTagger(TaggerEngine, FastEncoder):
    _pooler = _TargetReader

    def _plain(self, corpus: Corpus, rows: Rows) -> Tensor:
        return self._means(self._at_targets(self.network.pooled, corpus, rows), corpus, rows)

    def _frozen_features(self, corpus: Corpus, rows: Rows) -> Tensor:
        return self._means(super()._frozen_features(corpus, rows), corpus, rows)

    def _features(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        return self._means(super()._features(corpus, rows, weights), corpus, rows)

    def _target_logits(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        return self._forward(self._reading, corpus, rows, Pass.of(self.spec, weights))

    def _weighted_gradients(
        self, corpus: Corpus, rows: Rows, weights: Tensors, trained: Sequence[str], shares: Tensor
    ) -> Sequence[Tensor]:
        current = Pass.of(self.spec, weights, trained, dropout=True)
        logits = self._forward(self._training, corpus, rows, current)
        loss = (self._window_losses(logits, corpus, rows) * shares).sum()
        return torch.autograd.grad(loss, [current.weights[name] for name in trained])

    def _forward(self, encoder: Pooler, corpus: Corpus, rows: Rows, current: Pass) -> Tensor:
        weights = current.weights
        if has_lora(weights) or any(w.requires_grad for n, w in weights.items() if is_lora(n)):
            features = encoder.pooled(corpus, rows, current)
        else:
            features = self._reading.frozen_features(corpus, rows)
        return centred_logits(features, current, Layout(corpus.target_lengths[rows]))
