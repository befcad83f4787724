"""A search's further workers on this machine, each a process with a model of its own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from fedml_ops.config.settings import Settings
from fedml_ops.errors import FedmlOpsError
from fedml_ops.search.definition import load_search
from fedml_ops.search.session import Session
from fedml_ops.search.worker import Worker


@contextmanager
def worker_processes(
    count: int, arguments: Mapping[str, Any]
) -> Iterator[list["subprocess.Popen[bytes]"]]:
    """Starts `count` workers on `load_search(**arguments)`, and shares the threads with them."""
    threads = torch.get_num_threads()
    share = max(1, threads // (count + 1))
    processes = []
    try:
        torch.set_num_threads(share)
        for index in range(1, count + 1):
            order = {
                "arguments": arguments,
                "index": index,
                "threads": share,
                "leader": os.getpid(),
            }
            with tempfile.TemporaryFile() as file:
                file.write(json.dumps(order, default=str).encode())
                file.seek(0)
                command = [sys.executable, "-m", __name__]
                processes.append(subprocess.Popen(command, stdin=file, stdout=subprocess.DEVNULL))
        yield processes
    finally:
        torch.set_num_threads(threads)
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()


def _work() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    order = json.load(sys.stdin)
    torch.set_num_threads(order["threads"])

    def stop_if_orphaned() -> None:
        if os.getppid() != order["leader"]:
            sys.exit()

    try:
        session = Session(load_search(**order["arguments"]), Settings.load())
        with session.study.explaining_faults():
            session.open()
            stop_if_orphaned()
            Worker(session, order["index"]).work(stop_if_orphaned)
    except FedmlOpsError as error:
        sys.exit(f"Worker {order['index'] + 1} stopped: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    _work()
