"""The MLflow UI on the configured store."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import psutil

from fedml_ops.config.settings import Settings
from fedml_ops.errors import FedmlOpsError, InputError
from fedml_ops.tracking.store import Store, without_password

_HOST = "127.0.0.1"
_TRAINING_VIEW = "#/experiments?workflowType=machine_learning"
"""MLflow otherwise opens on its pages for generative models, which show no runs."""


def ui(*, port: int = 5000, on_address: Callable[[str], None] = print) -> None:
    """Serves the UI on this machine alone until interrupted, and tells `on_address` where.

    If the store is an MLflow server, that has the UI already, and only its address is given.
    """
    settings = Settings.load()
    store = Store(settings)
    if store.is_server:
        return on_address(without_password(store.uri))
    _require_free(port)
    options = ["--host", _HOST, "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    options += ["--default-artifact-root", str(settings.home / "artifacts")]
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        **os.environ,
        "MLFLOW_BACKEND_STORE_URI": store.uri,  # As an argument, `ps` would show a password.
    }
    command = [sys.executable, "-m", "mlflow", "server", *options]
    with subprocess.Popen(command, env=environment) as server:
        try:
            on_address(f"http://{_HOST}:{port}/{_TRAINING_VIEW}")
            if server.wait():
                raise FedmlOpsError("The MLflow server stopped; its own message is above.")
        finally:
            _stop(server.pid)
    return None


def _require_free(port: int) -> None:
    try:
        socket.create_server((_HOST, port)).close()
    except (OSError, OverflowError):
        raise InputError(f"Port {port} is not available. Choose another with --port.") from None


def _stop(pid: int) -> None:
    """MLflow does not pass a signal on to its web server, so each process gets its own."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (*parent.children(recursive=True), parent):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
