"""The ledger that the environment names."""

import hashlib

from fedml_ops.privacy.ledger import database
from fedml_ops.privacy.ledger.journal import Journal
from fedml_ops.privacy.ledger.ledger import Ledger
from fedml_ops.privacy.ledger.receipts import Receipts
from fedml_ops.schema.settings import Settings


def open_ledger(settings: Settings) -> Ledger:
    """Raises `LostChargesError` if it is damaged, or behind its journal or a receipt."""
    ledger = Ledger(settings.ledger_location, journal_of(settings))
    ledger.confirm(Receipts(settings).read())
    return ledger


def journal_of(settings: Settings) -> Journal:
    """A home has one for each ledger that it has used. That of its own file moves with it."""
    url, name = database.url_of(settings.ledger_location), "own"
    if database.file_of(url) != settings.private_path("ledger.db"):
        where = (url.get_backend_name(), url.host or url.query.get("host"), url.port, url.database)
        name = hashlib.sha256(repr(where).encode()).hexdigest()[:16]
    return Journal(settings.private_path("journal") / name)
