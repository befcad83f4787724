"""Products with frozen weights, which take most of a step's time, at each precision."""

from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

Product = Callable[[Tensor], Tensor]

_converted: WeakKeyDictionary[nn.Linear, dict[str, Product]] = WeakKeyDictionary()


def frozen_product(linear: nn.Linear, precision: str) -> Product:
    """`linear` as a function of [tokens, features]. Converted weights are made once a backbone."""
    if precision == "fp32":
        return linear.forward
    known = _converted.setdefault(linear, {})
    if precision not in known:
        known[precision] = (
            _bf16_linear(linear)
            if precision == "bf16"
            else _Int8Linear(linear, exact_forwards=precision == "mixed")
        )
    return known[precision]


def cpu_has_int8() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available()


def _bf16_linear(linear: nn.Linear) -> Product:
    weight, bias = linear.weight.bfloat16(), linear.bias
    return lambda x: functional.linear(x.bfloat16(), weight).to(x.dtype) + bias


class _Int8Matrix:
    """`x @ weight.T` in 8 bits, with a scale for each output and for each token.

    One scale for the whole batch would let a record change the others' rounding, and with it
    their gradients, which clipping does not bound.
    """

    def __init__(self, weight: Tensor) -> None:
        # Without VNNI, x86 adds pairs of products in 16 bits; 7-bit weights cannot overflow them.
        self._scales = weight.abs().amax(1).clamp(min=1e-30) / 63
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        rounded = (weight / self._scales[:, None]).round().to(torch.int8).contiguous()
        self._packed = torch.ops.onednn.qlinear_prepack(rounded, None)

    def __call__(self, x: Tensor) -> Tensor:
        scales = torch.maximum(x.amax(1, True), -x.amin(1, True)).clamp(min=1e-30) / 127
        rounded = torch.addcdiv(x.new_tensor(128.5), x, scales).to(torch.uint8)
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            *(rounded, 1.0, 128),
            *(self._packed, self._scales, self._zeros, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        return product.mul_(scales)


class _Int8Linear:
    """Gradients go back through it in 8 bits. They are clipped afterwards, so ε is unchanged."""

    def __init__(self, linear: nn.Linear, *, exact_forwards: bool) -> None:
        self._weight, self._bias = linear.weight, linear.bias
        self._matrix = None if exact_forwards else _Int8Matrix(linear.weight)

    def forwards(self, x: Tensor) -> Tensor:
        if self._matrix is None:
            return functional.linear(x, self._weight, self._bias)
        return self._matrix(x).add_(self._bias)

    @cached_property
    def transposed(self) -> _Int8Matrix:
        return _Int8Matrix(self._weight.T)

    def __call__(self, x: Tensor) -> Tensor:
        product: Tensor = _StraightThrough.apply(x, self)
        return product


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, linear: _Int8Linear) -> Tensor:
        context.linear = linear
        return linear.forwards(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.linear.transposed(gradients[0].contiguous()), None
