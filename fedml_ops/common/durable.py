"""Files that outlive a crash: each is replaced whole, or not at all."""

import hashlib
import os
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import ConfigDict

from fedml_ops.common.errors import FedmlOpsError, remedy
from fedml_ops.common.schema import Schema


def write_durably(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Replaces the file whole, or not at all. One process at a time may write a given path."""
    draft = path.with_name(f"{path.name}.draft")
    draft.touch(mode=mode)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


Arrays = dict[str, NDArray[np.generic]]
Facts = TypeVar("Facts", bound=Schema)

_FACTS, _CHECKSUM = "__checked_facts__", "__sha256__"
_UNCHECKED_FACTS = "__facts__"
"""Format 1 has no checksum."""


class State(Schema):
    """What changes as a run goes on. Its arrays are left out of the JSON, and saved beside it."""

    model_config = ConfigDict(frozen=False, arbitrary_types_allowed=True)


def save(path: Path, facts: Schema, arrays: Arrays) -> None:
    """Writes one safetensors file, which holds its own checksum."""
    entries = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    entries[_FACTS] = np.frombuffer(facts.model_dump_json().encode(), np.uint8)
    entries[_CHECKSUM] = np.frombuffer(_checksum(entries), np.uint8)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_durably(path, safetensors.numpy.save(entries))
    except OSError as error:
        raise FedmlOpsError(f"Cannot write {path}: {error.strerror}. {remedy(error)}") from error


def load(path: Path, schema: type[Facts]) -> tuple[Facts, Arrays]:
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        name = _UNCHECKED_FACTS if _UNCHECKED_FACTS in arrays else _FACTS
        if name == _FACTS and arrays.pop(_CHECKSUM).tobytes() != _checksum(arrays):
            raise ValueError("its checksum does not fit")
        return schema.model_validate_json(arrays.pop(name).tobytes()), arrays
    except PermissionError as error:
        raise FedmlOpsError(f"Cannot read {path}: {error.strerror}. {remedy(error)}") from error
    except (OSError, safetensors.SafetensorError, KeyError, ValueError) as error:
        raise FedmlOpsError(
            f"{path} is missing, damaged or from a later release, so its run cannot be continued.",
            resumable=False,
        ) from error


def _checksum(arrays: Arrays) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.digest()


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The reverse of `prefixed`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): a for name, a in arrays.items() if name.startswith(start)}
