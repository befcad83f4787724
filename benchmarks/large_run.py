"""The time and peak memory of each command, from `plan` to `predict`, for a large model.

    python benchmarks/large_run.py --shape llama-3.1-8b

It uses a GPU if there is one. On a CPU, the model stays on disk if it does not fit in memory.
No command's peak reads lower than this script's own, which is about 1 GB.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import yaml
from random_model import REAL_SHAPES, SHAPES, random_model
from scratch import scratch_homes

CHAMPION = "models:/large@champion"


def measured(arguments: list[str], folder: Path) -> dict[str, float]:
    """Stops the benchmark if the command fails."""
    command, start = [sys.executable, "-m", "fedml_ops", *arguments], time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: `fedml-ops {' '.join(arguments)}` failed.")
    return {"seconds": round(time.perf_counter() - start), "peak_mb": usage.ru_maxrss // 1000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=REAL_SHAPES[-1])
    parser.add_argument("--models", type=Path, help="keeps the checkpoints for the next time")
    parser.add_argument("--records", type=int, default=200, help="at each of two sites")
    parser.add_argument("--max-length", type=int, default=2048)
    parser.add_argument("--no-predict", action="store_true", help="from disk, it takes an hour")
    options = parser.parse_args()
    with scratch_homes() as folder:
        checkpoint = random_model(options.shape, options.models or folder)
        model = {"name": str(checkpoint), "max_length": options.max_length}
        for site in ("ward", "icu"):
            rows = (
                f"Bed {n} of the {site}: pulse {60 + n},Stable." for n in range(options.records)
            )
            (folder / f"{site}.csv").write_text("\n".join(["note,summary", *rows]))
        data = {
            "sites": {"ward": "ward.csv", "icu": "icu.csv"},
            "text": "note",
            "target": "summary",
        }
        files = {
            "needs.yaml": {"task": "generate", "records": [5000] * 2, "epsilon": 3, "model": model},
            "large.yaml": {"name": "large", "task": "generate", "data": data, "model": model}
            | {"training": {"rounds": 2, "epochs": 1}, "privacy": {"epsilon": 8}},
            "policy.yaml": {"epsilon": 8, "delta": 1e-5},
            "new.txt": "Bed 7 of the ward, with a pulse of 90",
        }
        for name, content in files.items():
            text = content if isinstance(content, str) else yaml.safe_dump(content)
            (folder / name).write_text(text)
        commands = [
            "plan needs.yaml --device cuda",
            "run large.yaml",
            "register --experiment large --policy policy.yaml --name large",
            f"verify {CHAMPION}",
            *([] if options.no_predict else [f"predict {CHAMPION} new.txt"]),
        ]
        results = {words[0]: measured(words, folder) for words in map(str.split, commands)}
    print(json.dumps({options.shape: results}, indent=2))


if __name__ == "__main__":
    main()
