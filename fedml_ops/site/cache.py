"""Activations of frozen layers, kept on disk across rounds, runs and trials.

They are as private as the records, so the file lives in the site's home and is never logged. An
entry's key is a hash of the weights, the config and the record's token ids: a changed text, model
or tokenizer misses the cache and cannot read a stale entry.
"""

import logging
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedml_ops.config.settings import Settings

_MOST_IN_MEMORY = 10**9
_SETUP = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS recipes (recipe BLOB PRIMARY KEY, used REAL NOT NULL);
CREATE TABLE IF NOT EXISTS entries (
    recipe BLOB NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL, UNIQUE (recipe, key)
);
"""


class ActivationCache:
    """A store of bytes that stays within `limit` bytes, give or take one write.

    Entries belong to a recipe (a model and a layer). Room is made by dropping entries that are
    older than this object, those of the least recently used recipe first. Newer ones stay, since
    a run that cycles through more than fits would otherwise never get a hit.

    The cache only saves time, so a fault turns it off and the run goes on.
    """

    def __init__(self, path: Path | None, limit: int) -> None:
        """Without a `path` it is kept in memory."""
        self._path, self._limit = path, limit
        self._db: sqlite3.Connection | None = None
        self._used: set[bytes] = set()
        self._full = False
        if limit > 0:
            with self._faults_turn_it_off():
                if path:
                    path.touch(mode=0o600)
                self._db = sqlite3.connect(path or ":memory:", timeout=60, check_same_thread=False)
                self._db.executescript(_SETUP)
                newest = self._db.execute("SELECT max(rowid) FROM entries").fetchone()[0]
                self._last_old_row = newest or 0

    def get(self, recipe: bytes, keys: Sequence[bytes]) -> list[bytes | None]:
        if self._db is not None:
            with self._faults_turn_it_off():
                self._touch(self._db, recipe)
                query = "SELECT value FROM entries WHERE recipe = ? AND key = ?"
                rows = [self._db.execute(query, (recipe, key)).fetchone() for key in keys]
                return [row[0] if row else None for row in rows]
        return [None] * len(keys)

    def put(self, recipe: bytes, values: Mapping[bytes, bytes]) -> None:
        if self._db is None or self._full:
            return
        with self._faults_turn_it_off(), self._db as db:
            self._touch(db, recipe)
            needed = sum(map(len, values.values()))
            while _bytes_used(db) + needed > self._limit:
                if not self._drop_old(db):
                    self._full = True
                    return
            rows = [(recipe, key, value) for key, value in values.items()]
            db.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?)", rows)

    def _touch(self, db: sqlite3.Connection, recipe: bytes) -> None:
        if recipe not in self._used:
            self._used.add(recipe)
            with db:
                db.execute("REPLACE INTO recipes VALUES (?, ?)", (recipe, time.time()))

    def _drop_old(self, db: sqlite3.Connection) -> bool:
        oldest = "SELECT rowid FROM entries WHERE recipe = ? AND rowid <= ? LIMIT 64"
        for (recipe,) in db.execute("SELECT recipe FROM recipes ORDER BY used").fetchall():
            arguments = (recipe, self._last_old_row)
            if db.execute(f"DELETE FROM entries WHERE rowid IN ({oldest})", arguments).rowcount:
                # SQLite reuses the ids after the last row, and rows that get them are new.
                newest = db.execute("SELECT max(rowid) FROM entries").fetchone()[0]
                self._last_old_row = min(self._last_old_row, newest or 0)
                return True
        return False

    @contextmanager
    def _faults_turn_it_off(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self._db = None
            logging.getLogger(__name__).warning(
                "The activation cache %s is off for this run (%s). Deleting it is safe.",
                self._path,
                error,
            )


def site_cache(settings: Settings, *, on_disk: bool = True) -> ActivationCache:
    limit = int(settings.cache_gb * 1e9)
    if on_disk:
        return ActivationCache(settings.private_path("activations.db"), limit)
    return ActivationCache(None, min(limit, _MOST_IN_MEMORY))


def _bytes_used(db: sqlite3.Connection) -> int:
    pages, free, size = (
        db.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)
