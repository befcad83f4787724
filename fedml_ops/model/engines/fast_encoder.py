"""The fast engine for encoders: packed tokens, cached lower layers, and few gradients."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedml_ops.model import head
from fedml_ops.model.architectures import ROLES
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import Corpus, Rows
from fedml_ops.model.engines.base import Cache, Tensors
from fedml_ops.model.engines.encoder import EncoderEngine, Loss
from fedml_ops.model.engines.layouts import Layout, layout_of
from fedml_ops.model.engines.passes import Pass, Tap
from fedml_ops.model.engines.products import Arithmetic, frozen_product
from fedml_ops.model.engines.rounding import Rounding
from fedml_ops.model.networks import peft_name
from fedml_ops.protocol.recipe import Compute, ModelSpec
from fedml_ops.serving.windows import join


def centred_logits(pooled: Tensor, current: Pass) -> Tensor:
    inputs = head.inputs(pooled, current.weights[head.CENTRE])
    logits = inputs @ current.weights[head.WEIGHT].T.to(inputs.dtype)
    current.taps[head.WEIGHT] = Tap(inputs, logits, Layout.one_each(pooled))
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


class PackedEncoder:
    """Runs the layers up to the highest pooled one; those below LoRA once for each record.

    Records lie end to end in one [tokens, features] matrix, so no matrix product sees padding. Only
    attention, a small part of the work, looks at them padded.
    """

    def __init__(
        self, backbone: Backbone, spec: ModelSpec, arithmetic: Arithmetic, cache: Cache | None
    ) -> None:
        self.backbone, self.spec, self.cache = backbone, spec, cache
        self._precision, self._rows, self._arithmetic = *arithmetic[:2], arithmetic
        self._top = max(spec.pool_layers, default=backbone.depth)
        self._frozen_depth = min(spec.layers, default=max(0, self._top - 1))
        self._layers = [_Layer(backbone, i, self._precision) for i in range(self._top)]

    def frozen_features(self, corpus: Corpus, rows: Rows) -> Tensor:
        def compute(rows: Rows) -> Sequence[Tensor]:
            return self.pooled(corpus, rows, None).to(self.backbone.dtype).split(1)

        width = self.backbone.width * self.spec.pooled_vectors
        return torch.cat(self._cached("pooled", width, corpus, rows, compute))

    def pooled(self, corpus: Corpus, rows: Rows, current: Pass | None) -> Tensor:
        layout = self._layout(corpus, rows)
        x, read = self._frozen_state(corpus, rows, layout)
        if self._top == 0 or layout.token is None or self._rows:
            x, read = self._climb(x, read, range(self._frozen_depth, self._top), layout, current)
            if self.spec.head == "stock":
                return layout.pool(x)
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
        return layout_of(corpus.lengths[rows], self.backbone.device, self._arithmetic, token)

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
            lengths = corpus.lengths[rows].tolist()
            return [
                torch.cat([*(vector[i : i + 1].to(x.dtype) for vector in read), tokens])
                for i, tokens in enumerate(x[: sum(lengths)].split(lengths))
            ]

        is_needed_again = self.spec.layers or self.spec.head == "stock"
        if self.cache is None or self._frozen_depth == 0 or not is_needed_again:
            return run(rows, layout)
        below = sum(layer < self._frozen_depth for layer in self.spec.pool_layers)
        below *= 1 + self.spec.pool_first_token
        what = f"layer {self._frozen_depth}"
        states = self._cached(what, self.backbone.width, corpus, rows, by_record)
        read = torch.stack([state[:below] for state in states], 1).unbind()
        tokens = layout.filled(torch.cat([state[below:] for state in states]))
        return tokens, [vector.double() if self._rows else vector for vector in read]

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
        settings = (model, self._precision, pooling, what)
        recipe = hashlib.sha256(repr(settings).encode()).digest()
        keys = [hashlib.sha256(corpus.tokens_of(row).tobytes()).digest() for row in rows]
        found = {
            i: torch.frombuffer(bytearray(stored), dtype=self.backbone.dtype).view(-1, width)
            for i, stored in enumerate(self.cache.get(recipe, keys))
            if stored is not None
        }
        if missing := [i for i in range(len(rows)) if i not in found]:
            found |= zip(missing, compute(rows[np.array(missing)]), strict=True)
            self.cache.put(recipe, {keys[i]: found[i].cpu().numpy().tobytes() for i in missing})
        return [found[i].to(self.backbone.device) for i in range(len(rows))]


class _Layer:
    """One transformer layer of a backbone whose architecture is known."""

    def __init__(self, backbone: Backbone, index: int, precision: str) -> None:
        model, parts = backbone.model, backbone.parts
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        path = f"{parts.layers}.{index}"
        find = model.base_model.get_submodule(path).get_submodule
        self._targets = {role: f"{prefix}{path}.{getattr(parts, role)}" for role in ROLES}
        self._products = {
            role: frozen_product(find(getattr(parts, role)), precision) for role in ROLES
        }
        self._attention_norm = find(parts.attention_norm)
        self._activation = find(parts.activation)
        self._output_norm = find(parts.output_norm)
        self._heads = backbone.model.config.num_attention_heads

    def __call__(self, x: Tensor, layout: Layout, current: Pass | None) -> Tensor:
        return self._forward(x, layout, x, layout, current)

    def at_token(self, x: Tensor, layout: Layout, current: Pass | None) -> Tensor:
        """The output for each record's pooled token. The others serve only as context."""
        pooled = layout.pool(x)
        return self._forward(pooled, Layout.one_each(pooled), x, layout, current)

    def _forward(
        self,
        x: Tensor,
        layout: Layout,
        context: Tensor,
        context_layout: Layout,
        current: Pass | None,
    ) -> Tensor:
        def linears(value: Tensor, layout: Layout, *roles: str) -> Sequence[Tensor]:
            products = {self._targets[role]: self._products[role] for role in roles}
            return (current or Pass({})).linears(products, value, layout)

        if x is context:
            found = linears(x, layout, "query", "key", "value")
        else:
            found = [
                *linears(x, layout, "query"),
                *linears(context, context_layout, "key", "value"),
            ]
        query, key, value = (part.unflatten(1, (self._heads, -1)) for part in found)
        attended = layout.attend(query, key, value, context_layout)
        x = self._attention_norm(x + linears(attended, layout, "output")[0])
        inner = self._activation(linears(x, layout, "up")[0])
        output: Tensor = self._output_norm(x + linears(inner, layout, "down")[0])
        return output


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
