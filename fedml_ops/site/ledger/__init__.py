"""The durable record of every release, in a SQL database. It stores events; ε is derived."""

from fedml_ops.site.ledger.accounts import DataIdentity
from fedml_ops.site.ledger.ledger import Ledger
from fedml_ops.site.ledger.opening import open_ledger
from fedml_ops.site.ledger.reservation import Booking, Reservation
from fedml_ops.site.ledger.statement import RunCost, Statement

__all__ = [
    "Booking",
    "DataIdentity",
    "Ledger",
    "Reservation",
    "RunCost",
    "Statement",
    "open_ledger",
]
