"""Keeps a store in a SQLite file usable: MLflow creates one in steps, and writes absolute paths."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, urlparse
from urllib.request import url2pathname

from mlflow import MlflowClient

from fedml_ops.config.moves import note_move
from fedml_ops.errors import FedmlOpsError

ARTIFACTS = "artifacts"
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_FILLED_BY_MIGRATIONS = {"alembic_version", "workspaces"}


def sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(database.as_posix(), '/: ')}"


def is_read_only(database: Path) -> bool:
    """SQLite needs to write in the folder too, for its journal."""
    return database.exists() and not all(os.access(p, os.W_OK) for p in (database, database.parent))


def make_ready(database: Path) -> None:
    """Creates the store whole or not at all, and mends its paths. Call it under a lock."""
    if not database.exists() or _is_unfinished(database):
        with tempfile.TemporaryDirectory(prefix=".new-", dir=database.parent) as scratch:
            MlflowClient(sqlite_uri(draft := Path(scratch, database.name)))
            draft.replace(database)
    with closing(sqlite3.connect(database, timeout=60)) as db, db:
        for was, now in _moved_locations(db, database.parent).items():
            if is_read_only(database):
                raise FedmlOpsError(
                    f"The MLflow store {database} was moved, and is read-only, so its paths cannot "
                    "be updated. Open it once with write access, or set FEDML_OPS_HOME to a copy."
                )
            if now.name == ARTIFACTS:
                note_move(_path(was).parent, database.parent)
            for table, column in _LOCATIONS:
                db.execute(
                    f"UPDATE {table} SET {column} = :now || substr({column}, length(:was) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:was) + 1) = :was || '/'",
                    {"was": was, "now": now.as_uri()},
                )


def _is_unfinished(database: Path) -> bool:
    """MLflow's last step adds the default experiment, so until then no table holds a row."""
    with closing(sqlite3.connect(database, timeout=60)) as db:
        tables = {
            name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type='table'")
        }
        return not any(
            db.execute(f'SELECT 1 FROM "{name}" LIMIT 1').fetchone()
            for name in tables - _FILLED_BY_MIGRATIONS
        )


def _moved_locations(db: sqlite3.Connection, folder: Path) -> dict[str, Path]:
    """The experiments' artifact folders that lie beside the database now, and did not before.

    One that was never beside it, such as another user's, has none of its runs here.
    """
    found = {}
    runs_of = "SELECT run_uuid FROM runs JOIN experiments USING (experiment_id) "
    runs_of += "WHERE artifact_location = ?"
    for (was,) in db.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall():
        if urlparse(was).scheme in ("", "file") and _path(was).parent != folder:
            now, runs = folder / _path(was).name, db.execute(runs_of, (was,)).fetchall()
            is_ours = now.name == ARTIFACTS
            if any((now / id).is_dir() for (id,) in runs) or (is_ours and not runs):
                found[was] = now
    return found


def _path(location: str) -> Path:
    is_uri = location.startswith("file:")
    return Path(url2pathname(urlparse(location).path) if is_uri else location)
