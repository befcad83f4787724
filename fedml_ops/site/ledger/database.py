"""The ledger's database: whether it is whole, and the one lock under which it is used."""

import os
import secrets
import shlex
import sqlite3
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import sqlalchemy as sa

from fedml_ops.common.databases import database_url, file_of, shown
from fedml_ops.common.errors import FedmlOpsError, InputError, RefusedError, cause_of
from fedml_ops.common.process import uninterrupted
from fedml_ops.protocol.messages import Receipt
from fedml_ops.site.data.identity import Hashes, digest
from fedml_ops.site.ledger import tables
from fedml_ops.site.ledger.changes import Change, apply
from fedml_ops.site.ledger.journal import BEGINNING, TOKEN_BYTES, LedgerJournal

_POSTGRES_LOCK = 0x6665646D6C


class LostChargesError(RefusedError):
    """The ledger may lack a charge that was made, so it admits nothing and reports nothing."""

    def __init__(self, cause: str) -> None:
        self.cause = cause
        super().__init__(
            f"The ledger may have lost charges: {cause}. Nothing is released until it is whole. "
            "Run `fedml-ops ledger repair`, with `--from FILE` to restore a backup first."
        )

    @classmethod
    def lacking(cls, receipt: Receipt) -> "LostChargesError":
        return cls(
            f"it lacks a release that site {receipt.site!r} made in run {receipt.run_id}, so it "
            "is an older copy"
        )


def other_ledger(sites: Sequence[str]) -> RefusedError:
    """For sites whose receipts come from a ledger that they no longer have."""
    names = [shlex.quote(site) for site in sites]
    return RefusedError(
        f"Site {sites[0]!r} has made releases under another ledger, so this one lacks what its "
        "people have spent and who has withdrawn. Restore the site's FEDML_OPS_SITE_HOME, or run "
        "`fedml-ops ledger repair --from BACKUP` there. Only if there is no backup, run "
        f"`fedml-ops ledger repair --site {' --site '.join(names)}`. If it is a new site that only "
        f"has the same name, run `fedml-ops ledger new-site {' '.join(names)}` at the coordinator."
    )


def url_of(location: Path | str | None) -> sa.URL:
    return database_url(location, "FEDML_OPS_LEDGER_URL")


def connect(url: sa.URL) -> sa.Engine:
    if url.get_backend_name() == "sqlite":
        # `lock` issues BEGIN itself, to take the write lock before it reads.
        arguments = {"isolation_level": None, "timeout": 120, "check_same_thread": False}
        return sa.create_engine(url, connect_args=arguments, poolclass=sa.StaticPool)
    # At a stricter level, a transaction would read the tables as they were before its lock.
    return sa.create_engine(url, pool_pre_ping=True, isolation_level="READ COMMITTED")


def lock(db: sa.Connection) -> None:
    """Excludes every other process until the transaction ends, and has its commit be durable."""
    if db.dialect.name == "postgresql":
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRES_LOCK)))
        if db.scalar(sa.select(sa.func.current_setting("synchronous_commit"))) == "off":
            db.exec_driver_sql("SET LOCAL synchronous_commit = on")
    else:
        db.exec_driver_sql("BEGIN IMMEDIATE")


def create_file(path: Path, key: bytes | None = None) -> None:
    """A new ledger appears whole, so that an empty file is always a damaged one."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        engine = connect(url_of(draft))
        with engine.begin() as db:
            lock(db)
            tables.create(db, key)
        engine.dispose()
        with suppress(FileExistsError):
            os.link(draft, path)


def open_tables(db: sa.Connection) -> bytes:
    """Checks the tables, creates or upgrades them if need be, and returns the ledger's key.

    Raises:
        LostChargesError: Something is missing.
        InputError: A later release made them.
    """
    where, file = shown(db.engine.url), file_of(db.engine.url)
    if file and (damage := _file_damage(db, file)):
        raise LostChargesError(f"{where} is damaged ({damage})")
    found = set(sa.inspect(db).get_table_names()) & set(tables.schema.tables)
    if not found:
        tables.create(db)
        found = set(tables.schema.tables)
    meta = tables.meta
    version = db.scalar(sa.select(meta.c.format_version)) if meta.name in found else None
    if version and version > tables.FORMAT_VERSION:
        raise InputError(
            f"The ledger {where} has format {version}, and this release reads up to "
            f"{tables.FORMAT_VERSION}. Upgrade fedml-ops."
        )
    if not version or tables.names_of_format(version) - found:
        raise LostChargesError(f"{where} lacks some of its tables")
    if version < tables.FORMAT_VERSION:
        tables.upgrade(db, version)
    key, made = db.execute(sa.select(meta.c.key, meta.c.charges)).one()
    if (held := tables.count_charges(db)) < made:
        raise LostChargesError(f"{where} holds {held:,} of its {made:,} charges")
    return bytes(key)


def _file_damage(db: sa.Connection, file: Path) -> str | None:
    """SQLite reads a page that was cut short as zeros, and `quick_check` may not notice."""
    pages, page_size, finding = (
        db.exec_driver_sql(f"PRAGMA {name}").scalar_one()
        for name in ("page_count", "page_size", "quick_check(1)")
    )
    size = file.stat().st_size
    if size == 0:
        return "it is empty"
    if size % page_size or (size < pages * page_size and not Path(f"{file}-wal").exists()):
        return "it was cut short"
    return None if finding == "ok" else str(finding).splitlines()[-1]


def copy(source: sa.Connection, target: sa.Connection) -> None:
    """Replaces the ledger in `target` with that in `source`. Either may be of any kind."""
    tables.schema.drop_all(target)
    tables.schema.create_all(target)
    for table in tables.schema.sorted_tables:
        for rows in source.execute(table.select()).mappings().partitions(1000):
            target.execute(table.insert(), list(map(dict, rows)))
        if target.dialect.name == "postgresql" and "id" in table.c:
            sequence = sa.func.pg_get_serial_sequence(table.name, "id")
            following = sa.func.coalesce(sa.func.max(table.c.id), 0) + 1
            target.execute(sa.select(sa.func.setval(sequence, following, False)))


def write_copy(source: sa.Connection, path: Path) -> None:
    """As a SQLite file that only its owner can read, which appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.touch(mode=0o600)
        engine = connect(url_of(draft))
        with engine.begin() as target:
            lock(target)
            copy(source, target)
        engine.dispose()
        draft.replace(path)


class LedgerDatabase:
    """A ledger database that is whole: a SQLite file, a URL, or memory when `location` is None.

    Raises:
        LostChargesError: It is not, now or at any later transaction.
    """

    def __init__(self, location: Path | str | None, journal: LedgerJournal | None = None) -> None:
        url = url_of(location)
        self.location, self.journal = shown(url), journal
        self._thread_lock = threading.RLock()
        self._pending: list[tuple[str, str]] = []
        if (file := file_of(url)) and not file.exists():
            if journal and journal.last_token():
                raise LostChargesError(f"{self.location} is gone, and this site has used it")
            with self._explaining_faults():
                create_file(file)
        self._engine = connect(url)
        with self._locked() as db:
            self.key = open_tables(db)
            self._require_last_change(db)
            if journal and journal.last_token() is None:
                self._pending.append((BEGINNING, add_change(db)))
                write_copy(db, journal.start)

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
                lock(db)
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
