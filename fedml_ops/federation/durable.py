"""Files that outlive a crash: each is replaced whole, or not at all."""

import os
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from fedml_ops.errors import FedmlOpsError
from fedml_ops.schema.base import Schema
from fedml_ops.schema.messages import Arrays

Facts = TypeVar("Facts", bound=Schema)

_FACTS = "__facts__"


def save(path: Path, facts: Schema, arrays: Arrays) -> None:
    """Writes one safetensors file."""
    entries = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    entries[_FACTS] = np.frombuffer(facts.model_dump_json().encode(), np.uint8)
    draft = path.with_name(f"{path.name}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(safetensors.numpy.save(entries))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise FedmlOpsError(f"Cannot write {path}: {error.strerror}. Free some space.") from error


def load(path: Path, schema: type[Facts]) -> tuple[Facts, Arrays]:
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        return schema.model_validate_json(arrays.pop(_FACTS).tobytes()), arrays
    except (OSError, safetensors.SafetensorError, KeyError, ValueError) as error:
        raise FedmlOpsError(
            f"{path} is missing, damaged or from a later release, so its run cannot be continued. "
            "Start a new run."
        ) from error


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The reverse of `prefixed`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): a for name, a in arrays.items() if name.startswith(start)}
