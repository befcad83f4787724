"""A search's further workers on this machine, each a process with a model of its own."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import cloudpickle
import torch

from fedml_ops.config.settings import Settings
from fedml_ops.errors import FedmlOpsError
from fedml_ops.search.definition import Definition
from fedml_ops.search.session import Session
from fedml_ops.search.worker import Worker


@contextmanager
def worker_processes(
    count: int, definition: Definition
) -> Iterator[list["subprocess.Popen[bytes]"]]:
    """Starts `count` workers, and shares the threads with them.

    The definition may hold records and a user's sampler, so it goes through a pipe, pickled.
    """
    threads = torch.get_num_threads()
    share = max(1, threads // (count + 1))
    processes = []
    try:
        torch.set_num_threads(share)
        for index in range(1, count + 1):
            order = {
                "definition": definition,
                "index": index,
                "threads": share,
                "leader": os.getpid(),
            }
            pickled, command = cloudpickle.dumps(order), [sys.executable, "-m", __name__]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            processes.append(worker)
            threading.Thread(target=_hand_over, args=(pickled, worker.stdin), daemon=True).start()
        yield processes
    finally:
        torch.set_num_threads(threads)
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()


def _hand_over(order: bytes, pipe: IO[bytes]) -> None:
    with suppress(BrokenPipeError), pipe:
        pipe.write(order)


def _work() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    order = pickle.load(sys.stdin.buffer)
    torch.set_num_threads(order["threads"])

    def stop_if_orphaned() -> None:
        if os.getppid() != order["leader"]:
            sys.exit()

    try:
        session = Session(order["definition"], Settings.load())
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
