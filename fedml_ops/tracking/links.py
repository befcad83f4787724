"""Where things are in MLflow's UI. A path works as a link within it, and `url` makes it whole."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from urllib.parse import quote, urlencode, urlsplit

from fedml_ops.common.process import Lease
from fedml_ops.config.settings import Settings
from fedml_ops.tracking.store import Store

HOST, PORT = "127.0.0.1", 5000
_FILE = "ui.json"


def experiment(id: str, tab: str = "runs", **query: str) -> str:
    return _path(f"experiments/{id}/{tab}", **query)


def experiments() -> str:
    return _path("experiments")


def run(experiment_id: str, id: str, artifact: str = "") -> str:
    return experiment(experiment_id, f"runs/{id}" + (artifact and f"/artifacts/{artifact}"))


def model(name: str, version: int | None = None) -> str:
    return _path(f"models/{quote(name)}" + (f"/versions/{version}" if version else ""))


def url(store: Store, path: str = "") -> str:
    """On the store's server, or else where `fedml-ops ui` is serving or would. It has no secret."""
    base = store.settings.ui_url or (store.is_server and store.uri)
    parts = urlsplit(base or f"http://{HOST}:{_port(store.settings)}")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/{path}"


@contextmanager
def served_at(settings: Settings, port: int) -> Iterator[None]:
    """Has `url` give this port meanwhile, in every process that shares the home."""
    file = settings.home / _FILE
    with suppress(OSError):
        file.write_text(json.dumps({"port": port} | asdict(Lease.mine())))
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()


def _port(settings: Settings) -> int:
    with suppress(OSError, ValueError, KeyError):
        server = json.loads((settings.home / _FILE).read_bytes())
        if not Lease(server["host"], server["pid"], server["since"]).has_ended():
            return int(server["port"])
    return PORT


def _path(page: str, **query: str) -> str:
    """Without `workflowType`, MLflow may open on its pages for traces, which show no runs."""
    return f"#/{page}?" + urlencode(query | {"workflowType": "machine_learning"}, quote_via=quote)
