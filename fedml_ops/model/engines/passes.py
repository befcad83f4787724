"""One pass over packed tokens, and each record's gradient from what the trained matrices saw.

A linear map's gradient is the outer product of its output's gradient and its input.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedml_ops.model.engines import products
from fedml_ops.model.engines.layouts import Layout
from fedml_ops.model.engines.products import FrozenProduct
from fedml_ops.model.networks import lora_name
from fedml_ops.protocol.recipe import ModelSpec


class Lora(NamedTuple):
    a_name: str
    b_name: str
    a: Tensor
    b: Tensor


@dataclass(frozen=True)
class Linears:
    frozen: Sequence[products.FrozenProduct]
    loras: Mapping[int, Lora]
    """By position in `frozen`."""
    scale: float
    dropout: float
    layout: Layout
    by_record: dict[str, Tensor] | None
    """Gets the records' gradients, by name. Without it, autograd gets their sums."""

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        weights = (weight for lora in self.loras.values() for weight in (lora.a, lora.b))
        outputs: Sequence[Tensor] = _Step.apply(self, x.to(self.frozen[0].dtype), *weights)
        return outputs

    def weight_gradient(self, name: str, by_output: Tensor, x: Tensor) -> Tensor | None:
        if self.by_record is None:
            return by_output.T @ x
        sums, earlier = self.layout.outer_sums(by_output, x), self.by_record.get(name)
        self.by_record[name] = sums if earlier is None else earlier + sums  # A layer may run twice.
        return None


class _Step(torch.autograd.Function):
    """Linear modules that read one input, with their LoRA, as one step for autograd.

    The input is rounded once and its gradient is summed in place. A record's gradient is taken
    while the output's is still in the processor's cache, so neither has to be kept.
    """

    @staticmethod
    def forward(context: Any, linears: Linears, x: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        outputs, kept = products.forwards(linears.frozen, x, linears.layout.tokens), []
        for index, lora in linears.loras.items():
            rate = linears.dropout
            mask = functional.dropout(torch.ones_like(x), rate) if rate else None
            seen = x if mask is None else x * mask
            low = (seen @ lora.a.T.to(x.dtype)).mul_(linears.scale)
            outputs[index].addmm_(low, lora.b.T.to(x.dtype))
            kept += [low, seen if lora.a.requires_grad else None, mask]
        context.linears = linears
        context.save_for_backward(*kept)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        linears, kept = context.linears, context.saved_tensors
        by_outputs = [gradient.contiguous() for gradient in gradients]
        by_x = None
        if context.needs_input_grad[1]:
            by_x = products.backwards(linears.frozen, by_outputs, linears.layout.tokens)
        by_weights = []
        for count, (index, lora) in enumerate(linears.loras.items()):
            (low, seen, mask), by_output = kept[3 * count : 3 * count + 3], by_outputs[index]
            by_low = (by_output @ lora.b.to(low.dtype)).mul_(linears.scale)
            by_weights += [
                linears.weight_gradient(name, left, right) if weight.requires_grad else None
                for name, weight, left, right in (
                    (lora.a_name, lora.a, by_low, seen),
                    (lora.b_name, lora.b, by_output, low),
                )
            ]
            if by_x is not None and mask is None:
                by_x.addmm_(by_low, lora.a.to(low.dtype))
            elif by_x is not None:
                by_x.addcmul_(by_low @ lora.a.to(low.dtype), mask)
        return None, by_x, *by_weights


class Tap(NamedTuple):
    input: Tensor
    output: Tensor
    layout: Layout


@dataclass
class Pass:
    """The trained weights for one pass. `taps` collects what a head's matrices saw, by name."""

    weights: dict[str, Tensor]
    scale: float = 1.0
    dropout: float = 0.0
    by_record: bool = False
    """Whether `gradients` will be asked for. Otherwise autograd gives the batch's sum."""
    taps: dict[str, Tap] = field(default_factory=dict)
    _of_lora: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        spec: ModelSpec,
        weights: dict[str, Tensor],
        trained: Sequence[str] = (),
        *,
        dropout: bool = False,
        by_record: bool = False,
    ) -> "Pass":
        tracked = weights | {name: weights[name].detach().requires_grad_() for name in trained}
        rate = spec.dropout if dropout else 0.0
        return cls(tracked, spec.alpha / max(spec.rank, 1), rate, by_record)

    def linears(
        self, products: Mapping[str, FrozenProduct], x: Tensor, layout: Layout
    ) -> Sequence[Tensor]:
        """The outputs for `x` of the modules with these paths, with LoRA where they have it."""
        names = [(lora_name(path, "A"), lora_name(path, "B")) for path in products]
        loras = {
            index: Lora(a, b, self.weights[a], self.weights[b])
            for index, (a, b) in enumerate(names)
            if a in self.weights
        }
        found = self._of_lora if self.by_record else None
        return Linears([*products.values()], loras, self.scale, self.dropout, layout, found)(x)

    def gradients(self, trained: Sequence[str], outputs: Tensor, errors: Tensor) -> list[Tensor]:
        """`errors` is the loss's gradient by `outputs`. Each result has a row for each record."""
        ends = [self.taps[n].output if n in self.taps else self.weights[n] for n in trained]
        by_end = torch.autograd.grad(outputs, ends, errors, allow_unused=True)
        found = self._of_lora
        for name, gradient in zip(trained, by_end, strict=True):
            if tap := self.taps.get(name):
                found[name] = tap.layout.outer_sums(gradient, tap.input.detach())
        return [found[name].to(self.weights[name].dtype) for name in trained]
