"""The ledger's journal: what one site home has written to the ledger, kept apart from it.

Each change has a random token, in both. A ledger that lacks the journal's last token was restored
or replaced, and the journal has what it takes to make the changes again.
"""

import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from fedml_ops.common.durable import write_durably
from fedml_ops.protocol.messages import Receipt

Arrays = Mapping[str, NDArray[Any]]

TOKEN_BYTES = 16
BEGINNING = "{}"
"""A journal's first change, whose token ties it to one ledger."""
# A line begins with its break, so one that a crash cut short cannot spoil the next.
_ENDING = re.compile(rb"\t([0-9a-f]{%d})\Z" % (2 * TOKEN_BYTES))


class LedgerJournal:
    """A folder with `start.db`, the ledger when the journal began, and every change since."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._folder, self._path = folder, folder / "changes-1.log"
        self.start = folder / "start.db"
        self._unmet = folder / "unmet-receipt.json"
        self.lock = FileLock(folder / "lock")

    def append(self, change: str, token: str) -> None:
        with self._path.open("ab") as file:
            file.write(f"\n{change}\t{token}".encode())
            file.flush()
            os.fsync(file.fileno())

    def changes(self) -> Iterator[tuple[bytes, str]]:
        """Each change as JSON, with its token."""
        if self._path.exists():
            with self._path.open("rb") as file:
                for line in file:
                    if ending := _ENDING.search(line.removesuffix(b"\n")):
                        yield line[: ending.start()], ending[1].decode()

    def last_token(self) -> str | None:
        if not self._path.exists():
            return None
        with self._path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2 * TOKEN_BYTES - 1))
            ending = _ENDING.search(file.read())
        tokens = [ending[1].decode()] if ending else [token for _, token in self.changes()]
        return tokens[-1] if tokens else None

    def unmet_receipts(self) -> list[Receipt]:
        """One that showed the whole home to be an old copy. It stays until a repair."""
        is_unmet = self._unmet.exists()
        return [Receipt.model_validate_json(self._unmet.read_bytes())] if is_unmet else []

    def note_unmet(self, receipt: Receipt | None) -> None:
        if receipt:
            write_durably(self._unmet, receipt.model_dump_json().encode())
        else:
            self._unmet.unlink(missing_ok=True)

    def keep(self, name: str, arrays: Arrays) -> None:
        """Hashes that changes refer to by their digest."""
        if not (path := self._folder / f"{name}.npz").exists():
            content = io.BytesIO()
            np.savez(content, allow_pickle=False, **arrays)
            write_durably(path, content.getvalue())

    def arrays(self, name: str) -> Arrays:
        with np.load(self._folder / f"{name}.npz") as stored:
            return dict(stored)
