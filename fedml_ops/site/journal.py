"""What a site remembers of a run, so that it can go on after a restart.

A reply is written here before it leaves. A request that comes again is answered from here, so no
release is computed twice for one charge. All of it has been noised, or is public. A share of
a masked sum is kept before masking, since masks are agreed anew after each restart.
"""

import hashlib
import re
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedml_ops.common import durable
from fedml_ops.common.durable import Arrays
from fedml_ops.protocol.messages import Open, OpenEvaluation
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.protocol.release import Inheritance, SiteSize
from fedml_ops.protocol.reports import Logits, Missing
from fedml_ops.protocol.scores import Counts, PairedCounts


class Journal(durable.State):
    """Without a `path` it lasts as long as the process."""

    format_version: Literal[1, 2, 3, 4] = 4
    path: Path | None = Field(default=None, exclude=True)
    request: Open | OpenEvaluation
    """A training run's is kept without its lineage, which is long."""
    size: SiteSize | None = None
    """What the site declared when the run began. Earlier formats declared it otherwise."""
    inheritance: Inheritance | None = None
    parent: ModelSpec | None = None
    """Until the first round has started from its weights, which are in `arrays`."""
    counts: dict[int, Counts] = {}
    summed_counts: dict[int, Counts] = {}
    histogram: Counts | None = None
    evaluation: PairedCounts | None = None
    summed_evaluation: PairedCounts | None = None
    adapters: dict[int, str] = {}
    traffic: int = 0
    answered: dict[int, str] = {}
    """By position in the plan, the hash of the weights from which a release was made."""
    missing: Missing = {}
    missed: set[int] = set()
    """The positions of the sums that were made while this site was away."""
    logits: dict[int, Logits] = {}
    arrays: Arrays = Field(default={}, exclude=True)

    @staticmethod
    def locate(folder: Path, run_id: str, site: str) -> Path:
        """The coordinator chooses a run's id, so it never becomes part of a path as it is."""
        return run_folder(folder, run_id) / f"{_hashed(site)}.safetensors"

    @model_validator(mode="before")
    @classmethod
    def _without_old_secret(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in stored.items() if key not in ("secret", "peers")}

    @classmethod
    def read(cls, path: Path) -> Self:
        stored, arrays = durable.load(path, cls)
        if stored.format_version < 4:
            arrays = _upgraded(arrays)
        return stored.model_copy(update={"format_version": 4, "path": path, "arrays": arrays})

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


def _upgraded(arrays: Arrays) -> Arrays:
    """Counts had another layout, and shares were kept masked. Neither can be sent again."""
    kept = {k: v for k, v in arrays.items() if not re.fullmatch(r"metrics/.*|.*/masked", k)}
    shares = (name.removesuffix("masked") for name in arrays if name.endswith("/masked"))
    return kept | {f"{share}lost": np.ones(1) for share in shares}


def run_folder(folder: Path, run_id: str) -> Path:
    """Holds the journals that this machine's sites keep of one run."""
    return folder / _hashed(run_id)


def _hashed(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:24]
