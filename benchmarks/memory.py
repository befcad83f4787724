"""Peak memory of private steps by batch size, with LoRA in all layers.

    python benchmarks/memory.py --data FOLDER [--task generate]

FOLDER holds sst2/train.csv for DistilBERT, or e2e/train.csv for distilgpt2. Each batch size gets a
process of its own, and the figure is that process's whole peak, with Python, torch and the model.
"""

import argparse
import json
import multiprocessing
from pathlib import Path

import numpy as np

CASES = {
    "classify": ("sst2", "distilbert/distilbert-base-uncased", (16, 256, 4096)),
    "generate": ("e2e", "distilbert/distilgpt2", (64, 512, 2048)),
}
_RECORDS = 256
"""Small batches take several steps, so that every process meets as many lengths of text."""


def peak_mb(file: Path, model: str, batch: int, tokens: int | None) -> float:
    from own_step import learner_for, own_step, sample

    from fedml_ops.common import process
    from fedml_ops.protocol.recipe import Compute
    from fedml_ops.tasks.learner import Learner

    records = sample(file, max(batch, _RECORDS))
    engine = learner_for(records, model, "all", Compute(micro_batch_tokens=tokens)).engine
    for start in range(0, records.units, batch):
        own_step(Learner(engine, records.select(np.arange(start, start + batch))))()
    return process.peak_memory_mb()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--task", choices=CASES, default="classify")
    parser.add_argument("--tokens", type=int, help="in a micro-batch")
    options = parser.parse_args()
    folder, model, batches = CASES[options.task]
    file = options.data / folder / "train.csv"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = {
            batch: pool.apply(peak_mb, (file, model, batch, options.tokens)) for batch in batches
        }
    spread = round(max(peaks.values()) / min(peaks.values()) - 1, 3)
    print(json.dumps({"peak_mb": peaks, "spread": spread}))


if __name__ == "__main__":
    main()
