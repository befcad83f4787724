"""The rows of a SQL query, in a transaction that cannot write and is never committed."""

import os
from collections.abc import Iterator
from itertools import count
from urllib.parse import quote

import sqlalchemy as sa

from fedml_ops.common.databases import file_of, shown, with_psycopg
from fedml_ops.common.queries import NOT_LOGGED, VARIABLE, Query
from fedml_ops.tables.grid import read_values
from fedml_ops.tables.source import Row, Source

_READ_ONLY = {"postgresql", "mysql", "mariadb", "oracle"}
"""Those that have `SET TRANSACTION READ ONLY`."""
_ROWS_AT_ONCE = 1024


def read_query(source: Source, query: Query) -> Iterator[Row]:
    if query.query == NOT_LOGGED:
        raise source.error("a logged pipeline lacks the text of its query. Write it in again.")
    if unset := [name for name in VARIABLE.findall(query.url) if name not in os.environ]:
        raise source.error(f"its url names the environment variable {unset[0]}. Set it.")
    source.form.append("SQL")
    try:
        engine = sa.create_engine(_url(source, query), poolclass=sa.NullPool)
    except ImportError as error:
        raise source.error(f"its driver, {error.name}, is not installed. Install it.") from None
    except (sa.exc.ArgumentError, ValueError):
        raise source.error(
            "its url must look like postgresql://USER:${PASSWORD}@HOST/DATABASE or sqlite:///FILE."
        ) from None
    try:
        with engine.connect() as connection:
            if engine.name in _READ_ONLY:
                connection.exec_driver_sql("SET TRANSACTION READ ONLY")
            connection.execution_options(yield_per=_ROWS_AT_ONCE, no_parameters=True)
            rows = connection.exec_driver_sql(query.query)
            yield from read_values(source, list(rows.keys()), zip(count(1), rows))
    except sa.exc.SQLAlchemyError as error:
        reason = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        secret = engine.url.password
        raise source.error(
            f"{shown(engine.url)} says: {reason.replace(secret, '***') if secret else reason}. "
            "Check the url, and that the query is one SELECT."
        ) from None


def _url(source: Source, query: Query) -> sa.URL:
    """A variable holds the whole URL, or a part that need not be escaped."""
    if whole := VARIABLE.fullmatch(query.url):
        url = sa.make_url(os.environ[whole[1]])
    else:
        url = sa.make_url(VARIABLE.sub(lambda name: quote(os.environ[name[1]], ""), query.url))
    if file := file_of(url):
        return url.set(database=file.absolute().as_uri(), query={"mode": "ro", "uri": "true"})
    return with_psycopg(url, str(source.path)) if url.drivername == "postgresql" else url
