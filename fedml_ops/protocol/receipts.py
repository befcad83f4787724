"""The last release that a coordinator got from each site, kept beside its runs.

A site's whole home may be restored from an old copy, journal and all. Only those who got its
later releases can then tell.
"""

import hmac
from collections.abc import Callable, Collection, Iterable
from itertools import filterfalse
from pathlib import Path
from typing import Literal

from filelock import FileLock

from fedml_ops.common.durable import write_durably
from fedml_ops.common.errors import InputError
from fedml_ops.common.schema import Schema
from fedml_ops.protocol.messages import Receipt
from fedml_ops.protocol.release import SitePlan


class KeptReceipt(Receipt):
    """With enough to charge the run again, if it died before its sites reported."""

    plan: SitePlan
    """With equal releases counted together."""
    part: str
    scope: str
    accounts: tuple[str, ...]
    is_reported: bool = False

    @property
    def brief(self) -> Receipt:
        return Receipt(**self.model_dump(include=set(Receipt.model_fields)))


class ReceiptFile(Schema):
    format_version: Literal[1] = 1
    receipts: tuple[KeptReceipt, ...]


class Receipts:
    """Those of simulated sites, or of real ones: each site's last, and that of each dead run."""

    def __init__(self, home: Path, *, real: bool = False) -> None:
        self.real, name = real, "sites.json" if real else "simulated.json"
        self._path = home / "receipts" / name

    def read(self) -> tuple[KeptReceipt, ...]:
        """The newest last."""
        try:
            return ReceiptFile.model_validate_json(self._path.read_bytes()).receipts
        except (FileNotFoundError, NotADirectoryError):
            return ()
        except ValueError:
            raise InputError(
                f"{self._path} is damaged or from a later release. Upgrade fedml-ops; or run "
                "`fedml-ops ledger repair` after deleting it."
            ) from None

    def keep(self, receipts: Collection[KeptReceipt]) -> None:
        """Raises `InputError` if the file cannot be written."""
        runs = {receipt.site: receipt.run_id for receipt in receipts}

        def is_outdated(old: KeptReceipt) -> bool:
            return old.site in runs and (old.is_reported or old.run_id == runs[old.site])

        self._replace(is_outdated, receipts)

    def forget(self, sites: Collection[str]) -> None:
        self._replace(lambda old: old.site in sites, ())

    def _replace(
        self, is_dropped: Callable[[KeptReceipt], bool], new: Iterable[KeptReceipt]
    ) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._path.with_suffix(".lock")):
                stored = ReceiptFile(receipts=(*filterfalse(is_dropped, self.read()), *new))
                write_durably(self._path, stored.model_dump_json().encode())
        except OSError as error:
            raise InputError(
                f"Cannot keep the sites' receipts in {self._path.parent}: {error.strerror}. Make "
                "that folder writable, or set FEDML_OPS_HOME."
            ) from None


def ledger_id(key: bytes) -> str:
    """Tells ledgers apart, and says nothing of their key."""
    return hmac.digest(key, b"ledger id", "sha256").hex()[:16]
