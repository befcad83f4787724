"""How long `fedml-ops plan` takes for 100 sites of different sizes, start-up included.

python benchmarks/plan_speed.py
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

CASES = {
    "defaults": [],
    "LoRA, Poisson batches": ["--set", "model.rank=4"],
    "at most 512 a step": ["--max-batch-size", "512"],
}


def seconds(sites: int, flags: list[str]) -> float:
    records = ",".join(str(1000 + 490 * site) for site in range(sites))
    command = [sys.executable, "-m", "fedml_ops", "plan", "--records", records, "--json"]
    start = time.perf_counter()
    subprocess.run([*command, "--max-tpr", "0.05", *flags], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    medians = {
        name: statistics.median(seconds(options.sites, flags) for _ in range(options.repeats))
        for name, flags in CASES.items()
    }
    lines = (f"{name:24}{median:5.1f} s" for name, median in medians.items())
    print(json.dumps({"seconds": medians}) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
