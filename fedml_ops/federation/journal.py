"""What a site remembers of a run, so that it can go on after a restart.

A reply is written here before it leaves. A request that comes again is answered from here, so no
release is computed twice for one charge. All of it has been noised, or is public.
"""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import Field

from fedml_ops.federation import durable
from fedml_ops.schema.base import Schema
from fedml_ops.schema.messages import Arrays, Open
from fedml_ops.schema.results import Counts, Logits


class _Stored(Schema):
    format_version: Literal[1, 2] = 2
    request: Open
    counts: dict[int, Counts]
    histogram: Counts | None
    adapters: dict[int, str]
    traffic: int
    answered: dict[int, str]
    logits: dict[int, Logits] = Field(default_factory=dict)


@dataclass
class Journal:
    """Without a `path` it lasts as long as the process."""

    path: Path | None
    request: Open
    counts: dict[int, Counts] = field(default_factory=dict)
    histogram: Counts | None = None
    adapters: dict[int, str] = field(default_factory=dict)
    traffic: int = 0
    answered: dict[int, str] = field(default_factory=dict)
    """By position in the plan, the hash of the weights from which a release was made."""
    logits: dict[int, Logits] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)

    @staticmethod
    def locate(folder: Path, run_id: str, site: str) -> Path:
        """The coordinator chooses a run's id, so it never becomes part of a path as it is."""
        return run_folder(folder, run_id) / f"{_hashed(site)}.safetensors"

    @classmethod
    def read(cls, path: Path) -> "Journal":
        stored, arrays = durable.load(path, _Stored)
        return cls(path, **{k: v for k, v in stored if k != "format_version"}, arrays=arrays)

    def save(self) -> None:
        if self.path:
            facts = {k: v for k, v in vars(self).items() if k in _Stored.model_fields}
            durable.save(self.path, _Stored(**facts), self.arrays)

    def get(self, topic: str) -> Arrays:
        return durable.under(topic, self.arrays)

    def put(self, topic: str, arrays: Arrays) -> None:
        self.drop(topic)
        self.arrays |= durable.prefixed(topic, arrays)

    def drop(self, topic: str) -> None:
        self.arrays = {k: v for k, v in self.arrays.items() if not k.startswith(f"{topic}/")}


def run_folder(folder: Path, run_id: str) -> Path:
    """Holds the journals that this machine's sites keep of one run."""
    return folder / _hashed(run_id)


def _hashed(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:24]
