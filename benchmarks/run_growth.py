"""Time and peak memory of whole runs, with ten times the records and with 100 sites.

    python benchmarks/run_growth.py

Each case is pipelines/vitals_large.yaml in a process of its own, with an empty store and cache. The
time runs from reading the pipeline to the end of the MLflow run, after a small run to warm up.
"""

import json
import multiprocessing
import time
from pathlib import Path

from scratch import scratch_homes

import fedml_ops
from fedml_ops.common import process

PIPELINE = Path(__file__).parent.parent / "pipelines" / "vitals_large.yaml"
CASES = ((3, 300), (3, 3000), (100, 300))
"""Sites, and records at each."""


def measure(sites: int, records: int) -> dict[str, float]:
    with scratch_homes():
        fedml_ops.run(PIPELINE, overrides={"data.records_per_site": 20, "seed": 1})
        sizes = {"data.partition.sites": sites, "data.records_per_site": records}
        start = time.perf_counter()
        fedml_ops.run(PIPELINE, overrides=sizes)
        seconds = round(time.perf_counter() - start, 1)
    return {"seconds": seconds, "peak_mb": process.peak_memory_mb()}


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for sites, records in CASES:
            figures = pool.apply(measure, (sites, records))
            print(json.dumps({"sites": sites, "records": sites * records} | figures), flush=True)


if __name__ == "__main__":
    main()
