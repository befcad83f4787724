"""The MLflow UI on the configured store."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import psutil

from fedml_ops.common.errors import FedmlOpsError, InputError
from fedml_ops.config.settings import Settings
from fedml_ops.tracking import links
from fedml_ops.tracking.lookup import end_dead_runs, latest_runs
from fedml_ops.tracking.store import ARTIFACTS, Store


def ui(*, port: int = links.PORT, on_address: Callable[[str], None] = print) -> None:
    """Serves the UI on this machine alone until interrupted, and tells `on_address` where.

    If the store is an MLflow server, that has the UI already, and only its address is given.
    """
    settings = Settings.load()
    store = Store(settings)
    end_dead_runs(store)
    latest = latest_runs(store, 1)
    page = links.experiment(latest[0].info.experiment_id) if latest else links.experiments()
    if store.is_server:
        return on_address(links.url(store, page))
    _require_free(port)
    options = ["--host", links.HOST, "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    options += ["--default-artifact-root", str(settings.home / ARTIFACTS)]
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        **os.environ,
        "MLFLOW_BACKEND_STORE_URI": store.uri,  # As an argument, `ps` would show a password.
    }
    command = [sys.executable, "-m", "mlflow", "server", *options]
    with subprocess.Popen(command, env=environment) as server, links.served_at(settings, port):
        try:
            on_address(f"http://{links.HOST}:{port}/{page}")
            if server.wait():
                raise FedmlOpsError("The MLflow server stopped; its own message is above.")
        finally:
            _stop(server.pid)
    return None


def _require_free(port: int) -> None:
    try:
        socket.create_server((links.HOST, port)).close()
    except (OSError, OverflowError):
        raise InputError(f"Port {port} is not available. Choose another with --port.") from None


def _stop(pid: int) -> None:
    """MLflow does not pass a signal on to its web server, so each process gets its own."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (*parent.children(recursive=True), parent):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
