"""The fast engine for causal models: packed tokens, and gradients for trained weights only."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedml_ops.model.architectures import DecoderParts
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import Corpus, Rows, invented_texts
from fedml_ops.model.engines.base import Tensors
from fedml_ops.model.engines.decoder import DecoderEngine
from fedml_ops.model.engines.layouts import Layout, layout_of, widened
from fedml_ops.model.engines.passes import Pass
from fedml_ops.model.engines.products import Arithmetic, FrozenProduct, frozen_product
from fedml_ops.model.engines.rounding import Rounding
from fedml_ops.protocol.recipe import TARGETS_AT_ONCE, Compute, ModelSpec
from fedml_ops.serving.writing import token_scores

_WHOLE_TILES = 64
_SHORTLIST = 128
_SHORTLISTS_AT_ONCE = 128
"""The logits of 50,000 tokens then stay under 32 MB, above which glibc maps new pages each time."""
Rotation = tuple[Tensor, Tensor]


class Vocabulary:
    def __init__(self, backbone: Backbone, precision: str) -> None:
        weight, bias = backbone.model.get_output_embeddings().weight, None
        if precision == "bf16":
            # A softmax ignores what all logits share, and that would use up most of their 8 bits.
            size, more = len(weight), -len(weight) % _WHOLE_TILES
            centred = weight.new_zeros(size + more, weight.shape[1], dtype=torch.bfloat16)
            torch.sub(weight, weight.mean(0), out=centred[:size])
            weight, bias = centred, functional.pad(weight.new_zeros(size), (0, more), value=-1e4)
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

    def _logits(self, states: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for part, ids in zip(*(t.split(TARGETS_AT_ONCE) for t in (states, targets)), strict=True):
            filler = (TARGETS_AT_ONCE - len(part)) * self._is_fixed
            padded = functional.pad(part.to(self._product.dtype), (0, 0, 0, filler))
            yield self._product.forwards(padded), ids


class Shortlist:
    """`Vocabulary.errors` in int8, with a softmax over each position's likeliest tokens.

    The other probabilities would all round to zero, so no product goes backwards. A few features
    of a state are far larger than the rest, so they are standardised first, by invented text.
    """

    @torch.no_grad()
    def __init__(self, backbone: Backbone) -> None:
        self._weight = weight = backbone.model.get_output_embeddings().weight
        text = " . ".join(text for (text,) in invented_texts(3, pairs=False))
        ids = torch.tensor([backbone.tokenizer.encode(text)[: backbone.window]])
        states = backbone.model.base_model(input_ids=ids).last_hidden_state[0, 1:]
        self._mean, self._spread = states.mean(0), states.std(0).clamp(min=1e-6)
        centred = weight - weight.mean(0)
        bias = centred @ self._mean
        self._logits = FrozenProduct(centred.mul_(self._spread), bias, "int8").forwards

    @torch.no_grad()
    def errors(self, states: Tensor, targets: Tensor) -> Tensor:
        parts, count = [], min(_SHORTLIST, len(self._weight))
        for part in ((states - self._mean) / self._spread).split(_SHORTLISTS_AT_ONCE):
            logits, ids = self._logits(part).topk(count, sorted=False)
            shares = logits.softmax(1)
            parts.append(
                functional.embedding_bag(ids, self._weight, mode="sum", per_sample_weights=shares)
            )
        return torch.cat(parts) - self._weight[targets]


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


class FastDecoder(Rounding, DecoderEngine):
    """int8 is too coarse for a score, so it takes the steps alone."""

    name = "fast"

    def __init__(
        self, backbone: Backbone, spec: ModelSpec, compute: Compute, parts: DecoderParts
    ) -> None:
        super().__init__(backbone, spec, compute)
        self._parts = parts
        self._choose_arithmetic(compute.precision)

    def _use(self, arithmetic: Arithmetic) -> None:
        backbone, precision = self.backbone, arithmetic.precision
        scored = arithmetic if precision == "bf16" else Arithmetic("fp32", None)
        self._training, self._reading = (
            PackedDecoder(backbone, self._parts, each, self.spec.max_length)
            for each in (arithmetic, scored)
        )
        self._vocabulary = Vocabulary(backbone, scored.precision)
        self._for_errors = (
            Shortlist(backbone) if precision in ("int8", "mixed") else self._vocabulary
        )

    def _token_scores(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        current = Pass.of(self.spec, weights)
        return self._vocabulary.scores(*self._states(self._reading, corpus, rows, current))

    def _weighted_gradients(
        self, corpus: Corpus, rows: Rows, weights: Tensors, trained: Sequence[str], shares: Tensor
    ) -> Sequence[Tensor]:
        current = Pass.of(self.spec, weights, trained, dropout=True)
        leaves = [current.weights[name] for name in trained]
        states, errors = self._errors(corpus, rows, current, shares)
        return torch.autograd.grad(states, leaves, errors)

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
        ones = weights[trained[0]].new_ones(len(rows))
        return current.gradients(trained, *self._errors(corpus, rows, current, ones))

    def _errors(
        self, corpus: Corpus, rows: Rows, current: Pass, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The targets' states, and by those, the gradient of the records' weighted losses."""
        states, targets = self._states(self._training, corpus, rows, current)
        counts = self._target_counts(corpus, rows)
        factors = (shares / counts).repeat_interleave(counts)
        return states, self._for_errors.errors(states, targets) * factors[:, None]

    def _states(
        self, decoder: PackedDecoder, corpus: Corpus, rows: Rows, current: Pass
    ) -> tuple[Tensor, Tensor]:
        """Those that predict a target token, and the tokens. A record's last predicts nothing."""
        lengths, device = corpus.lengths[rows] - 1, self.backbone.device
        layout = layout_of(lengths, device, decoder.rows)
        positions = np.concatenate([np.arange(length) for length in lengths])
        places = np.repeat(corpus.starts[rows], lengths) + positions
        is_read = positions >= np.repeat(lengths - corpus.target_lengths[rows], lengths)
        ids, at, read, targets = (
            torch.from_numpy(array).long().to(device)
            for array in (
                corpus.tokens[0, places],
                positions,
                np.flatnonzero(is_read),
                corpus.tokens[0, places[is_read] + 1],
            )
        )
        predicting = TargetRows(read, layout_of(corpus.target_lengths[rows], device, decoder.rows))
        return decoder(layout.filled(ids), layout.filled(at), layout, predicting, current), targets
