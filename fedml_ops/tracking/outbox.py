"""Writes that wait on disk until the MLflow server has taken them, in order."""

import io
import json
import secrets
import shutil
import threading
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from fedml_ops.durable import write_durably
from fedml_ops.errors import InputError
from fedml_ops.tracking.writes import Write

FORMAT_VERSION = 1
_PROMPT_SECONDS, _RETRY_SECONDS = 10, 2
_HOPELESS = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST")


class Outbox:
    """One process's writes to one run. A thread delivers them, and tries again while that fails.

    `on_delay` is called, from `post`, when the server begins to fall behind.
    """

    def __init__(self, client: MlflowClient, root: Path, on_delay: Callable[[], None]) -> None:
        self._client, self._on_delay = client, on_delay
        self.folder = root / f"{time.time_ns()}-{secrets.token_hex(4)}"
        with _sweep_lock(root):
            self.folder.mkdir()
            self._lock = FileLock(self.folder / "lock")
            self._lock.acquire()
        self._changed = threading.Condition()
        self._posted = self._delivered = 0
        self._is_behind = self._is_closed = False
        self._rejection: Exception | None = None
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
            self._on_delay()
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
        return is_empty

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
                self._rejection = (
                    _send(self._path(self._delivered), self._client) or self._rejection
                )
            except Exception:  # Servers, databases and artifact stores each have their own.
                time.sleep(_RETRY_SECONDS)
                continue
            with self._changed:
                self._delivered += 1
                self._changed.notify_all()


def deliver_leftovers(client: MlflowClient, root: Path) -> None:
    """Delivers what processes that have ended left in their outboxes."""
    if not root.is_dir():
        return
    with _sweep_lock(root):
        for folder in sorted(filter(Path.is_dir, root.iterdir())):
            with suppress(Timeout, FileNotFoundError):
                with FileLock(folder / "lock", timeout=0):
                    for path in sorted(folder.glob("*.zip")):
                        _send(path, client)
                shutil.rmtree(folder)


def _sweep_lock(root: Path) -> FileLock:
    root.mkdir(parents=True, exist_ok=True)
    return FileLock(root / "lock")


def _send(path: Path, client: MlflowClient) -> MlflowException | None:
    """Makes a write and deletes it. One that can never succeed is deleted too; returns why."""
    with zipfile.ZipFile(path) as archive:
        stored = json.loads(archive.read("write.json"))
        if stored.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{path} is from a later release. Upgrade fedml-ops, or move it away.")
        facts = stored["write"]
        files = {name: archive.read(f"files/{name}") for name in facts.pop("files")}
    rejection = None
    try:
        Write(**facts, files=files).make(client)
    except MlflowException as error:
        if error.error_code not in _HOPELESS:
            raise
        rejection = error
    path.unlink()
    return rejection


def _save(path: Path, write: Write) -> None:
    facts = {"format_version": FORMAT_VERSION, "write": vars(write) | {"files": list(write.files)}}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("write.json", json.dumps(facts))
        for name, content in write.files.items():
            archive.writestr(f"files/{name}", content)
    write_durably(path, packed.getvalue())
