"""A pandas DataFrame or a Hugging Face Dataset in place of a data file.

A config holds only a placeholder for it, so that logging or saving the config stores no record.
"""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedml_ops.errors import InputError

_MARK = "<table in "


@dataclass(frozen=True, eq=False)
class Frame:
    """Keeps a table from being copied, compared or printed along with its config."""

    table: Any = field(repr=False)

    def __deepcopy__(self, memo: object) -> "Frame":
        return self


Frames = dict[Path, Frame]
"""By placeholder."""


def placeholder(key: str) -> Path:
    return Path(f"{_MARK}{key}>")


def is_placeholder(path: Path) -> bool:
    return str(path).startswith(_MARK)


def is_table(value: object) -> bool:
    """A library that was never imported has made none."""
    kinds = {"pandas": "DataFrame", "datasets": "Dataset"}.items()
    return any(isinstance(value, getattr(sys.modules.get(m), kind, ())) for m, kind in kinds)


def without_tables(config: Mapping[str, Any], frames: Frames, prefix: str = "") -> dict[str, Any]:
    """`config` with a placeholder for each table, which is put in `frames`."""

    def stripped(value: Any, key: str) -> Any:
        if is_table(value):
            frames[placeholder(key)] = Frame(value)
            return str(placeholder(key))
        if isinstance(value, Mapping):
            return without_tables(value, frames, f"{key}.")
        if isinstance(value, list | tuple):
            return [stripped(item, f"{key}[{index}]") for index, item in enumerate(value)]
        return value

    return {key: stripped(value, f"{prefix}{key}") for key, value in config.items()}


Table = Any
"""A file's path, a pandas DataFrame or a Hugging Face Dataset."""


@dataclass(frozen=True, eq=False)
class Place:
    """Where a function's argument has its records: a file, or a table and its placeholder."""

    path: Path
    table: Any = field(default=None, repr=False)


def table_or_path(given: Table, argument: str) -> Place:
    if is_table(given):
        return Place(placeholder(argument), given)
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"{argument}: give a file, a pandas DataFrame or a Hugging Face Dataset. For a list or "
            'a Series of texts, that is pd.DataFrame({"text": texts}).'
        )
    return Place(Path(given).expanduser())
