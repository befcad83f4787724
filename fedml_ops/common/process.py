"""Operating-system processes: whether one still runs, and this one's interrupts and memory."""

import ctypes
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

_CLOCK_SLACK_SECONDS = 60
_INTERRUPTS = [kind for kind in signal.Signals if kind.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Lease:
    """A process's claim to a run, a trial or a port. It ends when the process does."""

    host: str
    pid: int
    since: float

    @classmethod
    def mine(cls) -> "Lease":
        # Containers may share a host name, so the namespace of process ids is part of it.
        namespace = Path("/proc/self/ns/pid")
        host = socket.gethostname() + (f"/{namespace.readlink()}" if namespace.exists() else "")
        return cls(host, os.getpid(), time.time())

    def has_ended(self, patience: float = math.inf) -> bool:
        """Another host's process cannot be seen, so its lease lasts for `patience` seconds."""
        if self.host != Lease.mine().host:
            return time.time() - self.since > patience
        try:
            process = psutil.Process(self.pid)
            is_another = process.create_time() > self.since + _CLOCK_SLACK_SECONDS
            return is_another or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A first interrupt waits for the end. One within a write can leave SQLite's lock held."""
    is_main, held = threading.current_thread() is threading.main_thread(), []
    kinds = [
        k for k in _INTERRUPTS if is_main and signal.getsignal(k) is signal.default_int_handler
    ]

    def hold(kind: int, _: object) -> None:
        held.append(kind)
        if len(held) > 1:
            raise KeyboardInterrupt

    try:
        for kind in kinds:
            signal.signal(kind, hold)
        yield
    finally:
        for kind in kinds:
            signal.signal(kind, signal.default_int_handler)
        if len(held) == 1:
            raise KeyboardInterrupt


def keep_freed_memory() -> None:
    """glibc hands a micro-batch's memory back to the system, and the next has to fault it in."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def reset_peak_memory() -> bool:
    """Has `peak_memory_mb` count from now on, and says whether this system can."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def peak_memory_mb() -> float:
    """The most memory that this process has held, to the nearest 10 MB."""
    if sys.platform == "linux":
        # getrusage would report the parent's peak where that was higher.
        status = Path("/proc/self/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    elif sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak / 1e6, -1)
