"""The encoder's layers on packed tokens.

Records lie end to end in one [tokens, features] matrix, so no matrix product sees padding. Only
attention, a small part of the work, looks at them padded.
"""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedml_ops.model.architectures import ROLES
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import Corpus, Rows
from fedml_ops.model.engines.base import Cache
from fedml_ops.model.engines.layouts import Layout, layout_of
from fedml_ops.model.engines.passes import Pass
from fedml_ops.model.engines.products import Arithmetic, frozen_product
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.serving.pooling import join


class PackedEncoder:
    """Runs the layers up to the highest pooled one; those below LoRA once for each record."""

    def __init__(
        self, backbone: Backbone, spec: ModelSpec, arithmetic: Arithmetic, cache: Cache | None
    ) -> None:
        self.backbone, self.spec, self.cache = backbone, spec, cache
        self._precision, self._rows = arithmetic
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
        return layout_of(corpus.lengths[rows], self.backbone.device, self._rows, token)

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
