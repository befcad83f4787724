"""The fast engine for encoders: packed tokens, cached lower layers, and few gradients."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedml_ops.common.errors import cause_of
from fedml_ops.model import head
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import Corpus, Rows
from fedml_ops.model.devices import repeatable_kernels
from fedml_ops.model.engines.base import Cache, Tensors
from fedml_ops.model.engines.encoder import EncoderEngine, Loss
from fedml_ops.model.engines.layouts import Layout
from fedml_ops.model.engines.packed import PackedEncoder
from fedml_ops.model.engines.passes import Pass, Tap
from fedml_ops.model.engines.products import EXACT, Arithmetic
from fedml_ops.model.engines.rounding import Rounding, UnsupportedModelError
from fedml_ops.model.networks import peft_name
from fedml_ops.protocol.recipe import Compute, ModelSpec
from fedml_ops.serving.windows import join

_SHORT = 12
_SAME = 1e-4
"""The relative difference between two fp32 passes. Real models show about 1e-6."""


def centred_logits(pooled: Tensor, current: Pass, layout: Layout) -> Tensor:
    inputs = head.inputs(pooled, current.weights[head.CENTRE])
    logits = inputs @ current.weights[head.WEIGHT].T.to(inputs.dtype)
    current.taps[head.WEIGHT] = Tap(inputs, logits, layout)
    return logits


def stock_logits(first_tokens: Tensor, current: Pass, backbone: Backbone) -> Tensor:
    """Each stock head is two linear modules on the first token. BERT's first one stays frozen."""
    layout, parts = Layout.one_each(first_tokens), backbone.parts

    def linear(path: str, x: Tensor) -> Tensor:
        weight, bias = peft_name(f"{path}.weight"), peft_name(f"{path}.bias")
        if weight not in current.weights:
            frozen = backbone.model.get_submodule(path)
            return functional.linear(x, frozen.weight.to(x.dtype), frozen.bias.to(x.dtype))
        output = functional.linear(x, *(current.weights[n].to(x.dtype) for n in (weight, bias)))
        current.taps[weight] = Tap(x, output, layout)
        current.taps[bias] = Tap(torch.ones_like(x[:, :1]), output, layout)
        return output

    activation = getattr(torch, parts.head_activation)
    return linear(parts.head_output, activation(linear(parts.head_hidden, first_tokens)))


class Pooler:
    """Runs the layers up to the highest pooled one; those below LoRA once for each record."""

    def __init__(
        self,
        backbone: Backbone,
        spec: ModelSpec,
        model: PackedEncoder,
        arithmetic: Arithmetic,
        cache: Cache | None = None,
    ) -> None:
        self.backbone, self.spec, self.cache = backbone, spec, cache
        self._model, self._arithmetic = model, arithmetic
        self._top = max(spec.pool_layers, default=backbone.depth)

    @property
    def _frozen_depth(self) -> int:
        return min(self.spec.layers, default=max(0, self._top - 1))

    def frozen_features(self, corpus: Corpus, rows: Rows) -> Tensor:
        def compute(rows: Rows) -> Sequence[Tensor]:
            features = self.pooled(corpus, rows, Pass({})).to(self.backbone.dtype)
            return features.split(self._vectors(corpus, rows).tolist())

        width = self.backbone.width * self.spec.pooled_vectors
        return torch.cat(self._cached("pooled", width, corpus, rows, compute))

    def pooled(self, corpus: Corpus, rows: Rows, current: Pass) -> Tensor:
        layout = Layout(corpus.lengths[rows], self._arithmetic)
        x, below = self._frozen_state(corpus, rows, layout)
        states = self._model.states(x, range(self._frozen_depth, self._top), layout, current)
        if self.spec.head == "stock":
            return layout.pool(states[-1], 0)
        return join([*below, *self._read(states, self._frozen_depth, corpus, rows, layout)])

    def _vectors(self, corpus: Corpus, rows: Rows) -> Rows:
        """How many rows of features each has."""
        return np.ones_like(rows)

    def _read(
        self, states: Sequence[Tensor], first: int, corpus: Corpus, rows: Rows, layout: Layout
    ) -> list[Tensor]:
        """The vectors that the head takes from the hidden states numbered from `first`."""
        pooled = -corpus.mask_from_end if corpus.mask_from_end else None
        tokens = (pooled, 0) if self.spec.pool_first_token else (pooled,)
        read = (x for index, x in enumerate(states, first) if index in self.spec.pool_layers)
        return [layout.pool(x, token) for x in read for token in tokens]

    @torch.no_grad()
    def _frozen_state(
        self, corpus: Corpus, rows: Rows, layout: Layout
    ) -> tuple[Tensor, list[Tensor]]:
        """The tokens that enter the lowest LoRA layer, and the pooled states below it."""

        def run(rows: Rows) -> tuple[Tensor, list[Tensor]]:
            layout = Layout(corpus.lengths[rows], self._arithmetic)
            x = layout.filled(self._model.embedded(corpus.padded(rows, self.backbone.device)))
            *lower, x = self._model.states(x, range(self._frozen_depth), layout, Pass({}))
            return x, self._read(lower, 0, corpus, rows, layout)

        def by_record(rows: Rows) -> Sequence[Tensor]:
            (x, read), lengths = run(rows), corpus.lengths[rows].tolist()
            return [
                torch.cat([*(vector[i : i + 1].to(x.dtype) for vector in read), tokens])
                for i, tokens in enumerate(x[: sum(lengths)].split(lengths))
            ]

        is_needed_again = self.spec.layers or self.spec.head == "stock"
        if self.cache is None or self._frozen_depth == 0 or not is_needed_again:
            return run(rows)
        below = sum(layer < self._frozen_depth for layer in self.spec.pool_layers)
        below *= 1 + self.spec.pool_first_token
        what = f"layer {self._frozen_depth}"
        states = self._cached(what, self.backbone.width, corpus, rows, by_record)
        read = torch.stack([state[:below] for state in states], 1).double().unbind()
        return layout.filled(torch.cat([state[below:] for state in states])), list(read)

    def _cached(
        self,
        what: str,
        width: int,
        corpus: Corpus,
        rows: Rows,
        compute: Callable[[Rows], Sequence[Tensor]],
    ) -> list[Tensor]:
        """One matrix of `width` columns for each of `rows`, computed only where none is stored."""
        if self.cache is None:
            return list(compute(rows))
        pooling = (self.spec.pool_layers, self.spec.pool_first_token, corpus.mask_from_end)
        model = self.backbone.fingerprint, self.backbone.config_sha256
        settings: tuple[object, ...] = (model, self._arithmetic.precision, pooling, what)
        settings += ("words",) * self.spec.tags_words
        recipe = hashlib.sha256(repr(settings).encode()).digest()
        inputs = (corpus.tokens_of(r).tobytes() + corpus.targets_of(r).tobytes() for r in rows)
        keys = [hashlib.sha256(each).digest() for each in inputs]
        found = {
            i: torch.frombuffer(bytearray(stored), dtype=self.backbone.dtype).view(-1, width)
            for i, stored in enumerate(self.cache.get(recipe, keys))
            if stored is not None
        }
        if missing := [i for i in range(len(rows)) if i not in found]:
            found |= zip(missing, compute(rows[np.array(missing)]), strict=True)
            self.cache.put(recipe, {keys[i]: found[i].cpu().numpy().tobytes() for i in missing})
        return [found[i].to(self.backbone.device) for i in range(len(rows))]


class FastEncoder(Rounding, EncoderEngine):
    """`auto` rounds only LoRA's steps. Features and predictions are those of a served model.

    Raises:
        UnsupportedModelError: It differs from the library, or lets a record move another.
    """

    name = "fast"
    _pooler = Pooler

    def __init__(
        self, backbone: Backbone, spec: ModelSpec, compute: Compute, loss: Loss, cache: Cache | None
    ) -> None:
        super().__init__(backbone, spec, compute, loss)
        if spec.head == "stock" and not backbone.architecture:
            raise UnsupportedModelError(backbone.name, "it does not know its stock head")
        try:
            self._exact = PackedEncoder(backbone, "fp32")
            self._reading = self._pooler(backbone, spec, self._exact, EXACT)
            self._compare_with_the_library()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Each architecture fails in its own way.
            raise UnsupportedModelError(backbone.name, cause_of(error)) from error
        self._choose_arithmetic(compute.precision)
        if compute.precision != "auto":
            self._reading = self._training
        # Only now, or the cache would answer for the kernels that are checked.
        self._training.cache = self._reading.cache = cache

    @torch.no_grad()
    def _compare_with_the_library(self) -> None:
        longest, weights = self.spec.max_length, self._random_weights()
        short = min(longest, max(_SHORT, self._invented().mask_from_end or 0))
        corpus, rows = self._invented_rows([short, longest]), np.arange(2)
        self.network.eval().load(weights)
        own = self._logits if self.spec.head == "stock" else self._features
        expected = torch.cat([self._plain(corpus, row) for row in rows[:, None]])
        found = own(corpus, rows, weights)
        if not ((found - expected).norm(dim=1) <= _SAME * expected.norm(dim=1)).all():
            raise ValueError("its outputs are not the library's")
        corpus.tokens[:, short:] = corpus.tokens[:, :1]
        if not torch.equal(found[0], own(corpus, rows, weights)[0]):
            raise ValueError("a record's tokens reach the next record")

    def _plain(self, corpus: Corpus, rows: Rows) -> Tensor:
        """The library's own logits, or for the centred head its features."""
        plain = self.network.forward if self.spec.head == "stock" else self.network.pooled
        return plain(**corpus.padded(rows, self.backbone.device))

    def _use(self, arithmetic: Arithmetic) -> None:
        model = self._exact
        if arithmetic.precision != "fp32":
            model = PackedEncoder(self.backbone, arithmetic.precision, like=model)
        self._training = self._pooler(self.backbone, self.spec, model, arithmetic)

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
        with repeatable_kernels(self.backbone.device):
            logits = self._forward(self._training, corpus, rows, current)
            errors = self.loss.errors(logits.detach(), self._labels(corpus, rows))
            return [corpus.chunk_sums(g, rows) for g in current.gradients(trained, logits, errors)]

    def _forward(self, encoder: Pooler, corpus: Corpus, rows: Rows, current: Pass) -> Tensor:
        pooled = encoder.pooled(corpus.chunks, corpus.chunks_of(rows), current)
        if self.spec.head == "stock":
            return corpus.chunk_means(stock_logits(pooled, current, self.backbone), rows)
        return corpus.chunk_means(centred_logits(pooled, current, Layout.one_each(pooled)), rows)
