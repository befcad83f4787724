"""A causal model's layers on packed tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedml_ops.model.architectures import DecoderParts
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.engines.layouts import Layout, widened
from fedml_ops.model.engines.passes import Pass
from fedml_ops.model.engines.products import Arithmetic, frozen_product

Rotation = tuple[Tensor, Tensor]


class TargetRows(NamedTuple):
    """The rows whose states predict a target token, and their layout as a matrix of their own."""

    rows: Tensor
    layout: Layout

    def of(self, packed: Tensor) -> Tensor:
        return self.layout.filled(packed.index_select(0, self.rows))


class PackedDecoder:
    def __init__(
        self, backbone: Backbone, parts: DecoderParts, arithmetic: Arithmetic, length: int
    ) -> None:
        precision, self.rows = arithmetic
        self._base, self._parts = backbone.model.base_model, parts
        self._layers = [_Layer(backbone, parts, i, precision) for i in range(backbone.depth)]
        self._angles: Rotation | None = None
        if parts.positions is None:
            like = backbone.model.get_input_embeddings().weight
            cos, sin = self._base.rotary_emb(like, torch.arange(length, device=like.device)[None])
            first, second = sin[0].chunk(2, 1)
            self._angles = cos[0], torch.cat([-first, second], 1)

    def __call__(
        self, ids: Tensor, positions: Tensor, layout: Layout, read: TargetRows, current: Pass
    ) -> Tensor:
        """The states from which the vocabulary reads. The arguments are packed."""
        x, rotation = self._base.get_input_embeddings()(ids), None
        if self._angles:
            rotation = self._angles[0][positions, None], self._angles[1][positions, None]
        elif self._parts.positions:
            x = x + self._base.get_submodule(self._parts.positions)(positions)
        for layer in self._layers:
            x = layer(x, rotation, layout, current, read if layer is self._layers[-1] else None)
        states: Tensor = self._base.get_submodule(self._parts.final_norm)(x)
        return states[: read.layout.tokens]


class _Layer:
    def __init__(self, backbone: Backbone, parts: DecoderParts, index: int, precision: str) -> None:
        config, self._path, self._parts = backbone.model.config, f"{parts.layers}.{index}", parts
        layer = backbone.model.base_model.get_submodule(self._path)
        self._path = f"{backbone.model.base_model_prefix}.{self._path}"
        self._modules: dict[str, nn.Module] = dict(layer.named_modules())
        self._products = {p: frozen_product(self._modules[p], precision) for p in parts.products}
        self._norms = [_quick(self._modules[p]) for p in (parts.attention_norm, parts.output_norm)]
        self._head_width = getattr(config, "head_dim", None) or (
            backbone.width // config.num_attention_heads
        )
        self._activation: Callable[[Tensor], Tensor] = self._modules[parts.activation]
        if getattr(config, "activation_function", None) == "gelu_new":
            # The module takes eight passes. The exact form is quickest, and within the rounding.
            form = "none" if precision in ("bf16", "int8") else "tanh"
            self._activation = partial(functional.gelu, approximate=form)

    def __call__(
        self,
        x: Tensor,
        rotation: Rotation | None,
        layout: Layout,
        current: Pass,
        read: TargetRows | None,
    ) -> Tensor:
        """With `read`, the other rows serve only as context."""
        parts, modules = self._parts, self._modules

        def linears(paths: tuple[str, ...], value: Tensor) -> Sequence[Tensor]:
            products = {f"{self._path}.{path}": self._products[path] for path in paths}
            return current.linears(products, value, layout)

        found = linears(parts.attention, self._norms[0](x))
        query, key, value = (
            part.unflatten(1, (-1, self._head_width))
            for part in (found if len(found) == 3 else widened(found[0]).chunk(3, 1))
        )
        if "self_attn.q_norm" in modules:
            query = modules["self_attn.q_norm"](widened(query))
            key = modules["self_attn.k_norm"](widened(key))
        if rotation:
            query, key = _rotated(query, rotation), _rotated(key, rotation)
        attended = layout.attend(query, key, value, layout, causal=True)
        if read:
            x, attended, layout = read.of(x), read.of(attended), read.layout
        x = x + linears((parts.output,), attended)[0]
        first, *gated = linears(parts.up, self._norms[1](x))
        inner = self._activation(first) * gated[0] if gated else self._activation(first)
        return x + linears((parts.down,), inner)[0]


def _rotated(x: Tensor, rotation: Rotation) -> Tensor:
    x = widened(x)
    return (x * rotation[0]).add_(x.roll(x.shape[2] // 2, 2) * rotation[1])


def _quick(norm: Any) -> Callable[[Tensor], Tensor]:
    if not hasattr(norm, "variance_epsilon"):
        return norm
    return lambda x: _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)


class _RmsNorm(torch.autograd.Function):
    """With a frozen weight, in half the passes that autograd takes."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse = (x.norm(dim=1, keepdim=True).square() / x.shape[1] + epsilon).rsqrt()
        normed = x * inverse
        context.save_for_backward(normed, inverse, weight)
        return normed * weight

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        normed, inverse, weight = context.saved_tensors
        gradient = gradients[0] * weight
        along = (gradient * normed).mean(1, keepdim=True)
        return gradient.addcmul_(normed, along, value=-1).mul_(inverse), None, None
