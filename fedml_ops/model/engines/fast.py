"""The fast engine: packed tokens, cached lower layers, and gradients for trained weights only."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedml_ops.errors import InputError
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import Corpus, Rows
from fedml_ops.model.engines.base import Cache, Engine, Tensors
from fedml_ops.model.engines.heads import centred_logits, stock_logits
from fedml_ops.model.engines.packed import Layout, PackedLayer, Pass
from fedml_ops.model.engines.products import cpu_is_x86
from fedml_ops.protocol.recipe import Compute, ModelSpec
from fedml_ops.serving.pooling import join


class FastEngine(Engine):
    """Runs the layers up to the highest pooled one; those below LoRA once for each record."""

    name = "fast"

    def __init__(
        self, backbone: Backbone, spec: ModelSpec, compute: Compute, cache: Cache | None
    ) -> None:
        super().__init__(backbone, spec, compute)
        self._cache = cache
        self._precision = _precision(compute.precision, backbone.device, lora=bool(spec.layers))
        # A batch's shape changes the last bit of a record's activations. Coarse rounding turns
        # that into whole steps, so one unit would move the others' gradients, past the clip.
        self._one_at_a_time = self._precision != "fp32"
        self._top = max(spec.pool_layers, default=backbone.depth)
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

    def _features(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        return self._pooled(corpus, rows, self._pass(weights, dropout=False))

    def _logits(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        return self._forward(corpus, rows, self._pass(weights, dropout=False))

    def _losses(
        self, corpus: Corpus, rows: Rows, weights: Tensors, trained: Sequence[str]
    ) -> tuple[Tensor, list[Tensor]]:
        weights = _tracked(weights, trained)
        logits = self._forward(corpus, rows, self._pass(weights, dropout=True))
        losses = self.loss.losses(logits, self._labels(corpus, rows))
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
        current = self._pass(_tracked(weights, trained), dropout=dropout)
        logits = self._forward(corpus, rows, current)
        errors = self.loss.errors(logits.detach(), self._labels(corpus, rows))
        taps = [current.taps[name] for name in trained]
        by_output = torch.autograd.grad(logits, [tap.output for tap in taps], errors)
        return [
            corpus.chunk_sums(tap.layout.outer_sums(gradient, tap.input.detach()), rows)
            for tap, gradient in zip(taps, by_output, strict=True)
        ]

    def _forward(self, corpus: Corpus, rows: Rows, current: Pass) -> Tensor:
        pooled = self._pooled(corpus.chunks, corpus.chunks_of(rows), current)
        if self.spec.head == "stock":
            return corpus.chunk_means(stock_logits(pooled, current, self.backbone), rows)
        return corpus.chunk_means(centred_logits(pooled, current), rows)

    def _pass(self, weights: Tensors, *, dropout: bool) -> Pass:
        scale = self.spec.alpha / max(self.spec.rank, 1)
        return Pass(weights, scale, self.spec.dropout if dropout else 0.0)

    def _pooled(self, corpus: Corpus, rows: Rows, current: Pass | None) -> Tensor:
        layout = self._layout(corpus, rows)
        x, read = self._frozen_state(corpus, rows, layout)
        if self._top == 0 or layout.token is None:
            x, read = self._climb(x, read, range(self._frozen_depth, self._top), layout, current)
            return join([*read, *self._read(self._top, x, layout)])
        last = self._top - 1
        x, read = self._climb(x, read, range(self._frozen_depth, last), layout, current)
        top = self._layers[last].at_token(x, layout, current)
        if self.spec.head == "stock":
            return top
        return join([*read, *self._read(last, x, layout), top])

    def _read(self, index: int, x: Tensor, layout: Layout) -> list[Tensor]:
        """The vectors that the head takes from hidden state `index`."""
        if index not in self.spec.pool_layers:
            return []
        return [layout.pool(x), *([layout.first_tokens(x)] if self.spec.pool_first_token else [])]

    def _layout(self, corpus: Corpus, rows: Rows) -> Layout:
        mask = -corpus.mask_from_end if corpus.mask_from_end else None
        token = 0 if self.spec.head == "stock" else mask
        return Layout(corpus.lengths[rows], self.backbone.device, token)

    def _climb(
        self, x: Tensor, read: list[Tensor], layers: range, layout: Layout, current: Pass | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Runs `layers`, and adds to `read` what the head takes from the states that enter them."""
        for index in layers:
            read = [*read, *self._read(index, x, layout)]
            x = self._layers[index](x, layout, current)
        return x, read

    @torch.no_grad()
    def _frozen_state(
        self, corpus: Corpus, rows: Rows, layout: Layout
    ) -> tuple[Tensor, list[Tensor]]:
        """The tokens that enter the lowest LoRA layer, and the pooled states below it."""

        def run(rows: Rows, layout: Layout) -> tuple[Tensor, list[Tensor]]:
            batch = corpus.padded(rows, self.backbone.device)
            del batch["attention_mask"]
            x = layout.pack(self.backbone.model.base_model.embeddings(**batch))
            return self._climb(x, [], range(self._frozen_depth), layout, None)

        def by_record(rows: Rows) -> Sequence[Tensor]:
            x, read = run(rows, self._layout(corpus, rows))
            return [
                torch.cat([*(vector[i : i + 1] for vector in read), tokens])
                for i, tokens in enumerate(x.split(corpus.lengths[rows].tolist()))
            ]

        is_needed_again = self.spec.layers or self.spec.head == "stock"
        if self._cache is None or self._frozen_depth == 0 or not is_needed_again:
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
        model = self.backbone.fingerprint, self.backbone.config_sha256
        settings = (model, self._precision, pooling, what)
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


def _precision(wanted: str, device: torch.device, *, lora: bool) -> str:
    if wanted in ("mixed", "int8") and not (device.type == "cpu" and cpu_is_x86()):
        raise InputError(f"training.precision: {wanted} needs an x86 CPU with AVX2. Use auto.")
    # Without LoRA nothing goes backwards through the encoder, so `mixed` has nothing to round.
    return "fp32" if wanted == "auto" or (wanted == "mixed" and not lora) else wanted
