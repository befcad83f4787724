"""Causal attention for all the records of a packed row, in one kernel on a GPU."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fedml_ops.model.engines.layouts import Layout
from fedml_ops.serving.weights import is_bf16_native

Masks = Callable[..., Tensor | None]
"""The library's mask for one record of a given length. None stands for the usual one."""

_WIDEST_HEAD = 256


class FlashAttention:
    """For records that take up to `longest` places. Nothing that it chooses depends on the row."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._windows: dict[nn.Module, int | None] = {}
        self._last: tuple[Layout, Tensor] | None = None

    def can_run(self, module: nn.Module, query: Tensor, value: Tensor, masks: Masks) -> bool:
        if module not in self._windows:
            width = query.shape[-1]
            fits = width == value.shape[-1] and width % 8 == 0 and width <= _WIDEST_HEAD
            fits &= (
                is_bf16_native(query.device) and torch.backends.cuda.is_flash_attention_available()
            )
            self._windows[module] = self._window(masks) if fits else None
        return self._windows[module] is not None

    def __call__(
        self, module: nn.Module, parts: list[Tensor], layout: Layout, scale: float | None
    ) -> Tensor:
        """`parts` are the query, key and value, as [tokens, heads, features]."""
        if self._last is None or self._last[0] is not layout:
            self._last = layout, self._bounds(layout, parts[0])
        bounds, longest, window = self._last[1], self._longest, self._windows[module]
        band = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        outputs: tuple[Tensor, ...] = torch.ops.aten._flash_attention_forward(
            *parts, bounds, bounds, longest, longest, 0.0, True, False, scale=scale, **band
        )
        return outputs[0]

    def _window(self, masks: Masks) -> int | None:
        """How many tokens each one sees: 0 for all before it, and None for any other pattern."""
        if (mask := masks(self._longest, is_bool=True)) is None:
            return 0
        square = mask[0, 0]
        window = int(square[-1].sum())
        return window if square.equal(torch.ones_like(square).tril().triu(1 - window)) else None

    def _bounds(self, layout: Layout, query: Tensor) -> Tensor:
        """Where each record starts. The filler is cut into records too, so every row is written.

        With fewer records times heads than the GPU has processors, the way back would split its
        sums by their number. So empty records are added.
        """
        rows, heads, _ = query.shape
        starts = np.r_[0, layout.lengths.cumsum()[:-1], layout.tokens : rows : self._longest]
        processors = torch.cuda.get_device_properties(query.device).multi_processor_count
        ends = np.full(1 + max(0, math.ceil(processors / heads) - len(starts)), rows)
        return torch.tensor(np.r_[starts, ends], dtype=torch.int32, device=query.device)
