"""The fast engine: packed tokens, cached lower layers, and gradients for trained weights only."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedml_ops.errors import InputError
from fedml_ops.schema.recipe import Compute, ModelSpec
from fedml_ops.training import head
from fedml_ops.training.backbone import Backbone
from fedml_ops.training.cache import ActivationCache
from fedml_ops.training.corpus import Corpus, Rows
from fedml_ops.training.engines.base import Engine, Tensors
from fedml_ops.training.engines.packed import Layout, Lora, PackedLayer
from fedml_ops.training.engines.products import cpu_is_x86


class FastEngine(Engine):
    """Runs the layers up to the highest pooled one; those below LoRA once for each record."""

    name = "fast"

    def __init__(
        self, backbone: Backbone, spec: ModelSpec, compute: Compute, cache: ActivationCache | None
    ) -> None:
        super().__init__(backbone, spec, compute)
        self._cache = cache
        self._precision = _precision(compute.precision, backbone.device)
        self._top = max(spec.pool_layers)
        self._frozen_depth = min(spec.layers, default=max(0, self._top - 1))
        self._layers = [PackedLayer(backbone, i, self._precision) for i in range(self._top)]

    @property
    def _tolerance(self) -> float:
        return super()._tolerance if self._precision == "fp32" else 0.5

    def _frozen_features(self, corpus: Corpus, rows: Rows) -> Tensor:
        def compute(rows: Rows) -> Sequence[Tensor]:
            return self._pooled(corpus, rows, None).split(1)

        width = self.backbone.width * self.spec.pooled_vectors
        return torch.cat(self._cached("pooled", width, corpus, rows, compute))

    def _logits(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        pooled = self._pooled(corpus, rows, self._lora(weights, dropout=False))
        return head.inputs(pooled, weights[head.CENTRE]) @ weights[head.WEIGHT].T

    def _losses(
        self, corpus: Corpus, rows: Rows, weights: Tensors, trained: Sequence[str]
    ) -> tuple[Tensor, list[Tensor]]:
        weights = _tracked(weights, trained)
        inputs = self._head_inputs(corpus, rows, weights, self._lora(weights, dropout=True))
        logits = inputs @ weights[head.WEIGHT].T
        losses = functional.cross_entropy(logits, self._labels(corpus, rows), reduction="none")
        return losses, [weights[name] for name in trained]

    def _record_gradients(
        self,
        corpus: Corpus,
        rows: Rows,
        weights: Tensors,
        trained: Sequence[str],
        *,
        dropout: bool = True,
    ) -> list[Tensor]:
        """A linear map's gradient is the outer product of its output's gradient and its input."""
        lora = self._lora(_tracked(weights, trained), dropout=dropout)
        inputs = self._head_inputs(corpus, rows, weights, lora)
        logits = inputs @ weights[head.WEIGHT].T
        errors = head.errors(logits.detach(), self._labels(corpus, rows))
        gradients = {head.WEIGHT: errors[:, :, None] * inputs.detach()[:, None, :]}
        if taps := {name: lora.taps[name] for name in trained if name != head.WEIGHT}:
            by_output = torch.autograd.grad(logits, [tap.output for tap in taps.values()], errors)
            for (name, tap), gradient in zip(taps.items(), by_output, strict=True):
                by_chunk = tap.layout.outer_sums(gradient, tap.input.detach())
                gradients[name] = corpus.chunk_sums(by_chunk, rows)
        return [gradients[name] for name in trained]

    def _head_inputs(self, corpus: Corpus, rows: Rows, weights: Tensors, lora: Lora) -> Tensor:
        """The head is linear, so the mean of the chunks' inputs gives the mean of their logits."""
        pooled = self._pooled(corpus.chunks, corpus.chunks_of(rows), lora)
        return corpus.chunk_means(head.inputs(pooled, weights[head.CENTRE]), rows)

    def _lora(self, weights: Tensors, *, dropout: bool) -> Lora:
        scale = self.spec.alpha / max(self.spec.rank, 1)
        return Lora(weights, scale, self.spec.dropout if dropout else 0.0)

    def _pooled(self, corpus: Corpus, rows: Rows, lora: Lora | None) -> Tensor:
        layout = self._layout(corpus, rows)
        x, read = self._frozen_state(corpus, rows, layout)
        if self._top == 0 or not layout.from_end:
            x, read = self._climb(x, read, range(self._frozen_depth, self._top), layout, lora)
            return head.join([*read, *self._read(self._top, x, layout)])
        last = self._top - 1
        x, read = self._climb(x, read, range(self._frozen_depth, last), layout, lora)
        top = self._layers[last].at_mask(x, layout, lora)
        return head.join([*read, *self._read(last, x, layout), top])

    def _read(self, index: int, x: Tensor, layout: Layout) -> list[Tensor]:
        """The vectors that the head takes from hidden state `index`."""
        if index not in self.spec.pool_layers:
            return []
        return [layout.pool(x), *([layout.first_tokens(x)] if self.spec.pool_first_token else [])]

    def _layout(self, corpus: Corpus, rows: Rows) -> Layout:
        return Layout(corpus.lengths[rows], self.backbone.device, corpus.mask_from_end)

    def _climb(
        self, x: Tensor, read: list[Tensor], layers: range, layout: Layout, lora: Lora | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Runs `layers`, and adds to `read` what the head takes from the states that enter them."""
        for index in layers:
            read = [*read, *self._read(index, x, layout)]
            x = self._layers[index](x, layout, lora)
        return x, read

    @torch.no_grad()
    def _frozen_state(
        self, corpus: Corpus, rows: Rows, layout: Layout
    ) -> tuple[Tensor, list[Tensor]]:
        """The tokens that enter the lowest LoRA layer, and the pooled states below it."""

        def run(rows: Rows, layout: Layout) -> tuple[Tensor, list[Tensor]]:
            batch = corpus.padded(rows, self.backbone.device)
            del batch["attention_mask"]
            x = layout.pack(self.backbone.model.embeddings(**batch))
            return self._climb(x, [], range(self._frozen_depth), layout, None)

        def by_record(rows: Rows) -> Sequence[Tensor]:
            x, read = run(rows, self._layout(corpus, rows))
            return [
                torch.cat([*(vector[i : i + 1] for vector in read), tokens])
                for i, tokens in enumerate(x.split(corpus.lengths[rows].tolist()))
            ]

        if self._cache is None or self._frozen_depth == 0 or not self.spec.layers:
            return run(rows, layout)
        below = sum(layer < self._frozen_depth for layer in self.spec.pool_layers)
        below *= 1 + self.spec.pool_first_token
        what = f"layer {self._frozen_depth}"
        states = self._cached(what, self.backbone.width, corpus, rows, by_record)
        read = torch.stack([state[:below] for state in states], 1).unbind()
        return torch.cat([state[below:] for state in states]), list(read)

    def _cached(
        self,
        what: str,
        width: int,
        corpus: Corpus,
        rows: Rows,
        compute: Callable[[Rows], Sequence[Tensor]],
    ) -> list[Tensor]:
        """One matrix of `width` columns for each of `rows`, computed only where none is stored."""
        if self._cache is None:
            return list(compute(rows))
        pooling = (self.spec.pool_layers, self.spec.pool_first_token, corpus.mask_from_end)
        forwards = "fp32" if self._precision == "mixed" else self._precision
        settings = (self.backbone.behaviour, forwards, pooling, what)
        recipe = hashlib.sha256(repr(settings).encode()).digest()
        keys = [hashlib.sha256(corpus.tokens_of(row).tobytes()).digest() for row in rows]
        found = {
            i: torch.frombuffer(bytearray(stored), dtype=self.backbone.dtype).view(-1, width)
            for i, stored in enumerate(self._cache.get(recipe, keys))
            if stored is not None
        }
        if missing := [i for i in range(len(rows)) if i not in found]:
            found |= zip(missing, compute(rows[np.array(missing)]), strict=True)
            self._cache.put(recipe, {keys[i]: found[i].cpu().numpy().tobytes() for i in missing})
        return [found[i].to(self.backbone.device) for i in range(len(rows))]


def _tracked(weights: Tensors, trained: Sequence[str]) -> Tensors:
    return weights | {name: weights[name].detach().requires_grad_() for name in trained}


def _precision(wanted: str, device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    has_int8 = not on_gpu and cpu_is_x86()
    if wanted == "auto":
        if on_gpu and torch.cuda.is_bf16_supported(False):
            return "bf16"
        return "mixed" if has_int8 else "fp32"
    if wanted in ("mixed", "int8") and not has_int8:
        raise InputError(f"training.precision: {wanted} needs an x86 CPU with AVX2. Use auto.")
    return wanted
