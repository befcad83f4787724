"""What `resume` needs of an unfinished run. It holds nothing but public and released values."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import numpy as np
from filelock import FileLock, Timeout
from pydantic import model_validator

from fedml_ops.common import durable
from fedml_ops.common.errors import FedmlOpsError, InputError
from fedml_ops.common.schema import Schema
from fedml_ops.config.data import NO_GROUP
from fedml_ops.config.settings import Settings
from fedml_ops.coordinator.events import RoundRecord
from fedml_ops.protocol.messages import Weights
from fedml_ops.site.journal import run_folder

if TYPE_CHECKING:
    from fedml_ops.tracking.store import Store


Plan = TypeVar("Plan")


class Setup(Schema, Generic[Plan]):
    """How a run or an evaluation began. Its plan is kept, so that new defaults cannot change it."""

    format_version: Literal[1, 2, 3] = 3
    pipeline: dict[str, Any]
    plan: Plan
    cohort_account: str
    allow_non_private: bool
    store: str | None = None
    """The `Store.name` of the run's store. Format 1 lacks it."""
    models: tuple[str, ...] = ()
    """Those that an evaluation scores."""
    validation_share: float | None = None
    """If it is missing, it is the pipeline's own `validation_share`."""

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Before format 3, sites sent warnings, and a pipeline without a group meant none."""
        if stored.get("format_version", 3) < 3:
            stored["pipeline"]["data"].setdefault("group", NO_GROUP)
            for site in stored["plan"]["sites"].values():
                site.pop("warnings", None)
        return stored


class RoundStore:
    """The record and the weights of each finished round, in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keep(self, record: RoundRecord, weights: Weights) -> None:
        durable.save(self._path(record.round), record, dict(weights))

    def records(self) -> list[RoundRecord]:
        paths = sorted(self._folder.glob("round-*.safetensors"))
        return [durable.load(path, RoundRecord)[0] for path in paths]

    def weights(self, round: int) -> Weights:
        arrays = durable.load(self._path(round), RoundRecord)[1]
        return {name: array.astype(np.float32) for name, array in arrays.items()}

    def _path(self, round: int) -> Path:
        return self._folder / f"round-{round:04}.safetensors"


class Checkpoint:
    """A run's folder under `FEDML_OPS_HOME`, which is removed when nothing is left to do."""

    def __init__(self, settings: Settings, run_id: str) -> None:
        self._settings, self.run_id = settings, run_id
        self._folder = _root(settings) / run_id
        self._setup = self._folder / "beginning.safetensors"
        self.progress = self._folder / "progress.safetensors"
        self.rounds = RoundStore(self._folder)

    @classmethod
    def find(cls, settings: Settings, run_id: str) -> "Checkpoint":
        """By a run's id, or by enough of its start."""
        root, wanted = _root(settings), run_id.strip().casefold()
        known = unfinished(settings)
        found = [name for name in known if re.fullmatch(r"\w+", wanted) and name.startswith(wanted)]
        if len(found) == 1:
            return cls(settings, found[0])
        others = f" These can be resumed: {', '.join(found or known)}." if known else ""
        if found:
            raise InputError(f"Several runs begin with {run_id!r}.{others}")
        raise InputError(
            f"{root} has no unfinished run {run_id!r}. It has finished, or it stopped before it "
            "had spent anything, or it was a search's trial, or it began with another "
            f"FEDML_OPS_HOME or in another folder.{others}"
        )

    @contextmanager
    def held(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"Run {self.run_id} is still going on, in another process.") from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, setup: Setup[Any]) -> None:
        durable.save(self._setup, setup, {})

    def setup(self, kind: type[Setup[Plan]]) -> Setup[Plan]:
        return durable.load(self._setup, kind)[0]

    def remove(self) -> None:
        """With the journals of the sites that were simulated here."""
        shutil.rmtree(self._folder, ignore_errors=True)
        shutil.rmtree(run_folder(simulated_journals(self._settings), self.run_id), True)


def unfinished(settings: Settings) -> list[str]:
    return sorted(path.parent.name for path in _root(settings).glob("*/beginning.safetensors"))


def remove_abandoned(store: "Store") -> None:
    """Removes the checkpoints of runs that died before they began, or were deleted in MLflow."""
    for checkpoint in (Checkpoint(store.settings, id) for id in unfinished(store.settings)):
        with suppress(FedmlOpsError), checkpoint.held():
            if run := store.find_run(checkpoint.run_id):
                is_abandoned = run.info.lifecycle_stage == "deleted"
            else:
                is_abandoned = checkpoint.setup(Setup[Any]).store == store.name
            if is_abandoned or not checkpoint.progress.exists():
                checkpoint.remove()


def simulated_journals(settings: Settings) -> Path:
    return settings.private_path("simulated")


def _root(settings: Settings) -> Path:
    return settings.home / "checkpoints"
