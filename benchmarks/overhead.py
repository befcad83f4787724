"""What the vitals run spends outside training, and how long `--help` takes.

    python benchmarks/overhead.py

A sampling profiler attributes the run's time to the parts of our code on the stack. The
store is new, as on a first run, and then used again.
"""

import json
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import FrameType

from scratch import scratch_homes

import fedml_ops

PIPELINE = Path(__file__).parent.parent / "pipelines" / "vitals.yaml"
PARTS = {
    "fedml_ops.tracking.plots": "plots",
    "fedml_ops.tracking": "tracking",
    "fedml_ops.privacy": "accounting",
    "fedml_ops.site.ledger": "accounting",
}
"""By module; the first that is on the stack counts."""


def part_of(frame: FrameType | None) -> str:
    modules = []
    while frame:
        modules.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    if "importlib._bootstrap" in modules:
        return "imports"
    if "fedml_ops.site.training" in modules or "fedml_ops.tasks.learner" in modules:
        return "rest"
    found = (part for start, part in PARTS.items() if any(m.startswith(start) for m in modules))
    return next(found, "rest")


def profile() -> dict[str, float]:
    """Seconds of one run, by part."""
    seconds: dict[str, float] = dict.fromkeys(("imports", *PARTS.values(), "rest"), 0.0)
    main_thread, done = threading.get_ident(), threading.Event()

    def watch() -> None:
        last = time.perf_counter()
        while not done.wait(0.005):
            now = time.perf_counter()
            seconds[part_of(sys._current_frames()[main_thread])] += now - last
            last = now

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        fedml_ops.run(PIPELINE)
    finally:
        done.set()
        watcher.join()
    return {part: round(value, 2) for part, value in seconds.items()}


def help_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "fedml_ops", "--help"], capture_output=True, check=True)
    return time.perf_counter() - start


def main() -> None:
    with scratch_homes():
        report = {"first_run": profile(), "second_run": profile()}
    median = round(statistics.median(help_seconds() for _ in range(9)), 3)
    print(json.dumps(report | {"help_seconds": median}))


if __name__ == "__main__":
    main()
