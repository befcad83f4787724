"""Repairs a ledger: takes its fullest sound copy, and charges that again for all it lacks."""

import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from fedml_ops.common.databases import file_of
from fedml_ops.common.errors import FedmlOpsError, InputError
from fedml_ops.common.schema import Schema
from fedml_ops.config.settings import Settings
from fedml_ops.protocol.receipts import KeptReceipt, ledger_id
from fedml_ops.protocol.reports import SignedReport, SiteReport, is_signed
from fedml_ops.reporting import figures
from fedml_ops.reporting.report import Paragraph, Report, Result, as_notes
from fedml_ops.site.keys import is_own
from fedml_ops.site.ledger import database, journal_of, open_ledger, tables
from fedml_ops.site.ledger.database import LedgerDatabase, LostChargesError
from fedml_ops.site.ledger.history import Statement
from fedml_ops.site.ledger.replay import Replay

_WITHOUT_JOURNAL = (
    "Withdrawals that no backup or journal had are lost, since no report holds them. Run "
    "`fedml-ops withdraw` again for each, before the next run. Set again any missing budget.",
    "A report does not say who was in its run, so later runs on any private data are charged to "
    "the accounts that were restored from reports too.",
)


class Repair(Schema, Result):
    """What `repair_ledger` did."""

    start: str
    """The copy that it began from, in words."""
    from_journal: int
    """Releases that were charged again from the ledger's journal."""
    from_reports: int
    """And from signed reports and receipts."""
    set_aside: Path | None
    """Where the ledger that was replaced is kept."""
    accounts: list[Statement]
    notes: tuple[str, ...] = ()
    """What could not be brought back."""

    def report(self) -> Report:
        yield Paragraph(f"Started from {self.start}.")
        yield Paragraph(
            f"Charged again: {figures.count(self.from_journal, 'release')} from the journal, and "
            f"{self.from_reports:,} from reports and receipts."
        )
        if self.set_aside:
            yield Paragraph(f"What it replaced is kept as {self.set_aside}.")
        yield from (Paragraph(f"Account {one.account}: {one.spent}") for one in self.accounts)
        yield from as_notes(self.notes)

    def _rows(self) -> Iterator[dict[str, Any]]:
        return ({"account": one.account} | one.spent.model_dump() for one in self.accounts)


@dataclass(frozen=True)
class _Copy:
    name: str
    store: LedgerDatabase
    file: Path | None
    """None for the ledger itself."""

    @property
    def charges(self) -> int:
        with self.store.transaction() as db:
            return tables.count_charges(db)


def repair(
    settings: Settings,
    backup: Path | None,
    reports: Sequence[SignedReport],
    receipts: Sequence[KeptReceipt],
    lost: Collection[str] = (),
) -> Repair:
    """All of it happens, or none. Reports and receipts of other ledgers are ignored.

    `lost` has the ids of ledgers that this one replaces.
    """
    journal, url = journal_of(settings), database.url_of(settings.ledger_location)
    had_journal = journal.last_token() is not None and not lost
    with journal.lock, tempfile.TemporaryDirectory(dir=journal.start.parent) as scratch:
        base = _fullest(settings, backup, journal.start, Path(scratch))
        ids, unmet = {ledger_id(base.store.key), *lost}, journal.unmet_receipts()
        own = list(_own_reports(settings, ids, reports))
        with base.store.transaction() as db, _reading_journal(journal.start.parent):
            replay, before = Replay(db, journal), tables.count_charges(db)
            replay.journal()
            replayed = tables.count_charges(db)
            for report in own:
                replay.report(report)
            for receipt in (*receipts, *unmet):
                if receipt.ledger in ids:
                    replay.receipt(receipt)
            for report in own:
                replay.require_total(report)
            after = tables.count_charges(db)
        set_aside = _install(base.store, url, journal.start.parent) if base.file else None
        for change, token in replay.new if journal.last_token() else ():
            journal.append(change, token)
        journal.note_unmet(None)
    return Repair(
        start=base.name,
        from_journal=replayed - before,
        from_reports=after - replayed,
        set_aside=set_aside,
        accounts=open_ledger(settings).statements(),
        notes=_WITHOUT_JOURNAL if after > replayed or not had_journal else (),
    )


def has_history(settings: Settings) -> bool:
    """Whether this home has ever charged anything, as far as its ledger can still tell."""
    try:
        return any(history.entries for history in open_ledger(settings).histories())
    except LostChargesError:
        return True


def _fullest(settings: Settings, backup: Path | None, start: Path, scratch: Path) -> _Copy:
    """Of the copies that have the journal's key, or else the backup's; or an empty one."""

    def draft(name: str, source: Path) -> _Copy:
        file = Path(shutil.copyfile(source, scratch / f"{len(copies)}.db"))
        return _Copy(name, LedgerDatabase(file), file)

    copies: list[_Copy] = []
    if start.exists():
        with suppress(LostChargesError):
            copies.append(draft("the copy with which its journal began", start))
    if backup:
        try:
            copies.append(draft(f"the backup {backup}", backup))
        except (OSError, LostChargesError):
            raise InputError(f"{backup} is missing, or is no whole ledger. Give another.") from None
        if _key_in(backup) != copies[0].store.key:
            raise InputError(f"{backup} is not a backup of this site's ledger. Give another.")
    file = file_of(database.url_of(settings.ledger_location))
    with suppress(LostChargesError):
        if file is None or file.exists():
            copies.append(
                _Copy("the ledger as it was", LedgerDatabase(settings.ledger_location), None)
            )
    if not copies:
        database.create_file(scratch / "empty.db", _key_in(file) if file else None)
        copies.append(draft("an empty ledger, since no whole copy was found", scratch / "empty.db"))
    alike = [copy for copy in reversed(copies) if copy.store.key == copies[0].store.key]
    return max(alike, key=lambda copy: copy.charges)


def _key_in(file: Path) -> bytes | None:
    """It comes early in the file, so a damaged one may still give it."""
    with tempfile.TemporaryDirectory() as scratch, suppress(OSError, sa.exc.DBAPIError):
        engine = database.connect(database.url_of(Path(shutil.copy(file, scratch))))
        with engine.connect() as db:
            db.exec_driver_sql("PRAGMA writable_schema = ON")  # Which overlooks a wrong size.
            return db.scalar(sa.select(tables.meta.c.key))
    return None


def _own_reports(
    settings: Settings, ids: Collection[str], reports: Sequence[SignedReport]
) -> Iterator[SiteReport]:
    for signed in reports:
        if not is_signed(signed.report, public_key=signed.public_key, signature=signed.signature):
            continue
        report = signed.read()
        is_lasting = report.charged and report.accounts and not report.is_synthetic
        if is_lasting and (
            report.ledger in ids or is_own(settings, report.plan.site, signed.public_key)
        ):
            yield report


def _install(repaired: LedgerDatabase, url: sa.URL, folder: Path) -> Path | None:
    """Puts it in the ledger's place, and returns where what was there is kept."""
    kept = folder / f"replaced-{time.strftime('%Y%m%d-%H%M%S')}.db"
    with repaired.transaction() as source:
        if file := file_of(url):
            if file.exists():
                shutil.copy(file, kept)
            for suffix in ("-journal", "-wal", "-shm"):  # SQLite would apply them to the new file.
                Path(f"{file}{suffix}").unlink(missing_ok=True)
            database.write_copy(source, file)
        else:
            with database.connect(url).begin() as target:
                database.lock(target)
                with suppress(sa.exc.DBAPIError), target.begin_nested():
                    database.write_copy(target, kept)
                database.copy(source, target)
    return kept if kept.exists() else None


@contextmanager
def _reading_journal(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        raise FedmlOpsError(
            f"The ledger's journal {folder} is damaged or from a later release. Nothing was "
            "changed. Move it away, and repair from a backup and the signed reports."
        ) from error
