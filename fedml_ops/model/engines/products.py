"""Products with frozen weights, which take most of a step's time, at each precision."""

import math
import timeit
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedml_ops.serving.weights import StoredWeight

Product = Callable[[Tensor], Tensor]

_FEW_TOKENS = 64
"""oneDNN compiles a kernel for each new shape, which takes longer than a product this small."""
_ROWS_A_KERNEL = 16
"""For the same reason, int8 products take a multiple of this many rows."""
_LEAST_GAIN = 1.2
"""Processors gain about 1 or about 2 by int8, so a noisy timing rarely changes the choice."""
_ZERO = 128
_WHOLE = 1.5 * 2**23
"""Adding it to a small float32 rounds that to a whole number, which is then in the lowest byte."""


class Arithmetic(NamedTuple):
    precision: str
    rows: int | None
    """Those of every micro-batch, if they are fixed."""
    halves: bool = False
    """Whether a micro-batch that fits in half of them has that many."""
    alone: bool = False
    """Whether attention takes one record at a time, and not all those of one length."""


EXACT = Arithmetic("fp32", None)


def widened(values: Tensor) -> Tensor:
    return values.float() if values.dtype == torch.bfloat16 else values


def wide_product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Of two stacks of matrices. Its sums are not rounded to bf16."""
    if left.is_cuda and left.dtype == right.dtype == torch.bfloat16:
        return torch.bmm(left, right, torch.float32, out=out)
    return torch.bmm(widened(left), widened(right), out=out)


def frozen_product(module: Any, precision: str) -> "FrozenProduct":
    """Of a linear module, or of GPT-2's kind, which keeps its weight transposed."""
    weight = module.weight if isinstance(module, nn.Linear) else module.weight.T
    return FrozenProduct(weight, module.bias, precision)


def cpu_has_bf16() -> bool:
    """Whether it multiplies bf16 natively, and is not held to older instructions."""
    is_native = torch.cpu._is_avx512_bf16_supported()
    return is_native and torch.backends.cpu.get_cpu_capability() == "AVX512"


def cpu_is_x86() -> bool:
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_avx2 and torch.backends.mkldnn.is_available()


@cache
def int8_is_quicker() -> bool:
    """Timed, since the instruction set does not tell: on AMD's first Zen, fp32 is quicker."""
    x, weight = torch.ones(256, 512), torch.ones(1024, 512)
    products = [FrozenProduct(weight, None, precision).forwards for precision in ("int8", "fp32")]
    turns = [[timeit.timeit(partial(each, x), number=1) for each in products] for _ in range(8)]
    int8, fp32 = map(min, zip(*turns, strict=True))
    return bool(_LEAST_GAIN * int8 < fp32)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` goes through MKL, which leaves AVX-512 unused on AMD's processors."""
    if len(x) < _FEW_TOKENS:
        return functional.linear(x, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


class _Rounded(NamedTuple):
    """Tokens in 8 bits, with a scale for each.

    One scale for the whole batch would let a record change the others' rounding, and with it
    their gradients, which clipping does not bound.
    """

    steps: Tensor
    scales: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "_Rounded":
        scales = torch.maximum(x.amax(1, True), -x.amin(1, True)).clamp(min=1e-30) / 127
        shifted = (x * scales.reciprocal()).add_(_WHOLE + _ZERO)
        return cls(shifted.view(torch.int32).to(torch.uint8), scales)


class _Int8Matrix:
    """`x @ weight.T` in 8 bits, with a scale for each output."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._bias = bias
        # Without VNNI, x86 adds pairs of products in 16 bits; 7-bit weights cannot overflow them.
        self._scales = weight.abs().amax(1).clamp(min=1e-30) / 63
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        rounded = (weight / self._scales[:, None]).round_().to(torch.int8).contiguous()
        self._packed = torch.ops.onednn.qlinear_prepack(rounded, None)

    def __call__(self, x: Tensor) -> Tensor:
        return self.times(_Rounded.of(x), len(x))

    def times(self, x: _Rounded, tokens: int) -> Tensor:
        """Rows after `tokens` are filler, and most are skipped.

        The sums are whole numbers and each later step rounds once, so no bit depends on `tokens`.
        """
        rows, used = len(x.steps), math.ceil(tokens / _ROWS_A_KERNEL) * _ROWS_A_KERNEL
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            *(x.steps[:used], 1.0, _ZERO),
            *(self._packed, self._scales, self._zeros, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        whole = product if used >= rows else product.new_empty(rows, product.shape[1])
        torch.mul(product, x.scales[:used], out=whole[:used])
        whole[used:] = 0
        return whole if self._bias is None else whole.add_(self._bias)


class FrozenProduct:
    """A linear map of [tokens, features] of its `dtype`. It may hold converted weights.

    Gradients are clipped afterwards, so rounding cannot change ε.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, precision: str) -> None:
        self._weight, self._bias, self._precision = weight, bias, precision
        self.dtype = torch.bfloat16 if precision == "bf16" else weight.dtype

    @cached_property
    def forwards(self) -> Product:
        if self._precision == "int8":
            return _Int8Matrix(self._weight, self._bias)
        return self._in_floats(self._weight, self._bias)

    @cached_property
    def backwards(self) -> Product:
        if self._precision in ("int8", "mixed"):
            return _Int8Matrix(self._weight.T, None)
        return self._in_floats(self._weight.T, None)

    def _in_floats(self, weight: Tensor, bias: Tensor | None) -> Product:
        bias = None if bias is None else bias.to(self.dtype)
        if isinstance(weight, StoredWeight) or not weight.is_cpu:  # It is held once.
            return lambda x: functional.linear(x, weight.to(self.dtype), bias)
        weight = weight.to(self.dtype)
        if self.dtype == torch.bfloat16 and cpu_has_bf16():
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _FEW_TOKENS * 4)
            return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
        is_onednn = self.dtype == torch.float32 and cpu_is_x86()
        return partial(onednn_linear if is_onednn else functional.linear, weight=weight, bias=bias)


def forwards(products: Sequence[FrozenProduct], x: Tensor, tokens: int) -> list[Tensor]:
    """Each product, of one precision, with `x`. Its rows after `tokens` are filler."""
    return _apply([product.forwards for product in products], x, tokens)


def backwards(
    products: Sequence[FrozenProduct], gradients: Sequence[Tensor], tokens: int
) -> Tensor:
    """The gradient of the input that they share, from those of their outputs."""
    pairs = zip(products, gradients, strict=True)
    return reduce(Tensor.add_, (_apply([p.backwards], g, tokens)[0] for p, g in pairs))


def _apply(maps: Sequence[Product], x: Tensor, tokens: int) -> list[Tensor]:
    if matrices := [each for each in maps if isinstance(each, _Int8Matrix)]:
        rounded = _Rounded.of(x)
        return [matrix.times(rounded, tokens) for matrix in matrices]
    return [each(x) for each in maps]
