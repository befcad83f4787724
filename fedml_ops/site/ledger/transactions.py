"""The one lock under which the ledger is read and changed, and its check against the journal."""

import secrets
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

import sqlalchemy as sa

from fedml_ops.databases import file_of, shown
from fedml_ops.errors import FedmlOpsError, cause_of
from fedml_ops.process import uninterrupted
from fedml_ops.site.data.identity import Hashes, digest
from fedml_ops.site.ledger import database, tables
from fedml_ops.site.ledger.changes import Change, apply
from fedml_ops.site.ledger.database import LostChargesError
from fedml_ops.site.ledger.journal import BEGINNING, TOKEN_BYTES, LedgerJournal


class LedgerDatabase:
    """A ledger database that is whole: a SQLite file, a URL, or memory when `location` is None.

    Raises:
        LostChargesError: It is not, now or at any later transaction.
    """

    def __init__(self, location: Path | str | None, journal: LedgerJournal | None = None) -> None:
        url = database.url_of(location)
        self.location, self.journal = shown(url), journal
        self._thread_lock = threading.RLock()
        self._pending: list[tuple[str, str]] = []
        if (file := file_of(url)) and not file.exists():
            if journal and journal.last_token():
                raise LostChargesError(f"{self.location} is gone, and this site has used it")
            with self._explaining_faults():
                database.create_file(file)
        self._engine = database.connect(url)
        with self._locked() as db:
            self.key = database.open_tables(db)
            self._require_last_change(db)
            if journal and journal.last_token() is None:
                self._pending.append((BEGINNING, add_change(db)))
                database.write_copy(db, journal.start)

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Excludes every other process, and is durable once it ends without an error."""
        with self._locked() as db:
            self._require_last_change(db)
            yield db

    def make(
        self, db: sa.Connection, change: Change, arrays: Mapping[str, Hashes] | None = None
    ) -> None:
        """Applies a change and journals it."""
        if arrays:
            change = change.model_copy(update={"hashes": digest(arrays)})
            if self.journal:
                self.journal.keep(digest(arrays), arrays)
        apply(db, change, arrays or {})
        self._pending.append((change.model_dump_json(), add_change(db)))

    def journal_ahead(self) -> None:
        """Journals the transaction's changes before its commit. Call it last.

        A kill between the two then asks for a repair. In the usual order the journal would lack
        the change for good, which is harmless only for a charge whose release was never made.
        """
        while self.journal and self._pending:
            self.journal.append(*self._pending.pop(0))

    @contextmanager
    def _locked(self) -> Iterator[sa.Connection]:
        """The journal is written after the commit, and so is never ahead of a sound ledger."""
        in_turn = self.journal.lock if self.journal else nullcontext()
        with self._explaining_faults(), self._thread_lock, in_turn, uninterrupted():
            self._pending = []
            with self._engine.begin() as db:
                database.lock(db)
                yield db
            self.journal_ahead()

    def _require_last_change(self, db: sa.Connection) -> None:
        for receipt in self.journal.unmet_receipts() if self.journal else ():
            raise LostChargesError.lacking(receipt)
        token = self.journal and self.journal.last_token()
        if token and not has_change(db, token):
            raise LostChargesError(
                f"{self.location} lacks this site's latest change, so it is an older copy or "
                "another ledger"
            )

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, OSError) as error:
            if type(getattr(error, "orig", None)) is sqlite3.DatabaseError:
                raise LostChargesError(f"{self.location} is damaged ({cause_of(error)})") from error
            raise FedmlOpsError(
                f"The ledger {self.location} cannot be used: {cause_of(error)}. Nothing is "
                "released without it. Check FEDML_OPS_SITE_HOME or FEDML_OPS_LEDGER_URL."
            ) from error


def add_change(db: sa.Connection, token: str | None = None) -> str:
    """Every write calls this, so that `revision` tells whether the ledger has changed."""
    token = token or secrets.token_hex(TOKEN_BYTES)
    db.execute(tables.changes.insert().values(token=token))
    return token


def has_change(db: sa.Connection, token: str) -> bool:
    return db.scalar(sa.select(tables.changes.c.id).filter_by(token=token)) is not None


def revision(db: sa.Connection) -> str | None:
    """Equal as long as the ledger is."""
    return db.scalar(
        sa.select(tables.changes.c.token).order_by(tables.changes.c.id.desc()).limit(1)
    )
