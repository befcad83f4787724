"""Time and memory as rows, patients, sites, ledger entries and runs grow fourfold. Linux only.

    python benchmarks/scaling.py

Each measurement has a process of its own. Memory is how far it raises that process's peak.
"""

import argparse
import gc
import json
import multiprocessing
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import numpy as np
import psutil
from mlflow.entities import Metric, Param
from scratch import scratch_homes

import fedml_ops
import fedml_ops.operations.check  # Imported once here, and not in each measurement.
import fedml_ops.registry.registration
from fedml_ops.common import process
from fedml_ops.config.settings import Settings
from fedml_ops.privacy.budget import Budget
from fedml_ops.protocol.release import Release, SitePlan, SiteSize
from fedml_ops.site.data.identity import Fingerprints
from fedml_ops.site.keys import site_key
from fedml_ops.site.ledger import Booking, DataIdentity, open_ledger
from fedml_ops.tables.records import Records
from fedml_ops.tracking.store import Store

Tasks = dict[str, Callable[[], object]]

SMALL_RUN = {
    "name": "many",
    "data": {"synthetic": "vitals", "records_per_site": 20},
    "model": {"name": "sentence-transformers/all-MiniLM-L6-v2", "pool_layers": [0]},
    "training": {"rounds": 2},
}
FORK = multiprocessing.get_context("fork")
_tasks: Tasks = {}


def rows(folder: Path, sizes: list[int]) -> Iterator[Tasks]:
    """A CSV file of 80-character texts, read, partitioned, split and fingerprinted."""
    data = {"files": folder / "notes.csv", "labels": ["normal", "critical"]}
    for size in sizes:
        lines = (f"{n:07}{' seen on the ward.' * 4},normal\n" for n in range(size))
        (folder / "notes.csv").write_text("text,label\n" + "".join(lines))
        yield {"check": lambda: fedml_ops.check({"data": data})}


def patients(folder: Path, sizes: list[int]) -> Iterator[Tasks]:
    """New notes on the patients of an account, with their ids in another spelling."""
    ledger = open_ledger(Settings.load())

    def extract(size: int, text: str, id: str, account: str) -> Callable[[], DataIdentity]:
        texts: list[tuple[str, ...]] = [(text.format(n),) for n in range(size)]
        ids = [id.format(n) for n in range(size)]
        records = Records(texts, np.zeros(size, int), np.arange(size + 1), ids)
        return lambda: DataIdentity((account,), Fingerprints.of(records, ledger.key, grouped=True))

    def match(identity: Callable[[], DataIdentity]) -> None:
        if "belong to account" not in open_ledger(Settings.load()).notes(identity())[0]:
            raise RuntimeError("the patients were not recognised")

    for size in sizes:
        first = extract(size, f"first note {{}} of {size}", f"{size}x{{}}", str(size))
        ledger.set_budget(first(), Budget.of(8, 1e-5))
        second = extract(size, "second note {}", f"{size}x-{{:08}}", "another")
        yield {"hash and match": partial(match, second)}


def sites(folder: Path, sizes: list[int]) -> Iterator[Tasks]:
    """Pooled records, divided among the sites, after one run on them."""
    for size in sizes:
        lines = (f"note {n} for {size} sites,normal\n" for n in range(20 * size))
        (folder / f"{size}.csv").write_text("text,label\n" + "".join(lines))
        data = {"files": folder / f"{size}.csv", "labels": ["normal", "critical"], "id": str(size)}
        pipeline = SMALL_RUN | {"data": data | {"partition": {"sites": size}}}
        with ProcessPoolExecutor(1, FORK) as pool:
            pool.submit(fedml_ops.run, pipeline).result()
        yield {"dry run": partial(fedml_ops.dry_run, pipeline)}


def entries(folder: Path, sizes: list[int]) -> Iterator[Tasks]:
    """One account under a budget. An entry is one site's part in a run, with a σ of its own."""
    identity, filled = DataIdentity(("notes",)), open_ledger(Settings.load())

    def booking(run: int) -> Booking:
        release = Release(kind="gradient", round=1, sigma=100 + run / 1000, clip=1)
        plan = SitePlan(
            site="ward",
            size=SiteSize(train=800, validation=200),
            unit="record",
            validation_share=0.2,
            delta=1e-5,
            accountant="pld",
            releases=(release,),
        )
        return Booking(identity, plan, str(run), "many")

    def admit() -> None:
        open_ledger(Settings.load()).reserve(booking(-1))

    for done, size in zip([0, *sizes], sizes, strict=False):
        for run in range(done, size):
            reservation = filled.reserve(booking(run))
            reservation.charge(0)
            reservation.close()
        with ProcessPoolExecutor(1, FORK) as pool:  # Or this process would cache the entries.
            pool.submit(fedml_ops.set_budget, "notes", epsilon=8).result()
        yield {"admit a run": admit, "budget": fedml_ops.budget}


def runs(folder: Path, sizes: list[int]) -> Iterator[Tasks]:
    """Copies of one real run, each with another seed and signed anew."""
    with ProcessPoolExecutor(1, FORK) as pool:  # torch's threads do not survive a later fork.
        run_id = pool.submit(fedml_ops.run, SMALL_RUN).result().run_id
    settings = Settings.load()
    client = Store(settings).client
    original = client.get_run(run_id)
    source = Path(urlparse(original.info.artifact_uri).path)
    metrics = [Metric(key, value, 0, 2) for key, value in original.data.metrics.items()]
    for done, size in zip([1, *sizes], sizes, strict=False):
        for seed in range(done, size):
            info = client.create_run(original.info.experiment_id, tags=original.data.tags).info
            params = [Param(*item) for item in (original.data.params | {"seed": str(seed)}).items()]
            client.log_batch(info.run_id, metrics, params)
            client.set_terminated(info.run_id)
            target = Path(urlparse(info.artifact_uri).path)
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("plots"))
            record = json.loads((source / "privacy.json").read_text().replace(run_id, info.run_id))
            for site, signed in record["sites"].items():
                signed["signature"] = site_key(settings, site).sign(signed["report"])
            (target / "privacy.json").write_text(json.dumps(record))
        yield {"compare": lambda: fedml_ops.compare(experiment="many"), "register's gate": judge}


def judge() -> None:
    """No run is accurate enough, so all are examined in full and none is packaged."""
    policy = {"epsilon": 8, "delta": 1e-5, "min_accuracy": 1}
    try:
        fedml_ops.register("many", policy=policy, experiment="many")
    except fedml_ops.RefusedError as refusal:
        if "accuracy" in str(refusal):
            return
        raise
    raise RuntimeError("a run passed")


FULL_SIZES = {rows: 1_000_000, patients: 1_000_000, sites: 200, entries: 10_000, runs: 1000}


def measure(name: str) -> dict[str, float]:
    gc.freeze()
    process.reset_peak_memory()
    before, start = psutil.Process().memory_info().rss / 1e6, time.perf_counter()
    _tasks[name]()
    seconds = time.perf_counter() - start
    return {
        "seconds": round(seconds, 2),
        "cpu_seconds": round(time.process_time(), 2),
        "mb": max(0, round(process.peak_memory_mb() - before, -1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="of the full sizes")
    parser.add_argument("--only", choices=[grow.__name__ for grow in FULL_SIZES])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    table: list[dict[str, Any]] = []
    for grow, full in FULL_SIZES.items():
        if options.only not in (None, grow.__name__):
            continue
        sizes = [max(2, round(full * options.share * part)) for part in (0.25, 1)]
        # In memory, so that filling the ledger does not wait for 30,000 writes to a disk.
        with scratch_homes("/dev/shm" if grow is entries else None) as folder:
            for size, tasks in zip(sizes, grow(folder, sizes), strict=True):
                _tasks.update(tasks)
                for name in tasks:
                    with ProcessPoolExecutor(1, FORK) as pool:
                        found = pool.submit(measure, name).result()
                    table.append({"of": grow.__name__, "size": size, "task": name, **found})
                    if not options.json:
                        print(f"{size:>9,} {grow.__name__:8}{name:16}", found, flush=True)
    if options.json:
        print(json.dumps({"rows": table}))


if __name__ == "__main__":
    main()
