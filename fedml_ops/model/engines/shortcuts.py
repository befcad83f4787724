"""Modules that the library writes in many passes over memory, in fewer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation

from fedml_ops.model.engines.products import widened


def take_shortcuts(model: nn.Module, precision: str) -> None:
    for module in model.modules():
        if type(module) is NewGELUActivation:
            # The exact form is quickest, and within the rounding.
            form = "none" if precision in ("bf16", "int8") else "tanh"
            module.forward = partial(functional.gelu, approximate=form)
        elif type(module).__name__.endswith("RMSNorm") and (norm := _as_rms_norm(module)):
            module.forward = norm


@torch.no_grad()
def _as_rms_norm(module: Any) -> Any:
    """Families differ in how they keep the scale, so it is read from the module's output."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    weight = getattr(module, "weight", None)
    if epsilon is None or weight is None or weight.ndim != 1:
        return None
    scale = module(torch.full_like(weight, 2.0**20)[None])[0]

    def norm(x: Tensor) -> Tensor:
        if x.is_cuda:
            return functional.rms_norm(widened(x), scale.shape, scale, epsilon)
        return _RmsNorm.apply(widened(x), scale, epsilon)

    trial = torch.linspace(-1e-2, 3e-2, len(weight)).to(weight)[None]
    return norm if torch.allclose(norm(trial), module(trial), rtol=1e-5, atol=1e-7) else None


class _RmsNorm(torch.autograd.Function):
    """With a frozen weight, in half the passes that autograd takes."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse = (x.norm(dim=-1, keepdim=True).square() / x.shape[-1] + epsilon).rsqrt()
        normed = x * inverse
        context.save_for_backward(normed, inverse, weight)
        return normed * weight

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        normed, inverse, weight = context.saved_tensors
        gradient = gradients[0] * weight
        along = (gradient * normed).mean(-1, keepdim=True)
        return gradient.addcmul_(normed, along, value=-1).mul_(inverse), None, None
