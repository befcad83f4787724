"""The encoder's layers on packed tokens.

Records lie end to end in one [tokens, features] matrix, so no matrix product sees padding. Only
attention, a small part of the work, looks at them padded.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedml_ops.model.architectures import ROLES
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.classifier import lora_name
from fedml_ops.model.corpus import Rows
from fedml_ops.model.engines.products import frozen_product


class Layout:
    """Moves between packed [tokens, ...] and padded [records, longest, ...] tensors.

    A record is pooled as the mean of its tokens, or as the one at `token`: 0, or counted back
    from -1.
    """

    def __init__(self, lengths: Rows, device: torch.device, token: int | None = None) -> None:
        self.token = token
        self.records, self.longest = len(lengths), int(lengths.max())
        self.is_even = bool(lengths.min() == self.longest)
        self._lengths = torch.from_numpy(lengths).to(device)[:, None]
        positions = torch.arange(self.longest, device=device)
        self.mask = positions < self._lengths
        self._real = self.mask.flatten().nonzero()[:, 0]
        # Padding repeats the record's own last token, so not even a NaN can cross between records.
        starts = self._lengths.cumsum(0) - self._lengths
        self._source = (starts + positions.minimum(self._lengths - 1)).flatten()

    @classmethod
    def one_each(cls, vectors: Tensor) -> "Layout":
        return cls(np.ones(len(vectors), np.int64), vectors.device)

    def pad(self, packed: Tensor) -> Tensor:
        spread = packed if self.is_even else packed.index_select(0, self._source)
        return spread.unflatten(0, (self.records, self.longest))

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.is_even else flat.index_select(0, self._real)

    def pool(self, packed: Tensor) -> Tensor:
        if self.token == 0:
            return self.first_tokens(packed)
        if self.token:
            return packed.index_select(0, self._lengths.cumsum(0)[:, 0] + self.token)
        shares = self.mask.to(packed.dtype) / self._lengths
        return (shares[:, None] @ self.pad(packed))[:, 0]

    def first_tokens(self, packed: Tensor) -> Tensor:
        return packed.index_select(0, self._source[:: self.longest])

    def outer_sums(self, left: Tensor, right: Tensor) -> Tensor:
        """For each record, the sum over its tokens of the outer product of two packed tensors."""
        if left.shape[1] > right.shape[1]:
            return self.outer_sums(right, left).mT
        return (self.pad(left) * self.mask[..., None]).mT @ self.pad(right)


class Tap(NamedTuple):
    input: Tensor
    output: Tensor
    layout: Layout


@dataclass
class Pass:
    """The trained weights for one pass. `taps` collects what each matrix saw, by its name."""

    weights: dict[str, Tensor]
    scale: float
    dropout: float = 0.0
    taps: dict[str, Tap] = field(default_factory=dict)

    def add_lora(self, target: str, x: Tensor, frozen_output: Tensor, layout: Layout) -> Tensor:
        a, b = lora_name(target, "A"), lora_name(target, "B")
        if a not in self.weights:
            return frozen_output
        x = functional.dropout(x, self.dropout) if self.dropout else x
        low = x @ self.weights[a].T
        scaled = low * self.scale
        output = torch.addmm(frozen_output, scaled, self.weights[b].T)
        self.taps[a], self.taps[b] = Tap(x, low, layout), Tap(scaled, output, layout)
        return output


class PackedLayer:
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
        def linear(role: str, value: Tensor, layout: Layout = layout) -> Tensor:
            output = self._products[role](value)
            return (
                current.add_lora(self._targets[role], value, output, layout) if current else output
            )

        def heads(role: str, value: Tensor, layout: Layout) -> Tensor:
            padded = layout.pad(linear(role, value, layout))
            return padded.unflatten(2, (self._heads, -1)).transpose(1, 2)

        attended = functional.scaled_dot_product_attention(
            heads("query", x, layout),
            heads("key", context, context_layout),
            heads("value", context, context_layout),
            None if context_layout.is_even else context_layout.mask[:, None, None],
        )
        attended = layout.pack(attended.transpose(1, 2).flatten(2))
        x = self._attention_norm(x + linear("output", attended))
        output: Tensor = self._output_norm(x + linear("down", self._activation(linear("up", x))))
        return output
