"""From a causal model's states to its targets' losses, a few at a time, since logits are large."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import invented_texts
from fedml_ops.model.engines.layouts import widened
from fedml_ops.model.engines.products import FrozenProduct
from fedml_ops.protocol.recipe import TARGETS_AT_ONCE
from fedml_ops.serving.writing import token_scores

_WHOLE_TILES = 64
_SHORTLIST = 128
_SHORTLISTS_AT_ONCE = 128
"""The logits of 50,000 tokens then stay under 32 MB, above which glibc maps new pages each time."""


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
