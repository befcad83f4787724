"""Writes files that must outlive a crash."""

import os
from pathlib import Path


def write_durably(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Replaces the file whole, or not at all. One process at a time may write a given path."""
    draft = path.with_name(f"{path.name}.draft")
    draft.touch(mode=mode)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
