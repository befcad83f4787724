"""Both heads for the fast engine: from one vector a record to logits, with taps for gradients."""

import torch
from torch import Tensor
from torch.nn import functional

from fedml_ops.model import head
from fedml_ops.model.adapted import peft_name
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.engines.layouts import Layout
from fedml_ops.model.engines.passes import Pass, Tap


def centred_logits(pooled: Tensor, current: Pass) -> Tensor:
    inputs = head.inputs(pooled, current.weights[head.CENTRE])
    logits = inputs @ current.weights[head.WEIGHT].T.to(inputs.dtype)
    current.taps[head.WEIGHT] = Tap(inputs, logits, Layout.one_each(pooled))
    return logits


def stock_logits(first_tokens: Tensor, current: Pass, backbone: Backbone) -> Tensor:
    """Each stock head is two linear modules on the first token. BERT's first one stays frozen."""
    layout, parts = Layout.one_each(first_tokens), backbone.parts

    def linear(path: str, x: Tensor) -> Tensor:
        weight, bias = peft_name(f"{path}.weight"), peft_name(f"{path}.bias")
        if weight not in current.weights:
            frozen = backbone.model.get_submodule(path)
            return functional.linear(x, frozen.weight.to(x.dtype), frozen.bias.to(x.dtype))
        output = functional.linear(x, *(current.weights[n].to(x.dtype) for n in (weight, bias)))
        current.taps[weight] = Tap(x, output, layout)
        current.taps[bias] = Tap(torch.ones_like(x[:, :1]), output, layout)
        return output

    activation = getattr(torch, parts.head_activation)
    return linear(parts.head_output, activation(linear(parts.head_hidden, first_tokens)))
