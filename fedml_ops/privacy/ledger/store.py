"""The ledger's tables, and the one lock under which they are read and changed."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from fedml_ops.errors import FedmlOpsError, InputError

FORMAT_VERSION = 1
LIFETIME = ""
"""The scope of a budget that covers every run on an account."""

_POSTGRES_LOCK = 0x6665646D6C
_schema = sa.MetaData()

meta = sa.Table(
    "ledger_meta",
    _schema,
    sa.Column("format_version", sa.Integer, primary_key=True),
    sa.Column("key", sa.LargeBinary, nullable=False),
)
accounts = sa.Table(
    "ledger_accounts",
    _schema,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    sa.Column("named_by_user", sa.Boolean, nullable=False),
    sa.Column("fingerprints", sa.LargeBinary, nullable=False),  # sorted little-endian uint64
)
budgets = sa.Table(
    "ledger_budgets",
    _schema,
    sa.Column("account_id", sa.ForeignKey(accounts.c.id), primary_key=True),
    sa.Column("scope", sa.Text, primary_key=True),
    sa.Column("epsilon", sa.Double, nullable=False),
    sa.Column("delta", sa.Double, nullable=False),
    sa.Column("renyi_order", sa.Double, nullable=False),
    sa.Column("set_beforehand", sa.Boolean, nullable=False),
    sa.Column("sole_run_id", sa.Text),  # the run that was admitted whole
)
reservations = sa.Table(
    "ledger_reservations",
    _schema,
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
)
postings = sa.Table(
    "ledger_postings",
    _schema,
    sa.Column("account_id", sa.ForeignKey(accounts.c.id), primary_key=True),
    sa.Column("reservation_id", sa.ForeignKey(reservations.c.id), primary_key=True),
)
charges = sa.Table(
    "ledger_charges",
    _schema,
    sa.Column("reservation_id", sa.ForeignKey(reservations.c.id), primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),  # in the plan's releases
    sa.Column("charged_at", sa.Double, nullable=False),
)


class Store:
    """A ledger database: a SQLite file, a database URL, or memory when `location` is None."""

    def __init__(self, location: Path | str | None) -> None:
        self._engine = _connect(location)
        self._thread_lock = threading.RLock()
        self.location = self._engine.url.render_as_string(hide_password=True)
        with self.transaction() as db:
            _schema.create_all(db)
            row = db.execute(meta.select()).first()
            self.key: bytes = row.key if row else secrets.token_bytes(32)
            if row is None:
                db.execute(meta.insert().values(format_version=FORMAT_VERSION, key=self.key))
            elif row.format_version > FORMAT_VERSION:
                raise InputError(
                    f"The ledger {self.location} has format {row.format_version}, and this "
                    f"release reads up to {FORMAT_VERSION}. Upgrade fedml-ops."
                )

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Excludes every other process, and is durable once it ends without an error."""
        try:
            with self._thread_lock, self._engine.begin() as db:
                if db.dialect.name == "postgresql":
                    db.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRES_LOCK)))
                else:
                    db.exec_driver_sql("BEGIN IMMEDIATE")
                yield db
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).splitlines()[0]
            raise FedmlOpsError(
                f"The ledger {self.location} cannot be used: {cause}. Nothing is released "
                "without it. Check FEDML_OPS_SITE_HOME or FEDML_OPS_LEDGER_URL, and free space."
            ) from error


def _connect(location: Path | str | None) -> sa.Engine:
    options: dict[str, Any] = {}
    try:
        if isinstance(location, str):
            url = sa.make_url(location)
        else:
            url = sa.URL.create("sqlite", database=str(location) if location else None)
        if url.get_backend_name() == "sqlite":
            # `transaction` issues BEGIN itself, to take the write lock before it reads.
            arguments = {"isolation_level": None, "timeout": 120, "check_same_thread": False}
            options = {"connect_args": arguments, "poolclass": sa.StaticPool}
        elif url.get_backend_name() == "postgresql":
            url, options = url.set(drivername="postgresql+psycopg"), {"pool_pre_ping": True}
        else:
            raise sa.exc.ArgumentError(url.get_backend_name())
        return sa.create_engine(url, **options)
    except sa.exc.ArgumentError as error:
        raise InputError(
            "FEDML_OPS_LEDGER_URL must look like sqlite:///FILE or postgresql://USER@HOST/DATABASE."
        ) from error
    except ImportError as error:
        raise InputError(
            'A PostgreSQL ledger needs its driver: pip install ".[postgres]".'
        ) from error
