"""How far the coordinator has got. All of it is public or has been released."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedml_ops.federation import durable
from fedml_ops.schema.base import Schema
from fedml_ops.schema.messages import Weights
from fedml_ops.schema.release import SitePlan
from fedml_ops.schema.results import RoundRecord


class _Stored(Schema):
    format_version: Literal[1] = 1
    schedule: dict[str, tuple[int, ...]]
    plans: dict[str, SitePlan]
    has_counted: bool
    centre_steps: int
    trained: int
    train_seconds: dict[str, float]
    silent: tuple[str, ...]
    record: RoundRecord | None
    ended_at: float
    bytes_up: Counter[str]
    bytes_down: Counter[str]


@dataclass
class Progress:
    """Saved whenever the weights change, so that a request that is sent again is the same one."""

    schedule: dict[str, tuple[int, ...]]
    plans: dict[str, SitePlan] = field(default_factory=dict)
    has_counted: bool = False
    centre_steps: int = 0
    trained: int = 0
    """The last round whose updates are in `weights`."""
    train_seconds: dict[str, float] = field(default_factory=dict)
    """Of the sites that sent an update in that round."""
    silent: tuple[str, ...] = ()
    """The sites that did not answer when asked for one."""
    record: RoundRecord | None = None
    """Of that round, once it has been scored."""
    ended_at: float = 0
    bytes_up: Counter[str] = field(default_factory=Counter)
    bytes_down: Counter[str] = field(default_factory=Counter)
    weights: Weights = field(default_factory=dict)
    velocity: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))

    @classmethod
    def read(cls, path: Path) -> "Progress":
        stored, arrays = durable.load(path, _Stored)
        return cls(
            **{key: value for key, value in stored if key != "format_version"},
            weights={k: w.astype(np.float32) for k, w in durable.under("weights", arrays).items()},
            velocity=arrays["velocity"].astype(np.float32),
        )

    def save(self, path: Path) -> None:
        facts = {key: value for key, value in vars(self).items() if key in _Stored.model_fields}
        arrays = durable.prefixed("weights", dict(self.weights)) | {"velocity": self.velocity}
        durable.save(path, _Stored(**facts), arrays)
