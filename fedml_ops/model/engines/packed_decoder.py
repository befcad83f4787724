"""A causal model's layers on packed tokens, and its vocabulary at the target tokens alone."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedml_ops.model.architectures import DecoderParts
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.engines.layouts import Layout, widened
from fedml_ops.model.engines.products import FrozenProduct, frozen_product
from fedml_ops.model.engines.taps import Pass
from fedml_ops.serving.writing import token_scores

_TARGETS_AT_ONCE = 128
_WHOLE_TILES = 64

Rotation = tuple[Tensor, Tensor]


class PackedDecoder:
    def __init__(
        self, backbone: Backbone, parts: DecoderParts, precision: str, length: int
    ) -> None:
        self._base, self._parts = backbone.model.base_model, parts
        self._layers = [_Layer(backbone, parts, i, precision) for i in range(backbone.depth)]
        self._angles: Rotation | None = None
        if parts.positions is None:
            like = backbone.model.get_input_embeddings().weight
            cos, sin = self._base.rotary_emb(like, torch.arange(length, device=like.device)[None])
            first, second = sin[0].chunk(2, 1)
            self._angles = cos[0], torch.cat([-first, second], 1)

    def __call__(self, ids: Tensor, positions: Tensor, layout: Layout, current: Pass) -> Tensor:
        """The states from which the vocabulary reads. The arguments are packed."""
        x, rotation = self._base.get_input_embeddings()(ids), None
        if self._angles:
            rotation = self._angles[0][positions, None], self._angles[1][positions, None]
        elif self._parts.positions:
            x = x + self._base.get_submodule(self._parts.positions)(positions)
        for layer in self._layers:
            x = layer(x, rotation, layout, current)
        states: Tensor = self._base.get_submodule(self._parts.final_norm)(x)
        return states


class _Layer:
    def __init__(self, backbone: Backbone, parts: DecoderParts, index: int, precision: str) -> None:
        config, self._path, self._parts = backbone.model.config, f"{parts.layers}.{index}", parts
        layer = backbone.model.base_model.get_submodule(self._path)
        self._path = f"{backbone.model.base_model_prefix}.{self._path}"
        self._modules: dict[str, nn.Module] = dict(layer.named_modules())
        self._products = {p: frozen_product(self._modules[p], precision) for p in parts.products}
        self._dtype = self._products[parts.output].dtype
        self._head_width = getattr(config, "head_dim", None) or (
            backbone.width // config.num_attention_heads
        )
        self._activation: Callable[[Tensor], Tensor] = self._modules[parts.activation]
        if getattr(config, "activation_function", None) == "gelu_new":
            # The module takes eight passes. The exact form is quickest, and within bf16's rounding.
            form = "none" if precision == "bf16" else "tanh"
            self._activation = partial(functional.gelu, approximate=form)

    def __call__(
        self, x: Tensor, rotation: Rotation | None, layout: Layout, current: Pass
    ) -> Tensor:
        parts, modules = self._parts, self._modules

        def linears(paths: tuple[str, ...], value: Tensor) -> list[Tensor]:
            value = value.to(self._dtype)
            return [
                current.add_lora(f"{self._path}.{p}", value, self._products[p](value), layout)
                for p in paths
            ]

        found = linears(parts.attention, modules[parts.attention_norm](x))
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
        x = x + linears((parts.output,), attended)[0]
        first, *gated = linears(parts.up, modules[parts.output_norm](x))
        inner = self._activation(first) * gated[0] if gated else self._activation(first)
        return x + linears((parts.down,), inner)[0]


def _rotated(x: Tensor, rotation: Rotation) -> Tensor:
    x = widened(x)
    return (x * rotation[0]).add_(x.roll(x.shape[2] // 2, 2) * rotation[1])


class Vocabulary:
    """From states to their targets' losses, a few rows at a time, since logits are large."""

    def __init__(self, backbone: Backbone, precision: str) -> None:
        weight, bias = backbone.model.get_output_embeddings().weight, None
        if precision == "bf16":
            # A softmax ignores what all logits share, and that would use up most of their 8 bits.
            size, more = len(weight), -len(weight) % _WHOLE_TILES
            centred = weight.new_zeros(size + more, weight.shape[1], dtype=torch.bfloat16)
            torch.sub(weight, weight.mean(0), out=centred[:size])
            weight, bias = centred, functional.pad(weight.new_zeros(size), (0, more), value=-1e4)
        # In int8, the many small probabilities would all round to zero.
        self._product = FrozenProduct(weight, bias, "bf16" if precision == "bf16" else "fp32")
        self._is_fixed = precision != "fp32"

    def scores(self, states: Tensor, targets: Tensor) -> Tensor:
        parts = self._logits(states, targets)
        return torch.cat([token_scores(widened(logits[: len(ids)]), ids) for logits, ids in parts])

    @torch.no_grad()
    def errors(self, states: Tensor, targets: Tensor) -> Tensor:
        """The gradient of each target's loss by its state."""
        parts = []
        for logits, ids in self._logits(states, targets):
            errors = torch.softmax(logits, 1, out=logits)
            errors[torch.arange(len(ids), device=ids.device), ids] -= 1
            parts.append(self._product.backwards(errors)[: len(ids)])
        return torch.cat(parts).to(states.dtype)

    def _logits(self, states: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Any]]:
        for part, ids in zip(*(t.split(_TARGETS_AT_ONCE) for t in (states, targets)), strict=True):
            filler = (_TARGETS_AT_ONCE - len(part)) * self._is_fixed
            padded = functional.pad(part.to(self._product.dtype), (0, 0, 0, filler))
            yield self._product.forwards(padded), ids
