"""One pass over packed tokens, and each record's gradient from what the trained matrices saw.

A linear map's gradient is the outer product of its output's gradient and its input.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fedml_ops.model.adapted import lora_name
from fedml_ops.model.engines.layouts import Layout
from fedml_ops.model.engines.linears import Linears, Lora
from fedml_ops.model.engines.products import FrozenProduct
from fedml_ops.protocol.recipe import ModelSpec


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
