"""The three samplers side by side: σ, accuracy, and the memory that a step takes. Linux only.

python benchmarks/samplers.py
"""

import argparse
import ctypes
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from noise_and_accuracy import TASKS, held_out_accuracy

from fedml_ops.config.pipeline import Pipeline, load_pipeline
from fedml_ops.privacy.noise import Mechanism, Randomness
from fedml_ops.runs.preparation import prepare
from fedml_ops.runs.sites import local_sites
from fedml_ops.tasks.learner import Learner

SAMPLERS: dict[str, dict[str, Any]] = {
    "poisson": {},
    "truncated": {"training.max_batch_size": 88},
    "fixed": {},
}
COMMON = {"data.public": True, "privacy.epsilon": 1, "training.batch_size": 64}
_M_MMAP_THRESHOLD = -3


def resident_mb(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1000


def step_memory(pipeline: Pipeline, micro_batch_tokens: int, steps: int) -> list[float]:
    """How far each LoRA step at one site raises the process's resident memory."""
    lora = {"model.rank": 4, "training.head_rounds": 0, "training.rounds": 1}
    lora |= {"training.local_steps": steps + 1, "training.micro_batch_tokens": micro_batch_tokens}
    sites = local_sites(pipeline)
    prepared = prepare(pipeline.with_overrides(lora), sites)
    name, site = next(iter(prepared.plan.sites.items()))
    learner = Learner(prepared.engine, sites.data[name].split.train)
    weights = prepared.engine.tensors(prepared.weights)
    trained = prepared.engine.network.trained_names(lora=True)
    mechanism, rises = Mechanism(site.plan.of_kind("gradient")[0], Randomness()), []

    def clipped_sum(units: Any, clip: float | None) -> Any:
        return learner.gradient_sum(units, weights, trained, clip).numpy()

    for _ in range(steps + 1):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident_mb("VmRSS")
        mechanism.step(learner.records.units, clipped_sum)
        rises.append(resident_mb("VmHWM") - before)
    return rises[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 65536)  # Freed tensors then leave the process.
    rows = {}
    for sampler, keys in SAMPLERS.items():
        overrides = COMMON | {"training.sampler": sampler} | keys
        pipeline = load_pipeline(TASKS["vitals"], overrides)
        cohorts = (local_sites(pipeline) for _ in range(options.repeats))
        runs = [held_out_accuracy(pipeline, sites) for sites in cohorts]
        accuracies = [accuracy for accuracy, _ in runs]
        row: dict[str, Any] = {
            "sigma": next(iter(runs[0][1].sites.values())).plan.last_sigma,
            "accuracy": round(statistics.mean(accuracies), 3),
            "accuracy_deviation": round(float(np.std(accuracies)), 3),
        }
        for name, tokens in (("at_once_mb", 10**6), ("micro_batches_mb", 1024)):
            rises = step_memory(pipeline, tokens, options.steps)
            row[name] = np.percentile(rises, [0, 50, 100]).round().tolist()
        rows[sampler] = row
        if not options.json:
            print(f"{sampler:10}", row, flush=True)
    if options.json:
        print(json.dumps(rows))


if __name__ == "__main__":
    main()
