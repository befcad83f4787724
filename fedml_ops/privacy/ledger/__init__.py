"""The durable record of every release, in a SQL database. It stores events; ε is derived."""

from fedml_ops.privacy.ledger.changes import UnitSet
from fedml_ops.privacy.ledger.ledger import Ledger
from fedml_ops.privacy.ledger.matching import Claim
from fedml_ops.privacy.ledger.opening import open_ledger
from fedml_ops.privacy.ledger.reservation import Booking, Reservation
from fedml_ops.privacy.ledger.statement import RunCost, Statement
from fedml_ops.privacy.ledger.tables import LIFETIME

__all__ = [
    "LIFETIME",
    "Booking",
    "Claim",
    "Ledger",
    "Reservation",
    "RunCost",
    "Statement",
    "UnitSet",
    "open_ledger",
]
