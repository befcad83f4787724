"""Smaller updates. They are already noised, so this costs no privacy, and sizes are fixed."""

import math

import numpy as np
from numpy.typing import NDArray

from fedml_ops.common.durable import Arrays
from fedml_ops.common.errors import FedmlOpsError
from fedml_ops.protocol.recipe import Compression


class Compressor:
    """What one round's compression leaves out is added to the next round's update."""

    def __init__(self, settings: Compression) -> None:
        self._settings = settings
        self._left_over: NDArray[np.float32] | float = 0.0

    def state(self) -> Arrays:
        return {"left_over": np.asarray(self._left_over, np.float32)}

    def restore(self, state: Arrays) -> None:
        if state:
            self._left_over = state["left_over"].astype(np.float32)

    def compress(self, update: NDArray[np.float32]) -> Arrays:
        update = values = (update + self._left_over).astype(np.float32)
        arrays: Arrays = {}
        if self._settings.top_k < 1:
            kept = math.ceil(self._settings.top_k * update.size)
            mask = np.zeros(update.size, bool)
            mask[np.argpartition(np.abs(update), -kept)[-kept:]] = True
            arrays["mask"], values = np.packbits(mask), update[mask]
        if self._settings.bits == 16:
            arrays["scale"] = scale = np.abs(values).max(keepdims=True).clip(min=1e-30)
            arrays["update"] = (values / scale).astype(np.float16)
        else:
            arrays["update"] = values
        self._left_over = update - decompress(arrays, update.size)
        return arrays


def decompress(arrays: Arrays, size: int) -> NDArray[np.float32]:
    """Raises `FedmlOpsError` unless `arrays` hold an update of `size` entries."""
    try:
        values = arrays["update"].astype(np.float32)
        if "scale" in arrays:
            values *= arrays["scale"].astype(np.float32).item()
        if "mask" not in arrays:
            return values.reshape(size)
        mask = np.unpackbits(arrays["mask"].astype(np.uint8), count=size).astype(bool)
        update = np.zeros(size, np.float32)
        update[mask] = values.reshape(mask.sum())
    except (KeyError, ValueError) as error:
        raise FedmlOpsError(f"A site's update does not have the model's {size} entries.") from error
    return update
