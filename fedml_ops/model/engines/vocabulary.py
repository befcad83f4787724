"""A causal model's loss: logits at the targets alone, a few at a time, and never kept."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import invented_texts
from fedml_ops.model.engines.packed import LogitCurve
from fedml_ops.model.engines.products import FrozenProduct, wide_product, widened
from fedml_ops.serving.writing import token_scores

_WHOLE_TILES = 64
_SHORTLIST = 128
_SHORTLISTS_AT_ONCE = 128
"""The logits of 50,000 tokens then stay under 32 MB, above which glibc maps new pages each time."""


class Vocabulary:
    """A softmax ignores what all logits share, and in bf16 that would use up most of their bits.

    So a CPU holds a centred copy of the weights. Stored weights are not copied, and their logits
    are summed into fp32.
    """

    def __init__(self, backbone: Backbone, curve: LogitCurve, precision: str, at_once: int) -> None:
        head = backbone.model.get_output_embeddings()
        weight, bias = head.weight, head.bias
        self._curve, self._at_once, self._is_fixed = curve, at_once, precision != "fp32"
        self._head = head if precision == "bf16" and backbone.home != "memory" else None
        if precision == "bf16" and backbone.home == "memory" and not curve.cap:
            size, more = len(weight), -len(weight) % _WHOLE_TILES
            centred = weight.new_zeros(size + more, weight.shape[1], dtype=torch.bfloat16)
            torch.sub(weight, weight.mean(0), out=centred[:size])
            bias = weight.new_zeros(size) if bias is None else bias - bias.mean()
            weight, bias = centred, functional.pad(bias, (0, more), value=-1e4 / curve.scale)
        self._product = FrozenProduct(weight, bias, "bf16" if precision == "bf16" else "fp32")

    def scores(self, states: Tensor, targets: Tensor) -> Tensor:
        parts = self._logits(states, targets)
        return torch.cat([token_scores(widened(logits[: len(ids)]), ids) for logits, ids in parts])

    @torch.no_grad()
    def errors(self, states: Tensor, targets: Tensor) -> Tensor:
        """The gradient of each target's loss by its state."""
        parts, cap = [], self._curve.cap
        for logits, ids in self._logits(states, targets):
            slopes = 1 - (logits / cap).square() if cap else None
            errors = torch.softmax(logits, 1, out=logits)
            errors[torch.arange(len(ids), device=ids.device), ids] -= 1
            errors = errors if slopes is None else errors.mul_(slopes)
            parts.append(self._product.backwards(errors.to(self._product.dtype))[: len(ids)])
        return torch.cat(parts).to(states.dtype) * self._curve.scale

    def _logits(self, states: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        scale, cap = self._curve
        for part, ids in zip(*(t.split(self._at_once) for t in (states, targets)), strict=True):
            filler = self._at_once - len(part) if self._is_fixed else 0
            padded = functional.pad(part.to(self._product.dtype), (0, 0, 0, filler))
            if head := self._head:
                logits = wide_product(padded[None], head.weight.to(padded.dtype).T[None])[0]
                logits = logits if head.bias is None else logits.add_(head.bias)
            else:
                logits = self._product.forwards(padded)
            logits = logits if scale == 1 else logits.mul_(scale)
            yield widened(logits).div_(cap).tanh_().mul_(cap) if cap else logits, ids


class Shortlist:
    """`Vocabulary.errors` in int8, with a softmax over each position's likeliest tokens.

    The other probabilities would all round to zero, so no product goes backwards. A few features
    of a state are far larger than the rest, so they are standardised first, by invented text.
    """

    @torch.no_grad()
    def __init__(self, backbone: Backbone) -> None:
        head = backbone.model.get_output_embeddings()
        self._weight = weight = head.weight
        text = " . ".join(text for (text,) in invented_texts(3, pairs=False))
        ids = torch.tensor([backbone.tokenizer.encode(text)[: backbone.window]])
        states = backbone.model.base_model(input_ids=ids).last_hidden_state[0, 1:]
        self._mean, self._spread = states.mean(0), states.std(0).clamp(min=1e-6)
        centred = weight - weight.mean(0)
        bias = centred @ self._mean + (0 if head.bias is None else head.bias)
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
