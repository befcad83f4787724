"""Frozen weights that stay in their checkpoint's type, on a GPU or on disk, and act as fp32.

A model of 8 billion weights then takes 16 GB of a GPU, or one tensor's worth of a CPU's memory,
and gives the same outputs in both places.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_BLOCK = 1 << 22
"""Weights that are widened at once."""
_aten = torch.ops.aten
_REARRANGING = (_aten.stack.default, _aten.cat.default, _aten.clone.default)
_GATHERING = (_aten.embedding.default, _aten.index.Tensor, _aten.index_select.default)


class StoredWeight(Tensor):
    """Each operation reads it and widens it anew. Autograd keeps it, not its widened copy."""

    read: Callable[[], Tensor]
    like: Tensor
    """What `read` gives, without data."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, read: Callable[[], Tensor], like: Tensor, device: torch.device) -> Self:
        weight = cls._make_wrapper_subclass(
            cls, like.shape, strides=like.stride(), dtype=torch.float32, device=device
        )
        weight.read, weight.like = read, like
        return weight

    @classmethod
    def of(cls, read: Callable[[], Tensor]) -> Self:
        tensor = read()
        return cls(read, torch.empty_like(tensor, device="meta"), tensor.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredWeight({tuple(self.shape)}, {self.like.dtype}, {self.device})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        def apply(to_tensor: Callable[[Any], Tensor]) -> Any:
            return operation(*tree_map_only(cls, to_tensor, arguments), **options or {})

        first, last = arguments[0], arguments[-1]
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
        can_wait = operation.is_view or operation in _REARRANGING
        can_wait &= all(isinstance(each, cls) for each in tensors)
        if can_wait and not torch.is_inference_mode_enabled():
            like, device = apply(lambda weight: weight.like), tensors[0].device
            if isinstance(like, Tensor):
                return cls(partial(apply, stored), like, device)
            return [cls(partial(_part, apply, i), part, device) for i, part in enumerate(like)]
        if operation is _aten._to_copy.default:
            return first.read().to(options.get("device"), options.get("dtype", first.dtype))
        if operation in _GATHERING:
            return apply(stored).float()
        if operation is _aten.mm.default and isinstance(last, cls):
            blocks = last.read().split(max(1, _BLOCK // len(last)), 1)
            return torch.cat([first @ block.float() for block in blocks], 1)
        if operation._schema.is_mutable and isinstance(first, cls):
            raise RuntimeError("a stored weight cannot be changed")
        return apply(lambda weight: weight.read().float())


def _part(apply: Callable[[Any], Any], index: int) -> Tensor:
    return apply(stored)[index]


def stored(weight: Tensor) -> Tensor:
    """A plain tensor, in the type in which `weight` is kept."""
    return weight.read() if isinstance(weight, StoredWeight) else weight


def blocks(weight: Tensor) -> Iterator[Tensor]:
    """Its values in order, in its own type, on the CPU."""
    for block in stored(weight).detach().flatten().split(_BLOCK):
        yield block.cpu().to(weight.dtype)


def on_disk(files: Sequence[Path]) -> dict[str, Tensor]:
    """The tensors of safetensors files. The matrices are not read yet."""
    tensors = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            names = opened.keys()
        for name in names:
            tensor = _mapped(file, name)
            is_large = tensor.ndim > 1 and tensor.is_floating_point()
            read = partial(_mapped, file, name)
            tensors[name] = StoredWeight.of(read) if is_large else tensor.clone()
    return tensors


def _mapped(file: Path, name: str) -> Tensor:
    """The file's pages leave this process's memory with the tensor."""
    with safe_open(file, "pt") as opened:
        tensor: Tensor = opened.get_tensor(name)
        return tensor


def hold(model: nn.Module, device: torch.device) -> None:
    """Reads what is `on_disk` into the device's memory, a tensor at a time, and moves the rest."""
    for tensor in list(chain(model.parameters(), model.buffers())):
        held = stored(tensor).detach().to(device, copy=isinstance(tensor, StoredWeight))
        if isinstance(tensor, StoredWeight):
            held = StoredWeight.of(held.detach)
        if isinstance(tensor, nn.Parameter):
            held = nn.Parameter(held, requires_grad=False)
        torch.utils.swap_tensors(tensor, held)  # In place, so that tied weights stay tied.


def is_stored(model: nn.Module) -> bool:
    return isinstance(model.get_input_embeddings().weight, StoredWeight)  # type: ignore[operator]


def is_bf16_native(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def quickly(device: torch.device) -> torch.autocast:
    """Within it, a GPU multiplies in bf16."""
    return torch.autocast(device.type, torch.bfloat16, enabled=is_bf16_native(device))
