"""Products with frozen weights, which take most of a step's time, at each precision."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Product = Callable[[Tensor], Tensor]

_FEW_TOKENS = 64
"""oneDNN compiles a kernel for each new shape, which takes longer than a product this small."""


def frozen_product(linear: nn.Linear, precision: str) -> Product:
    """`linear` as a function of [tokens, features]. It may hold a converted copy of the weights."""
    if precision == "bf16":
        return _bf16_linear(linear)
    if linear.weight.is_cpu and linear.weight.dtype == torch.float32 and cpu_is_x86():
        return _X86Linear(linear, precision)
    return linear.forward


def cpu_is_x86() -> bool:
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_avx2 and torch.backends.mkldnn.is_available()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` goes through MKL, which leaves AVX-512 unused on AMD's processors."""
    if len(x) < _FEW_TOKENS:
        return functional.linear(x, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


def _bf16_linear(linear: nn.Linear) -> Product:
    weight, bias = linear.weight.bfloat16(), linear.bias
    return lambda x: functional.linear(x.bfloat16(), weight).to(x.dtype).add_(bias)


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


class _X86Linear:
    """In fp32 or int8, each way. Gradients are clipped afterwards, so rounding cannot change ε."""

    def __init__(self, linear: nn.Linear, precision: str) -> None:
        self._weight, self._bias, self._precision = linear.weight, linear.bias, precision

    def __call__(self, x: Tensor) -> Tensor:
        product: Tensor = _Frozen.apply(x, self)
        return product

    @cached_property
    def forwards(self) -> Product:
        weight, bias = self._weight, self._bias
        if self._precision != "int8":
            return partial(onednn_linear, weight=weight, bias=bias)
        matrix = _Int8Matrix(weight)
        return lambda x: matrix(x).add_(bias)

    @cached_property
    def backwards(self) -> Product:
        if self._precision == "fp32":
            return partial(onednn_linear, weight=self._weight.T)
        return _Int8Matrix(self._weight.T)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, linear: _X86Linear) -> Tensor:
        context.linear = linear
        return linear.forwards(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.linear.backwards(gradients[0].contiguous()), None
