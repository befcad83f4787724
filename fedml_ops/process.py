"""Operating-system processes: whether one still runs, and this one's interrupts and memory."""

import ctypes
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_CLOCK_SLACK_SECONDS = 60
_INTERRUPTS = [kind for kind in signal.Signals if kind.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def host() -> str:
    """Names the space in which process ids mean something; containers may share a host name."""
    namespace = Path("/proc/self/ns/pid")
    return socket.gethostname() + (f"/{namespace.readlink()}" if namespace.exists() else "")


def has_run_since(pid: int, moment: float) -> bool:
    """Whether the process that had this id at `moment` is still alive."""
    try:
        process = psutil.Process(pid)
        is_same = process.create_time() <= moment + _CLOCK_SLACK_SECONDS
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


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
