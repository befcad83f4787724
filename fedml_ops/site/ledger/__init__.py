"""The durable record of every release, in a SQL database. It stores events; ε is derived."""

import hashlib

from fedml_ops.common.databases import file_of
from fedml_ops.config.settings import Settings
from fedml_ops.protocol.receipts import Receipts
from fedml_ops.site.ledger import database
from fedml_ops.site.ledger.accounts import DataIdentity
from fedml_ops.site.ledger.history import RunCost, Statement
from fedml_ops.site.ledger.journal import LedgerJournal
from fedml_ops.site.ledger.ledger import Ledger
from fedml_ops.site.ledger.reservation import Booking, Reservation

__all__ = [
    "Booking",
    "DataIdentity",
    "Ledger",
    "Reservation",
    "RunCost",
    "Statement",
    "open_ledger",
]


def open_ledger(settings: Settings) -> Ledger:
    """Raises `LostChargesError` if it is damaged, or behind its journal or a receipt."""
    ledger = Ledger(settings.ledger_location, journal_of(settings))
    ledger.confirm([r.brief for r in Receipts(settings.home).read() if r.ledger == ledger.id])
    return ledger


def require_no_lost_home(ledger: Ledger, settings: Settings) -> None:
    """Raises `RefusedError` if it is empty, though sites that were simulated here have released."""
    if not ledger.histories():
        ledger.confirm([receipt.brief for receipt in Receipts(settings.home).read()])


def journal_of(settings: Settings) -> LedgerJournal:
    """A home has one for each ledger that it has used. That of its own file moves with it."""
    url, name = database.url_of(settings.ledger_location), "own"
    if file_of(url) != settings.private_path("ledger.db"):
        where = (url.get_backend_name(), url.host or url.query.get("host"), url.port, url.database)
        name = hashlib.sha256(repr(where).encode()).hexdigest()[:16]
    return LedgerJournal(settings.private_path("journal") / name)
