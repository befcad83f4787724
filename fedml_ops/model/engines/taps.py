"""LoRA on packed tokens, and each record's gradient from what the trained matrices saw."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedml_ops.model.adapted import lora_name
from fedml_ops.model.engines.layouts import Layout
from fedml_ops.protocol.recipe import ModelSpec


class Tap(NamedTuple):
    input: Tensor
    output: Tensor
    layout: Layout


@dataclass
class Pass:
    """The trained weights for one pass. `taps` collects what each matrix saw, by its name."""

    weights: dict[str, Tensor]
    scale: float
    dropout: float = 0.0
    taps: dict[str, Tap] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        spec: ModelSpec,
        weights: dict[str, Tensor],
        trained: Sequence[str] = (),
        *,
        dropout: bool = False,
    ) -> "Pass":
        tracked = weights | {name: weights[name].detach().requires_grad_() for name in trained}
        return cls(tracked, spec.alpha / max(spec.rank, 1), spec.dropout if dropout else 0.0)

    def add_lora(self, target: str, x: Tensor, frozen_output: Tensor, layout: Layout) -> Tensor:
        """It adds to `frozen_output` in place."""
        a, b = lora_name(target, "A"), lora_name(target, "B")
        if a not in self.weights:
            return frozen_output
        x = functional.dropout(x, self.dropout) if self.dropout else x
        low = x @ self.weights[a].T.to(x.dtype)
        scaled = low * self.scale
        output = frozen_output.addmm_(scaled, self.weights[b].T.to(x.dtype))
        self.taps[b] = Tap(scaled, output, layout)
        if self.weights[a].requires_grad:
            self.taps[a] = Tap(x, low, layout)
        return output

    def gradients(self, trained: Sequence[str], outputs: Tensor, errors: Tensor) -> list[Tensor]:
        """A linear map's gradient is the outer product of its output's gradient and its input.

        `errors` is the loss's gradient by `outputs`. Each result has a row for each record.
        """
        taps = [self.taps[name] for name in trained]
        by_output = torch.autograd.grad(outputs, [tap.output for tap in taps], errors)
        return [
            tap.layout.outer_sums(gradient, tap.input.detach()).to(self.weights[name].dtype)
            for name, tap, gradient in zip(trained, taps, by_output, strict=True)
        ]
