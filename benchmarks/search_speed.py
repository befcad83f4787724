"""How long search_spaces/vitals.yaml takes from an empty store, and what a trial adds to training.

A trial's overhead is the time since the previous trial ended, less its rounds: proposing, pricing,
the ledger and MLflow. It is measured with one worker only.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from scratch import scratch_homes

import fedml_ops

SEARCH = Path(__file__).parent.parent / "search_spaces" / "vitals.yaml"


class Clock(fedml_ops.SearchListener):
    def __init__(self) -> None:
        self.overheads: list[float] = []
        self._since = 0.0

    def on_plan(self, plan: fedml_ops.SearchPlan) -> None:
        self._since = time.perf_counter()

    def on_trial(self, trial: fedml_ops.Trial) -> None:
        if trial.measures:  # A rejected setting's time goes to the trial after it.
            now = time.perf_counter()
            self.overheads.append(now - self._since - trial.measures["train_seconds"])
            self._since = now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()

    clock, start = Clock(), time.perf_counter()
    with scratch_homes():
        overrides = {"trials": arguments.trials}
        result = fedml_ops.run_search(
            SEARCH, overrides=overrides, workers=arguments.workers, listener=clock
        )
    report: dict[str, float] = {
        "seconds": round(time.perf_counter() - start, 1),
        "trials": result.trials,
        "front": len(result.front),
        "epsilon_spent": result.epsilon_spent,
    }
    # The first trial also creates MLflow's database and the study.
    if arguments.workers == 1 and (later := clock.overheads[1:]):
        report |= {
            "overhead_first": round(clock.overheads[0], 2),
            "overhead_mean": round(statistics.mean(later), 2),
            "overhead_most": round(max(later), 2),
        }
    lines = (f"{name}: {value}" for name, value in report.items())
    print(json.dumps(report) if arguments.json else "\n".join(lines))


if __name__ == "__main__":
    main()
