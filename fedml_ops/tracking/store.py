"""The MLflow store: SQLite under `FEDML_OPS_HOME`, unless `MLFLOW_TRACKING_URI` names another."""

import hashlib
import logging
import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from urllib.parse import quote, urlparse
from urllib.request import url2pathname
from uuid import uuid4

import sqlalchemy as sa
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request

from fedml_ops.common.durable import write_durably
from fedml_ops.common.errors import (
    DISK_FAULTS,
    FedmlOpsError,
    InputError,
    cause_of,
    remedy,
    without_secrets,
)
from fedml_ops.config.settings import Settings, note_move
from fedml_ops.tracking.names import DESCRIPTION
from fedml_ops.tracking.outbox import Warn, deliver_leftovers, is_too_large

_LOG = logging.getLogger(__name__)
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
"""Or MLflow's UI takes an experiment for one of traces."""
_TAKEN = ("BAD_REQUEST", "RESOURCE_ALREADY_EXISTS")
"""MLflow's codes for a row that is there already."""
_MOST_RIVALS = 3
_OLDEST_SERVER = (3, 18)
ARTIFACTS = "artifacts"
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_FILLED_BY_MIGRATIONS = {"alembic_version", "workspaces"}


def tracking_uri(settings: Settings) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(settings.home / "mlflow.db")


def exists(settings: Settings) -> bool:
    """Whether there is a store to read, which opening one would create."""
    is_named = bool(os.environ.get("MLFLOW_TRACKING_URI"))
    return is_named or (settings.home / "mlflow.db").exists()


def database_file(uri: str) -> Path | None:
    name = sa.make_url(uri).database if uri.startswith("sqlite:///") else None
    return Path(name).absolute() if name else None


class Store:
    """Any number of processes may open one store at once, even a new one."""

    def __init__(self, settings: Settings, warn: Warn = _LOG.warning) -> None:
        self.settings, self.warn, self.uri = settings, warn, tracking_uri(settings)
        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.WARNING)
        # It would print a traceback for each fault that `explaining_faults` explains.
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
        # By default MLflow takes four minutes to find that a server is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        if self.is_server:  # It would print the URL, with its password, among our JSON.
            os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
        # MLflow remembers each run's artifact folder by its id, which a moved store keeps.
        _artifact_repos_cache.clear()
        with self.explaining_faults(), nullcontext() if self.is_server else self._lock():
            if database := database_file(self.uri):
                make_ready(database)
            self.client = MlflowClient(self.uri)

    @property
    def name(self) -> str:
        """Tells it from other stores, whatever its password is and wherever the home has moved."""
        if database_file(self.uri) == self.settings.home / "mlflow.db":
            return "home"
        address = re.sub(r"(://[^:/@\s]*):[^@\s]*@", r"\1:***@", self.uri)
        return hashlib.sha256(address.encode()).hexdigest()[:16]

    @property
    def outboxes(self) -> Path | None:
        """Where writes wait while the store is down. A SQLite file never is."""
        return None if self.uri.startswith("sqlite:") else self.settings.home / "outbox" / self.name

    def catch_up(self) -> None:
        """Delivers what earlier processes could not."""
        if self.outboxes:
            with self.explaining_faults():
                deliver_leftovers(self.client, self.outboxes, self.warn)

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http", "databricks"))

    def require_usable(self) -> None:
        """Raises `InputError` for a store in which a run could not be finished and registered."""
        uri = without_secrets(self.uri)
        if not self.uri.startswith(("sqlite:", "http")):
            raise InputError(
                f"MLFLOW_TRACKING_URI is {uri}, where a run's files and its registration are not "
                "safe. Start `mlflow server` on that store, and give its http:// address."
            )
        if self.is_server:
            with self.explaining_faults():
                answer = http_request(get_default_host_creds(self.uri), "/version", "GET")
            found = re.match(r"(\d+)\.(\d+)", answer.text) if answer.ok else None
            if found and tuple(map(int, found.groups())) < _OLDEST_SERVER:
                raise InputError(
                    f"The server {uri} runs MLflow {found[0]}, and fedml-ops needs "
                    f"{'.'.join(map(str, _OLDEST_SERVER))} or later. Upgrade it."
                )

    def experiment_id(self, name: str, description: str | None = None) -> str:
        """The experiment of that name, created if need be. It keeps a description that it has."""
        tags = _EXPERIMENT_TAGS | ({DESCRIPTION: description} if description else {})
        with self.explaining_faults(), self._lock():
            experiment = self.client.get_experiment_by_name(name)
            if experiment is None:
                artifacts = None if self.is_server else (self.settings.home / ARTIFACTS).as_uri()
                try:
                    return self.client.create_experiment(name, artifacts, tags)
                except MlflowException:  # Another machine may have been quicker.
                    if (experiment := self.client.get_experiment_by_name(name)) is None:
                        raise
        if experiment.lifecycle_stage == "deleted":
            raise InputError(
                f"The MLflow experiment {name!r} was deleted. Choose another `name`, or restore "
                f"it: mlflow experiments restore --experiment-id {experiment.experiment_id}"
            )
        for key in tags.keys() - experiment.tags.keys():
            tag = experiment.experiment_id, key, tags[key]
            self.write_shared(partial(self.client.set_experiment_tag, *tag))
        return str(experiment.experiment_id)

    def write_shared(self, write: Callable[[], object]) -> None:
        """Adds rows that another process, on any machine, may be adding too.

        MLflow looks before it inserts, so the slower one fails. Tried again, it finds the rows.
        """
        with self.explaining_faults():
            for _ in range(_MOST_RIVALS):
                try:
                    write()
                    return
                except MlflowException as error:
                    if error.error_code not in _TAKEN:
                        raise
            write()

    def find_run(self, id: str) -> Run | None:
        """It may have been deleted, as long as it can be restored."""
        with self.explaining_faults():
            try:
                return self.client.get_run(id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        return None

    @contextmanager
    def explaining_faults(self) -> Iterator[None]:
        """Turns the many errors of MLflow's databases, servers and artifact stores into ours."""
        try:
            yield
        except FedmlOpsError:
            raise
        except Exception as error:
            store, cause, fix = without_secrets(self.uri), cause_of(error), _fix(error)
            raise FedmlOpsError(
                f"The MLflow store {store} cannot be used: {cause}. {fix}"
            ) from error

    def _lock(self) -> AbstractContextManager[object]:
        """Two processes that create MLflow's tables together corrupt them."""
        database = database_file(self.uri)
        if database and is_read_only(database):
            return nullcontext()
        folder = database.parent if database else self.settings.home
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / ".mlflow.lock")


def _fix(error: Exception) -> str:
    if re.search("PERMISSION_DENIED|UNAUTHENTICATED|40[13] (Client Error|!= 200)", repr(error)):
        return (
            "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD. Have the server's admin "
            "grant that user EDIT on the pipeline's experiment, on its registered model, and on "
            "the experiments 'Privacy budget' and 'Revoked runs'."
        )
    if is_too_large(error):
        return "Raise the limit on uploads at the server or its proxy."
    if isinstance(error, OSError) and error.errno in DISK_FAULTS:
        return remedy(error)
    if "readonly database" in cause_of(error):
        return "Give this user write access to it, or set FEDML_OPS_HOME to a copy."
    if re.search("disk is full|disk I/O error|No space left", cause_of(error)):
        return "Check the free space on its disk."
    return (
        "Check FEDML_OPS_HOME or MLFLOW_TRACKING_URI; for artifacts on S3, also "
        "MLFLOW_S3_ENDPOINT_URL and the AWS_ credentials on this machine."
    )


def sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(database.as_posix(), '/: ')}"


def is_read_only(database: Path) -> bool:
    """SQLite needs to write in the folder too, for its journal."""
    return database.exists() and not all(os.access(p, os.W_OK) for p in (database, database.parent))


def make_ready(database: Path) -> None:
    """Creates the store whole or not at all, and mends its paths. Call it under a lock."""
    if not database.exists() or _is_unfinished(database):
        write_durably(database, empty_store(), mode=0o644)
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


@cache
def empty_store() -> bytes:
    """Made in memory: on a disk, MLflow's migrations wait seconds for their many commits."""
    name = f"file:{uuid4().hex}?mode=memory&cache=shared"
    with closing(sqlite3.connect(name, uri=True)) as db:
        MlflowClient(f"sqlite:///{name}&uri=true")
        return db.serialize()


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
