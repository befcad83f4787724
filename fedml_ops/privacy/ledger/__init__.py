"""The durable record of every release, in a SQL database. It stores events; ε is derived."""

from fedml_ops.privacy.ledger.accounts import Claim
from fedml_ops.privacy.ledger.ledger import Booking, Ledger, Reservation
from fedml_ops.privacy.ledger.statement import RunCost, Statement

__all__ = ["Booking", "Claim", "Ledger", "Reservation", "RunCost", "Statement"]
