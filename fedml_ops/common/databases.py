"""The database URLs of the ledger and of studies."""

from importlib.util import find_spec
from pathlib import Path

import sqlalchemy as sa

from fedml_ops.common.errors import InputError


def database_url(location: Path | str | None, variable: str) -> sa.URL:
    """A SQLite file, the URL that the environment's `variable` holds, or memory for None."""
    if not isinstance(location, str):
        return sa.URL.create("sqlite", database=str(location) if location else None)
    wrong = f"{variable} must look like sqlite:///FILE or postgresql://USER@HOST/DATABASE."
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        raise InputError(wrong) from None
    if url.get_backend_name() == "postgresql":
        return with_psycopg(url, variable)
    if url.get_backend_name() != "sqlite":
        raise InputError(wrong)
    name = (url.database or "").strip()
    if "uri" in url.query:
        name = "" if "memory" in url.query.values() else name.removeprefix("file:")
    if name in ("", ":memory:"):
        raise InputError(f"{wrong} It names no file, so all would be forgotten at exit.")
    return url.set(database=name).difference_update_query(["uri"])


def with_psycopg(url: sa.URL, where: str) -> sa.URL:
    if not find_spec("psycopg"):
        raise InputError(f'{where}: PostgreSQL needs its driver: pip install ".[postgres]".')
    return url.set(drivername="postgresql+psycopg")


def file_of(url: sa.URL) -> Path | None:
    return Path(url.database) if url.get_backend_name() == "sqlite" and url.database else None


def shown(url: sa.URL) -> str:
    """Without a password."""
    return file.as_posix() if (file := file_of(url)) else url.set(query={}).render_as_string()
