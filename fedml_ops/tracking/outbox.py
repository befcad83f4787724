"""A run's writes to MLflow, as values that wait on disk until the server has taken them."""

import io
import json
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from fedml_ops.common.durable import write_durably
from fedml_ops.common.errors import InputError
from fedml_ops.tracking import logged_models

FORMAT_VERSION = 2
_PROMPT_SECONDS, _RETRY_SECONDS = 10, 2
_HOPELESS = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST")
_UNWELCOME = ("ENDPOINT_NOT_FOUND", "PERMISSION_DENIED")
"""The server has answered, so these are no outage. Its owner can mend them."""
_SET_ASIDE = "set-aside"

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Write:
    """Making one twice leaves the same run as making it once."""

    run_id: str
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    step: int = 0
    timestamp: int = 0
    """In milliseconds."""
    files: dict[str, bytes] = field(default_factory=dict)
    folder: str | None = None
    status: str | None = None
    """Ends the run."""
    is_adapter: bool = False
    """`files` are the run's result, of round `step`, and become a logged model."""

    def make(self, client: MlflowClient) -> None:
        if self.metrics or self.params or self.tags:
            client.log_batch(
                self.run_id,
                [Metric(k, value, self.timestamp, self.step) for k, value in self.metrics.items()],
                [Param(*pair) for pair in self.params.items()],
                [RunTag(*pair) for pair in self.tags.items()],
            )
        if self.files:
            with _staged(self.files, self.timestamp) as folder:
                if self.is_adapter:
                    logged_models.log_adapter(client, self.run_id, folder, self.step)
                else:
                    client.log_artifacts(self.run_id, folder, self.folder)
        if self.status in ("FAILED", "KILLED"):
            logged_models.drop_unfinished(client, self.run_id)
        if self.status:
            client.set_terminated(self.run_id, self.status, self.timestamp or None)

    def __str__(self) -> str:
        largest = max(self.files, key=lambda name: len(self.files[name]), default=None)
        what = Path(self.folder or "", largest).as_posix() if largest else "a batch of metrics"
        return f"{what} of run {self.run_id}"


def is_too_large(error: BaseException) -> bool:
    """MLflow passes a proxy's status on in words alone, and S3 has a name for it."""
    return bool(re.search(r"413 Client Error|error code 413|\(413\)|EntityTooLarge", str(error)))


@contextmanager
def _staged(files: Mapping[str, bytes], timestamp: int) -> Iterator[str]:
    """A local store keeps each file's time, so that is set to the write's."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            if timestamp:
                os.utime(path, (timestamp / 1000,) * 2)
        yield folder


class Outbox:
    """One process's writes to one run. A thread delivers them, and tries again while that fails.

    `warn` is told, from `post` and `close`, when the server falls behind or a write is set aside.
    """

    def __init__(self, client: MlflowClient, root: Path, warn: Warn) -> None:
        self._client, self._warn = client, warn
        self.folder = root / f"{time.time_ns()}-{secrets.token_hex(4)}"
        with _sweep_lock(root):
            self.folder.mkdir()
            self._lock = FileLock(self.folder / "lock")
            self._lock.acquire()
        self._changed = threading.Condition()
        self._posted = self._delivered = 0
        self._is_behind = self._is_closed = False
        self._rejection: Exception | None = None
        self._warnings: list[str] = []
        threading.Thread(target=self._deliver, daemon=True).start()

    def post(self, write: Write) -> None:
        """Returns once the server has `write`, or at once during an outage.

        Raises:
            MlflowException: The server has refused a write for good.
        """
        _save(self._path(self._posted), write)
        with self._changed:
            self._is_behind &= self._delivered < self._posted
            self._posted += 1
            self._changed.notify_all()
        if not self._is_behind and not self._drain(_PROMPT_SECONDS):
            self._is_behind = True
            self._warn("The MLflow server does not answer. What it misses is kept, and sent later.")
        self._pass_on_warnings()
        if rejection := self._rejection:
            self._rejection = None
            raise rejection

    def close(self, patience: float) -> bool:
        """Says whether all was delivered. What was not stays for `deliver_leftovers`."""
        try:
            is_empty = self._drain(patience)
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
            self._lock.release()
        if is_empty:
            shutil.rmtree(self.folder, ignore_errors=True)
        self._pass_on_warnings()
        return is_empty

    def _pass_on_warnings(self) -> None:
        while self._warnings:
            self._warn(self._warnings.pop(0))

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:08}.zip"

    def _drain(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._delivered == self._posted, seconds)

    def _deliver(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._delivered < self._posted)
                if self._is_closed:
                    return
            try:
                path = self._path(self._delivered)
                rejection = _send(path, self._client, self._warnings.append)
                self._rejection = rejection or self._rejection
            except Exception:  # Servers, databases and artifact stores each have their own.
                time.sleep(_RETRY_SECONDS)
                continue
            with self._changed:
                self._delivered += 1
                self._changed.notify_all()


def deliver_leftovers(client: MlflowClient, root: Path, warn: Warn) -> None:
    """Delivers what ended processes left in their outboxes, and tries again what was set aside."""
    if not root.is_dir():
        return
    with _sweep_lock(root):
        for path in sorted(root.glob(f"{_SET_ASIDE}/*.zip")):
            _send(path, client, warn)
        for folder in sorted(f for f in root.iterdir() if f.is_dir() and f.name != _SET_ASIDE):
            with suppress(Timeout, FileNotFoundError):
                with FileLock(folder / "lock", timeout=0):
                    for path in sorted(folder.glob("*.zip")):
                        _send(path, client, warn)
                shutil.rmtree(folder)


def _sweep_lock(root: Path) -> FileLock:
    root.mkdir(parents=True, exist_ok=True)
    return FileLock(root / "lock")


def _send(path: Path, client: MlflowClient, warn: Warn) -> MlflowException | None:
    """Makes a write and deletes it. One that can never succeed is deleted too; returns why."""
    try:
        write = _load(path)
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError):
        kept = _set_aside(path, ".damaged")
        warn(f"A write to MLflow is damaged, and is set aside as {kept}. The others are sent.")
        return None
    rejection = None
    try:
        write.make(client)
    except Exception as error:
        if isinstance(error, MlflowException) and error.error_code in _UNWELCOME:
            warn(
                f"The MLflow server refuses {write} ({error.error_code}). It waits in "
                f"{_set_aside(path, '.zip')}, and `fedml-ops doctor` tries it again."
            )
            return None
        if is_too_large(error):
            warn(
                f"The MLflow server or its proxy refuses {write} as too large (HTTP 413). It waits "
                f"in {_set_aside(path, '.zip')}. Raise the limit; `fedml-ops doctor` then sends it."
            )
            return None
        if not (isinstance(error, MlflowException) and error.error_code in _HOPELESS):
            raise
        rejection = error
    path.unlink()
    return rejection


def _set_aside(path: Path, suffix: str) -> Path:
    folder = path.parent.with_name(_SET_ASIDE)
    folder.mkdir(exist_ok=True)
    name = path.stem if path.parent == folder else f"{path.parent.name}-{path.stem}"
    return path.replace(folder / f"{name}{suffix}")


def _load(path: Path) -> Write:
    with zipfile.ZipFile(path) as archive:
        stored = json.loads(archive.read("write.json"))
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} is from a later release. Upgrade fedml-ops, or move it away.")
        facts = stored["write"]
        files = {name: archive.read(f"files/{name}") for name in facts.pop("files")}
    return Write(**facts, files=files)


def _save(path: Path, write: Write) -> None:
    facts = {"format_version": FORMAT_VERSION, "write": vars(write) | {"files": list(write.files)}}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("write.json", json.dumps(facts))
        for name, content in write.files.items():
            archive.writestr(f"files/{name}", content)
    write_durably(path, packed.getvalue())
