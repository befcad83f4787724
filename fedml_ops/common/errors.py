"""Errors that are meant for the user: each names its cause and the fix."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_FULL, _FORBIDDEN = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG), (errno.EACCES, errno.EROFS)
DISK_FAULTS = (*_FULL, *_FORBIDDEN)


class FedmlOpsError(Exception):
    """Base class. The command line prints the message alone and exits with `exit_status`."""

    exit_status = 1

    def __init__(self, reason: str, *, resumable: bool = True) -> None:
        """Without `resumable`, the run that it stops cannot go on."""
        super().__init__(reason if resumable else f"{reason} Start a new run.")
        self.reason, self.resumable = reason, resumable


class InputError(FedmlOpsError):
    """A file, key, value or model name cannot be used."""

    exit_status = 2


class AmbiguousNameError(InputError):
    """Several runs have that name."""


class RefusedError(FedmlOpsError):
    """A privacy budget or a policy forbids the request."""

    exit_status = 3


class PrivateRefusalError(RefusedError):
    """A site stops because of what is in its records. The reason must not leave the site."""


def cause_of(error: BaseException) -> str:
    """Another library's error in one line. For a database, its own words."""
    root = getattr(error, "orig", None) or getattr(error.__cause__, "orig", error)
    return without_secrets((str(root).strip() or type(root).__name__).splitlines()[0])[:300]


def remedy(error: OSError) -> str:
    """What to do about a file that cannot be read or written."""
    if error.errno in _FULL:
        return "Make free space on its disk."
    if error.errno in _FORBIDDEN:
        return "Give this user access to it."
    return "Check the path."


def without_secrets(text: str) -> str:
    """With the password or token of every URL in it hidden, before the host or in the query."""
    text = re.sub(r"(://[^:/@\s]*):\S*@", r"\1:***@", text)
    text = re.sub(r"(https?://)[^:/@\s]+@", r"\1***@", text)
    return re.sub(
        r"(?i)([?&;][\w-]*(?:password|pwd|token|secret|signature)=)[^&\s]*", r"\1***", text
    )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Around what writes to a file or folder that the user chose."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another.") from None
