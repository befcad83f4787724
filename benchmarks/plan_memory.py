"""The planner's memory and traffic beside those of `fedml-ops run` on the pipeline that it wrote.

python benchmarks/plan_memory.py
"""

import argparse
import json
import subprocess
import sys
from typing import Any

from scratch import scratch_homes

import fedml_ops

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
CASES: dict[str, dict[str, Any]] = {
    "default model, 2 sites": {"records": [200, 600]},
    "default model, LoRA in 2 layers": {"records": [80], "model": {"rank": 4}},
    "default model's embeddings": {"records": [8000, 32_000], "model": {"pool_layers": [0]}},
    "MiniLM head, 20,000 records": {
        "records": [4000, 16_000],
        "model": {"name": MINILM, "rank": 0, "pool_layers": [0]},
    },
    "DistilBERT, LoRA in 2 layers": {"records": [80], "model": {"name": DISTILBERT, "rank": 4}},
    "DistilBERT, stock head": {"records": [50], "model": {"name": DISTILBERT, "head": "stock"}},
    "RoBERTa, LoRA in 12 layers": {
        "records": [60],
        "batch_size": 48,
        "model": {"name": "FacebookAI/roberta-base", "rank": 8, "layers": "all"},
    },
    "distilgpt2, generating": {
        "task": "generate",
        "records": [60],
        "batch_size": 8,
        "model": {"name": "distilbert/distilgpt2"},
    },
    "default model, generating": {"task": "generate", "records": [30], "batch_size": 8},
}


def compare(keys: dict[str, Any]) -> dict[str, float]:
    with scratch_homes() as folder:
        pipeline = folder / "planned.yaml"
        proposal = fedml_ops.plan({"epsilon": 3, "rounds": 2} | keys, output=pipeline)
        command = [sys.executable, "-m", "fedml_ops", "run", str(pipeline), "--json"]
        done = subprocess.run(command, check=True, capture_output=True)
    result = json.loads(done.stdout)
    return {
        "planned_mb": proposal.memory_mb,
        "measured_mb": result["peak_memory_mb"],
        "planned_bytes": proposal.bytes,
        "measured_bytes": result["bytes"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows = {}
    for name in (name for name in CASES if options.only in name):
        rows[name] = row = compare(CASES[name])
        if not options.json:
            print(f"{name:30}", *(f"{key} {value:,.0f} " for key, value in row.items()), flush=True)
    if options.json:
        print(json.dumps(rows))


if __name__ == "__main__":
    main()
