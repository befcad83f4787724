"""How far the coordinator has got. All of it is public or has been released."""

from collections import Counter
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedml_ops import durable
from fedml_ops.coordinator.events import RoundRecord
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.release import SitePlan


class Progress(durable.State):
    """Saved whenever the weights change, so that a request that is sent again is the same one."""

    format_version: Literal[1, 2, 3] = 3
    schedule: dict[str, tuple[int, ...]]
    plans: dict[str, SitePlan] = {}
    has_counted: bool = False
    log_prior: tuple[float, ...] = ()
    """From the released label counts, if the recipe has a `prior`."""
    centre_steps: int = 0
    trained: int = 0
    """The last round whose updates are in `weights`."""
    steps_done: int = 0
    """With shared noise: of the round after that. `stepping` has its weights and optimiser."""
    train_seconds: dict[str, float] = {}
    """Of the sites that sent an update in that round."""
    silent: tuple[str, ...] = ()
    """The sites that did not answer when asked for one."""
    record: RoundRecord | None = None
    """Of that round, once it has been scored."""
    ended_at: float = 0
    bytes_up: Counter[str] = Counter()
    bytes_down: Counter[str] = Counter()
    weights: Weights = Field(default={}, exclude=True)
    velocity: NDArray[np.float32] = Field(default=np.zeros(0, np.float32), exclude=True)
    stepping: durable.Arrays = Field(default={}, exclude=True)

    def participants(self, round: int) -> list[str]:
        return [name for name, rounds in self.schedule.items() if round in rounds]

    @classmethod
    def read(cls, path: Path) -> "Progress":
        state, arrays = durable.load(path, cls)
        state.weights = {
            k: w.astype(np.float32) for k, w in durable.under("weights", arrays).items()
        }
        state.velocity = arrays["velocity"].astype(np.float32)
        state.stepping = durable.under("stepping", arrays)
        return state

    def save(self, path: Path) -> None:
        arrays = durable.prefixed("weights", dict(self.weights)) | {"velocity": self.velocity}
        durable.save(path, self, arrays | durable.prefixed("stepping", self.stepping))
