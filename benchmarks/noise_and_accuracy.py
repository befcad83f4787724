"""Accuracy as ε falls, which is what the planner's forecast is fitted to.

python benchmarks/noise_and_accuracy.py --data FOLDER
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from fedml_ops.config.pipeline import Pipeline, load_pipeline
from fedml_ops.planning.forecast import Forecast, Outcome, total_noise
from fedml_ops.runs.preparation import prepare
from fedml_ops.runs.results import RunPlan
from fedml_ops.runs.sites import local_sites
from fedml_ops.site.local import LocalSites

MODEL = {"name": "sentence-transformers/all-MiniLM-L6-v2", "rank": 0}
NICTA_LABELS = ["background", "population", "intervention", "outcome", "study design", "other"]
TASKS: dict[str, dict[str, Any]] = {
    "vitals": {
        "data": {"synthetic": "vitals", "records_per_site": 400},
        "model": MODEL | {"pool_layers": [0, 1]},
    },
    "sst2": {
        "data": {
            "files": "sst2/train.csv",
            "text": "sentence",
            "labels": ["negative", "positive"],
            "sample": 2000,
        },
        "model": MODEL,
    },
    "nicta": {
        "data": {
            "files": "nicta_piboso/train.csv",
            "text": "sentence",
            "labels": NICTA_LABELS,
            "sample": 2000,
        },
        "model": MODEL,
    },
}


def held_out_accuracy(pipeline: Pipeline, sites: LocalSites) -> tuple[float, RunPlan]:
    """Trains without tracking. The data is public, so its validation share is scored exactly."""
    prepared = prepare(pipeline, sites)
    coordinator = prepared.coordinator
    coordinator.open("benchmark")
    *_, last = coordinator.rounds(prepared.weights, prepared.engine.network)
    coordinator.session.close()
    if last.record.scores is None:
        raise ValueError("the pipeline has no validation share")
    return last.record.scores["accuracy"].value, prepared.plan


def ranges_that_hold(rows: list[dict[str, Any]]) -> str:
    """After one earlier run, at each other ε of the same task."""

    def holds(row: dict[str, Any], earlier: dict[str, Any]) -> bool:
        seen = Outcome(task="", noise=earlier["noise"], accuracy=earlier["accuracy"], error=0.02)
        span = Forecast(row["chance"], [seen]).range(row["noise"])
        return bool(span and span[0] <= row["accuracy"] <= span[1])

    pairs = [(a, b) for a in rows for b in rows if a is not b and a["task"] == b["task"]]
    return f"{sum(holds(row, other) for row, other in pairs)} of {len(pairs)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.1, 0.2, 0.4, 0.8, 2, 8])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows = []
    for task, config in TASKS.items():
        pipeline = load_pipeline(config, {"data.public": True}, options.data)
        for epsilon in options.epsilons:
            private = pipeline.with_overrides({"privacy.epsilon": epsilon})
            runs = [
                held_out_accuracy(private, local_sites(private)) for _ in range(options.repeats)
            ]
            noise = total_noise([site.plan for site in runs[0][1].sites.values()])
            accuracy = statistics.mean(accuracy for accuracy, _ in runs)
            rows.append({"task": task, "epsilon": epsilon, "noise": noise, "accuracy": accuracy})
            rows[-1]["chance"] = 1 / len(runs[0][1].recipe.model.labels)
            if not options.json:
                print(
                    f"{task:8} ε = {epsilon:<4g} noise {noise:.4f}  accuracy {accuracy:.3f}",
                    flush=True,
                )
    held = ranges_that_hold(rows)
    print(json.dumps({"rows": rows, "held": held}) if options.json else f"Ranges that hold: {held}")


if __name__ == "__main__":
    main()
