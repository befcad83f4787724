"""What a site remembers of a run, so that it can go on after a restart.

A reply is written here before it leaves. A request that comes again is answered from here, so no
release is computed twice for one charge. All of it but the key of its masks has been noised, or is
public.
"""

import hashlib
from pathlib import Path
from typing import Literal

from pydantic import Field

from fedml_ops import durable
from fedml_ops.durable import Arrays
from fedml_ops.protocol.messages import Open
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.protocol.release import Inheritance
from fedml_ops.protocol.reports import Logits
from fedml_ops.protocol.scores import Counts


class RunJournal(durable.State):
    """Without a `path` it lasts as long as the process."""

    format_version: Literal[1, 2, 3] = 3
    path: Path | None = Field(default=None, exclude=True)
    request: Open
    """Without its lineage, which is long."""
    inheritance: Inheritance | None = None
    parent: ModelSpec | None = None
    """Until the first round has started from its weights, which are in `arrays`."""
    secret: str | None = None
    """With shared noise: its X25519 key for this run, and below, the other sites' public ones."""
    peers: dict[str, str] | None = None
    counts: dict[int, Counts] = {}
    summed_counts: dict[int, Counts] = {}
    histogram: Counts | None = None
    adapters: dict[int, str] = {}
    traffic: int = 0
    answered: dict[int, str] = {}
    """By position in the plan, the hash of the weights from which a release was made."""
    logits: dict[int, Logits] = {}
    arrays: Arrays = Field(default={}, exclude=True)

    @staticmethod
    def locate(folder: Path, run_id: str, site: str) -> Path:
        """The coordinator chooses a run's id, so it never becomes part of a path as it is."""
        return run_folder(folder, run_id) / f"{_hashed(site)}.safetensors"

    @classmethod
    def read(cls, path: Path) -> "RunJournal":
        stored, arrays = durable.load(path, cls)
        return stored.model_copy(update={"format_version": 3, "path": path, "arrays": arrays})

    def save(self) -> None:
        if self.path:
            durable.save(self.path, self, self.arrays)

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
