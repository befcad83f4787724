"""The ledger's tables, and their upgrade from earlier formats."""

import secrets
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from fedml_ops.protocol.release import SitePlan
from fedml_ops.protocol.reports import was_cohort

FORMAT_VERSION = 4

schema = sa.MetaData()
# Hashes are stored as little-endian uint64, sorted.

meta = sa.Table(
    "ledger_meta",
    schema,
    sa.Column("format_version", sa.Integer, primary_key=True),
    sa.Column("key", sa.LargeBinary, nullable=False),
    sa.Column("charges", sa.Integer, nullable=False, server_default="0"),  # how many were made
)
changes = sa.Table(
    "ledger_changes",
    schema,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("token", sa.Text, nullable=False, unique=True),  # random, and in the journal too
)
accounts = sa.Table(
    "ledger_accounts",
    schema,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    sa.Column("named_by_user", sa.Boolean, nullable=False),  # if not, format 3 inferred it
    sa.Column("fingerprints", sa.LargeBinary, nullable=False),  # hashes of its texts
    sa.Column("is_cohort", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("revision", sa.Text, nullable=False, server_default=""),  # changes with its hashes
    sa.Column("sites_per_person", sa.Integer),  # the fewest that any of its runs was priced for
)
members = sa.Table(
    "ledger_members",
    schema,
    sa.Column("account_id", sa.ForeignKey(accounts.c.id), primary_key=True),
    sa.Column("kind", sa.Text, primary_key=True),  # see `accounts.Kind`
    sa.Column("site", sa.Text, primary_key=True),  # where patients were seen; empty if pooled
    sa.Column("hashes", sa.LargeBinary, nullable=False),
)
budgets = sa.Table(
    "ledger_budgets",
    schema,
    sa.Column("account_id", sa.ForeignKey(accounts.c.id), primary_key=True),
    sa.Column("scope", sa.Text, primary_key=True),
    sa.Column("epsilon", sa.Double, nullable=False),
    sa.Column("delta", sa.Double, nullable=False),
    sa.Column("renyi_order", sa.Double, nullable=False),  # or `budget.GAUSSIAN`
    sa.Column("set_beforehand", sa.Boolean, nullable=False),
    sa.Column("sole_run_id", sa.Text),  # the run that was admitted whole
    sa.Column("honest_sites", sa.Integer, nullable=False, server_default="1"),
)
unit_sets = sa.Table(
    "ledger_unit_sets",
    schema,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("train", sa.LargeBinary, nullable=False),  # hashes of the units on each side
    sa.Column("validation", sa.LargeBinary, nullable=False),
)
reservations = sa.Table(
    "ledger_reservations",
    schema,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("run_id", sa.Text, nullable=False),
    sa.Column("run_name", sa.Text, nullable=False),
    sa.Column("part", sa.Text, nullable=False),
    sa.Column("scope", sa.Text, nullable=False),
    sa.Column("plan", sa.Text, nullable=False),  # a SitePlan, as JSON
    sa.Column("is_open", sa.Boolean, nullable=False, index=True),
    sa.Column("host", sa.Text, nullable=False),
    sa.Column("pid", sa.Integer, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("active_at", sa.Double, nullable=False),
    sa.Column("site", sa.Text, nullable=False, server_default=""),
    sa.Column("unit", sa.Text),  # see `LedgerEntry.unit`
    sa.Column("unit_set", sa.Text),  # a digest in `unit_sets`; None where they are not known
    sa.Column("is_restored", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("revision", sa.Integer, nullable=False, server_default="0"),  # counts its changes
)
_by_run = sa.Index("ix_ledger_reservations_run", reservations.c.run_id, reservations.c.site)
_restored = sa.Index("ix_ledger_reservations_restored", reservations.c.is_restored)
postings = sa.Table(
    "ledger_postings",
    schema,
    sa.Column("account_id", sa.ForeignKey(accounts.c.id), primary_key=True),
    sa.Column("reservation_id", sa.ForeignKey(reservations.c.id), primary_key=True),
)
charges = sa.Table(
    "ledger_charges",
    schema,
    sa.Column("reservation_id", sa.ForeignKey(reservations.c.id), primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),  # in the plan's releases
    sa.Column("charged_at", sa.Double, nullable=False),
)
withdrawals = sa.Table(
    "ledger_withdrawals",
    schema,
    sa.Column("site", sa.Text, primary_key=True),  # empty if they hold at every site
    sa.Column("hashes", sa.LargeBinary, nullable=False),
)

_SINCE_FORMAT = {changes: 2, members: 2, unit_sets: 2, withdrawals: 3}
_NEW_COLUMNS = (
    meta.c.charges,
    *accounts.c["is_cohort", "revision"],
    *reservations.c["site", "unit", "unit_set", "is_restored", "revision"],
)


def names_of_format(version: int) -> set[str]:
    return {t.name for t in schema.sorted_tables if version >= _SINCE_FORMAT.get(t, 1)}


def create(db: sa.Connection, key: bytes | None = None) -> None:
    schema.create_all(db)
    db.execute(
        meta.insert().values(format_version=FORMAT_VERSION, key=key or secrets.token_bytes(32))
    )


def upgrade(db: sa.Connection, version: int) -> None:
    if version < 2:
        _upgrade_first(db)
    if version < 3:
        _add_column(db, budgets.c.honest_sites)
    schema.create_all(db)
    _add_column(db, accounts.c.sites_per_person)
    has_runs = accounts.c.id.in_(sa.select(postings.c.account_id))
    db.execute(accounts.update().where(has_runs).values(sites_per_person=1))
    db.execute(members.delete().filter_by(kind="ownerships"))
    # Format 3 does not know which note of a patient is the longest, so each may be.
    for row in db.execute(members.select().filter_by(kind="owned texts")).mappings().all():
        db.execute(members.insert().values({**row, "kind": "anchors"}))
    db.execute(meta.update().values(format_version=FORMAT_VERSION))


def _upgrade_first(db: sa.Connection) -> None:
    """Its accounts learn their patients later: see `Ledger.teach`."""
    for column in _NEW_COLUMNS:
        _add_column(db, column)
    schema.create_all(db)
    for index in (_by_run, _restored):
        index.create(db)
    for id, plan in db.execute(sa.select(reservations.c.id, reservations.c.plan)).all():
        site = SitePlan.model_validate_json(plan).site
        db.execute(reservations.update().filter_by(id=id).values(site=site))
    for id, name in db.execute(
        sa.select(*accounts.c["id", "name"]).filter_by(fingerprints=b"")
    ).all():
        if was_cohort(name):
            db.execute(accounts.update().filter_by(id=id).values(is_cohort=True))
    db.execute(meta.update().values(charges=count_charges(db)))


def _add_column(db: sa.Connection, column: sa.Column[Any]) -> None:
    definition = sa.schema.CreateColumn(column).compile(dialect=db.dialect)
    db.exec_driver_sql(f"ALTER TABLE {column.table.name} ADD COLUMN {definition}")


def count_charges(db: sa.Connection) -> int:
    return db.execute(sa.select(sa.func.count()).select_from(charges)).scalar_one()


def pack(hashes: NDArray[np.uint64]) -> bytes:
    return hashes.astype("<u8").tobytes()


def unpack(blob: bytes | None) -> NDArray[np.uint64]:
    return np.frombuffer(blob or b"", dtype="<u8")
