"""The library's own causal model on one row of packed records.

Three things are replaced: the linear modules, the attention function and the vocabulary. No code
here knows a family of models.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils
from transformers.modeling_layers import GradientCheckpointingLayer

from fedml_ops.model.backbone import LINEAR_KINDS, Backbone
from fedml_ops.model.engines.layouts import FixedLayout, attention
from fedml_ops.model.engines.passes import Pass
from fedml_ops.model.engines.products import frozen_product, widened
from fedml_ops.model.engines.shortcuts import take_shortcuts

_PACKED = "fedml_ops_packed"
_SMALL_LOGIT, _HUGE_LOGIT = 2.0**-10, 2.0**20

Masks = Callable[..., Tensor | None]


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


class PackedModel:
    """Unless it `packs`, it keeps the library's attention, and a row must be one record.

    Its first pass finds which linear modules read one input, such as query, key and value. From
    then on, and in a model that is `like` it, they make one step.
    """

    curve: LogitCurve
    """Known after the first pass."""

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
        self._is_eager = model.get_decoder().config._attn_implementation == "eager"
        self._rounds = precision == "bf16" and backbone.is_stored
        self._products = {}
        self._packs = packs
        self._readers: dict[str, list[str]] = like._readers if like else {}
        self._last: tuple[Tensor, str, dict[str, Tensor]] | None = None
        self._now: tuple[FixedLayout, Pass] | None = None
        self._states: Tensor | None = None
        vocabulary = model.get_output_embeddings()
        vocabulary.forward = self._keep_states
        for path, module in model.named_modules():
            module.packed_attention = self._attend
            if type(module) in LINEAR_KINDS and module is not vocabulary:
                self._products[path] = frozen_product(module, precision)
                module.forward = partial(self._linear, path)
            elif checkpoints and isinstance(module, GradientCheckpointingLayer):
                module.forward = partial(_recomputed, module.forward)
        take_shortcuts(model, precision)
        if packs:
            model.set_attn_implementation(_PACKED)

    def states(self, ids: Tensor, positions: Tensor, layout: FixedLayout, current: Pass) -> Tensor:
        """What the vocabulary reads for each token. The way back is open until `finish`."""
        self._now = layout, current
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=self._rounds):
            logits = self._model(
                input_ids=ids[None],
                position_ids=positions[None],
                attention_mask=torch.ones_like(ids[None]),
                use_cache=False,
                logits_to_keep=slice(None),  # Given a number, some models cut their masks.
            ).logits
        states, self._states, self._last = self._states, None, None
        if states is None:
            raise ValueError("its logits do not come from its output embeddings")
        if not hasattr(self, "curve"):
            self.curve = LogitCurve.through(*logits.flatten().tolist())
        return widened(states.flatten(0, -2))

    def finish(self) -> None:
        self._now = self._last = None

    def _keep_states(self, states: Tensor) -> Tensor:
        self._states = states
        return widened(states[:0]).new_tensor([[[_SMALL_LOGIT, _HUGE_LOGIT]]])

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
            return attention(*run, attn_mask=mask, is_causal=causal, scale=scale)

        def eagerly(*record: Tensor) -> Tensor:
            """Soft caps and sinks are in the family's own function."""
            own = sys.modules[type(module).__module__].eager_attention_forward
            mask = masks(record[0].shape[1], is_bool=False)
            return own(module, *(part.transpose(1, 2) for part in record), mask, **options)[0]

        attend = eagerly if self._is_eager else plainly
        return layout.by_run(attend, query, key, value, alone=self._is_eager)[None]

    @property
    def _pass(self) -> tuple[FixedLayout, Pass]:
        if self._now is None:
            raise RuntimeError("no pass is under way")
        return self._now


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
