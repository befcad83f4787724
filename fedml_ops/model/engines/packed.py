"""The library's own model on one row of packed records.

The linear modules and the attention function are replaced. No code here knows a family of models.
"""

import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils
from transformers.modeling_layers import GradientCheckpointingLayer

from fedml_ops.model.backbone import LINEAR_KINDS, Backbone
from fedml_ops.model.engines.layouts import Layout
from fedml_ops.model.engines.passes import Pass
from fedml_ops.model.engines.products import frozen_product, widened
from fedml_ops.model.engines.shortcuts import take_shortcuts

_PACKED = "fedml_ops_packed"
_SMALL_LOGIT, _HUGE_LOGIT = 2.0**-10, 2.0**20

Masks = Callable[..., Tensor | None]


class PackedModel:
    """Unless it `packs`, it keeps the library's attention, and a row must be one record.

    Its first pass finds which linear modules read one input, such as query, key and value. From
    then on, and in a model that is `like` it, they make one step.
    """

    def __init__(
        self,
        backbone: Backbone,
        precision: str,
        *,
        packs: bool,
        checkpoints: bool = False,
        like: "PackedModel | None" = None,
    ) -> None:
        self._model = model = backbone.twin()
        self._is_eager = backbone.config._attn_implementation == "eager"
        self._rounds = precision == "bf16" and backbone.is_stored
        self._products = {}
        self._packs = packs
        self._readers: dict[str, list[str]] = like._readers if like else {}
        self._last: tuple[Tensor, str, dict[str, Tensor]] | None = None
        self._now: tuple[Layout, Pass] | None = None
        for path, module in model.named_modules():
            module.packed_attention = self._attend
            if type(module) in LINEAR_KINDS and re.search(r"\.\d+\.", path):
                self._products[path] = frozen_product(module, precision)
                module.forward = partial(self._linear, path)
            elif checkpoints and isinstance(module, GradientCheckpointingLayer):
                module.forward = partial(_recomputed, module.forward)
        take_shortcuts(model, precision)
        if packs:
            model.set_attn_implementation(_PACKED)

    def _call(
        self, model: nn.Module, ids: Tensor, layout: Layout, current: Pass, **more: Any
    ) -> Any:
        """The way back is open until `finish`."""
        self._now, row = (layout, current), ids[None]
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=self._rounds):
            return model(input_ids=row, attention_mask=torch.ones_like(row), **more)

    def finish(self) -> None:
        self._now = self._last = None

    def _linear(self, path: str, x: Tensor) -> Tensor:
        layout, current = self._pass
        first, ready = self._last[1:] if self._last and self._last[0] is x else (path, {})
        if path not in ready:
            readers = self._readers.setdefault(first, [first])
            if path not in readers:
                readers.append(path)
            wanted = readers if path == first else [path]
            products = {each: self._products[each] for each in wanted}
            rows = x.flatten(0, -2)
            ready |= zip(wanted, current.linears(products, rows, layout.of(rows)), strict=True)
            self._last = x, first, ready
        output = ready.pop(path).view(*x.shape[:-1], -1)
        return output if self._packs or self._rounds else widened(output)

    def _attend(
        self, module: nn.Module, parts: Sequence[Tensor], masks: Masks, options: dict[str, Any]
    ) -> Tensor:
        """`parts` are the query, key and value, as [1, heads, tokens, features]."""
        layout, _ = self._pass
        query, key, value = (part[0].transpose(0, 1) for part in parts)
        if not self._rounds:
            query, key, value = map(widened, (query, key, value))
        elif not self._is_eager:  # A GPU's repeatable kernel needs a key and a value for each head.
            groups = query.shape[1] // key.shape[1]
            key, value = (_repeated(part.bfloat16(), groups) for part in (key, value))
            query = query.bfloat16()
        is_causal = options.get("is_causal", getattr(module, "is_causal", True))

        def plainly(*run: Tensor) -> Tensor:
            mask = masks(run[0].shape[1], is_bool=True)
            causal, scale = is_causal and mask is None, options.get("scaling")
            q, k, v = (part.transpose(1, 2) for part in run)
            is_grouped = q.shape[1] > k.shape[1]
            return functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=is_grouped
            ).transpose(1, 2)

        def eagerly(*record: Tensor) -> Tensor:
            """Soft caps and sinks are in the family's own function."""
            own = sys.modules[type(module).__module__].eager_attention_forward
            mask = masks(record[0].shape[1], is_bool=False)
            return own(module, *(part.transpose(1, 2) for part in record), mask, **options)[0]

        attend = eagerly if self._is_eager else plainly
        return layout.by_run(attend, query, key, value, alone=self._is_eager)[None]

    @property
    def _pass(self) -> tuple[Layout, Pass]:
        if self._now is None:
            raise RuntimeError("no pass is under way")
        return self._now


class LogitCurve(NamedTuple):
    """What a model does to its logits at the end: it may scale them, and then cap them softly."""

    scale: float
    cap: float | None

    @classmethod
    def through(cls, small: float, huge: float) -> "LogitCurve":
        """From what became of `_SMALL_LOGIT` and `_HUGE_LOGIT`."""
        scale = small / _SMALL_LOGIT
        is_capped = not math.isclose(huge, scale * _HUGE_LOGIT, rel_tol=0.01)
        return cls(
            1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale, huge if is_capped else None
        )


class PackedDecoder(PackedModel):
    """It stops before the vocabulary."""

    curve: LogitCurve
    """Known after the first pass."""

    def states(self, ids: Tensor, positions: Tensor, layout: Layout, current: Pass) -> Tensor:
        """What the vocabulary reads for each token."""
        read = []

        def vocabulary(states: Tensor) -> Tensor:
            read.append(widened(states.flatten(0, -2)))
            return read[0].new_tensor([[[_SMALL_LOGIT, _HUGE_LOGIT]]])

        self._model.get_output_embeddings().forward = vocabulary
        # Given a number of logits to keep, some models cut their masks.
        options = {"position_ids": positions[None], "logits_to_keep": slice(None)}
        logits = self._call(self._model, ids, layout, current, use_cache=False, **options).logits
        if len(read) != 1:
            raise ValueError("its logits do not come from its output embeddings")
        if not hasattr(self, "curve"):
            self.curve = LogitCurve.through(*logits.flatten().tolist())
        return read.pop()


class PackedEncoder(PackedModel):
    """It runs any range of its layers."""

    def __init__(self, backbone: Backbone, precision: str, like: PackedModel | None = None) -> None:
        super().__init__(backbone, precision, packs=True, like=like)
        layers = [m for m in self._model.modules() if isinstance(m, GradientCheckpointingLayer)]
        if len(layers) != backbone.depth:
            raise ValueError("its layers are not one module each")
        for index, layer in enumerate(layers):
            layer.forward = partial(self._layer, index, layer.forward)
        self._depth, self._wanted = backbone.depth, range(0)
        self._states: list[Tensor] = []

    def embedded(self, padded: dict[str, Tensor]) -> Tensor:
        """The tokens that enter the first layer, without the padding."""
        self._wanted = range(0)
        self._model.base_model(**padded)
        return self._states.pop()[padded["attention_mask"].bool()]

    def states(self, x: Tensor, layers: range, layout: Layout, current: Pass) -> list[Tensor]:
        """What enters each of `layers`, from `x` on, and what leaves the last."""
        if not layers:
            return [x]
        self._wanted, self._states = layers, [x[None]]
        at = layout.filled(torch.from_numpy(layout.positions).to(x.device))
        try:
            model, ids = self._model.base_model, torch.zeros_like(at)
            output = self._call(model, ids, layout, current, position_ids=at[None])
            if layers.stop == self._depth:  # It may end with a norm.
                self._states[-1] = output.last_hidden_state
            return [state[0] for state in self._states]
        finally:
            self._states = []
            self.finish()

    def _layer(
        self, index: int, forward: Callable[..., Tensor], x: Tensor, *more: Any, **options: Any
    ) -> Tensor:
        if index in self._wanted:
            self._states.append(forward(self._states[-1], *more, **options))
        elif not self._wanted:
            self._states = [x]
        return self._states[-1] if self._wanted.stop == self._depth else x


def _repeated(heads: Tensor, times: int) -> Tensor:
    return heads[:, :, None].expand(-1, -1, times, -1).flatten(1, 2)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """A layer that keeps only its input, and computes the rest again on the way back."""
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Masks, **options: Any
) -> tuple[Tensor, None]:
    return module.packed_attention(module, (query, key, value), attention_mask, options), None


def _masks(**options: Any) -> Masks:
    """In place of one mask for the row: the library's own mask for a record of any length."""

    @cache
    def of_length(length: int, *, is_bool: bool) -> Tensor | None:
        alone = {"q_length": length, "kv_length": length, "attention_mask": None}
        make = masking_utils.sdpa_mask if is_bool else masking_utils.eager_mask
        return make(**options | alone)

    return of_length


transformers.AttentionInterface.register(_PACKED, _attention)
transformers.AttentionMaskInterface.register(_PACKED, _masks)
