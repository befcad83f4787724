"""Does the sampler find a better front than random search, with equal trials and budget?

Both search the head of pipelines/vitals_large.yaml, under the same pacing and early stopping. A
front's accuracies are noisy and were picked for being high, so each front is also scored on the
cohort's public test set, which no trial has seen.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import safetensors.numpy
from scratch import scratch_homes

import fedml_ops
from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.config.settings import Settings
from fedml_ops.model.corpus import Corpus
from fedml_ops.model.engines.encoder import EncoderEngine
from fedml_ops.runs.preparation import prepare
from fedml_ops.runs.results import Mean
from fedml_ops.runs.sites import local_sites
from fedml_ops.search.config import Measure
from fedml_ops.search.front import Normaliser
from fedml_ops.tracking.store import tracking_uri

PIPELINE = Path(__file__).parent.parent / "pipelines" / "vitals_large.yaml"
OBJECTIVES: tuple[Measure, ...] = ("accuracy", "epsilon", "bytes")
SEARCH = {
    "pipeline": PIPELINE,
    "budget": {"epsilon": 8, "delta": 1e-5},
    "objectives": OBJECTIVES,
    "space": {
        "model.rank": 0,
        "privacy.epsilon": {"low": 0.25, "high": 2, "log": True},
        "training.rounds": {"low": 2, "high": 10},
        "training.batch_size": [128, 512, "full"],
        "training.learning_rate": {"low": 1, "high": 100, "log": True},
    },
}
BOX = Normaliser.of(
    [
        {"accuracy": 1, "epsilon": 0.25, "bytes": 1e5},
        {"accuracy": 0.5, "epsilon": 2, "bytes": 1e6},
    ],
    OBJECTIVES,
)
"""One box for every search, fixed beforehand."""


class TestSet:
    def __init__(self) -> None:
        pipeline = load_pipeline(PIPELINE, {"model.rank": 0})
        sites = local_sites(pipeline)
        engine, records = prepare(pipeline, sites).engine, sites.dataset.public_test
        assert records is not None
        assert isinstance(engine, EncoderEngine)
        corpus = Corpus.of(records, engine.backbone.tokenizer, engine.spec)
        self._features, self._labels = engine.frozen_features(corpus).cpu().numpy(), records.labels

    def accuracy(self, run_id: str | None) -> float:
        file = mlflow.artifacts.download_artifacts(
            run_id=run_id,
            artifact_path="adapter/head.safetensors",
            tracking_uri=tracking_uri(Settings.load()),
        )
        head = safetensors.numpy.load_file(file)
        centred = self._features - head["centre"]
        inputs = centred / np.linalg.norm(centred, axis=1, keepdims=True)
        return float(((inputs @ head["weight"].T + head["bias"]).argmax(1) == self._labels).mean())


def measure(sampler: str, seed: int, trials: int, test: TestSet) -> dict[str, float]:
    own = {"name": f"{sampler}-{seed}", "sampler": sampler, "seed": seed, "trials": trials}
    result = fedml_ops.run_search(SEARCH | own)
    seen = [trial.values for trial in result.front]
    held_out: list[dict[Measure, float]] = [
        {**trial.values, "accuracy": test.accuracy(trial.run_id)} for trial in result.front
    ]
    return {
        "validation": BOX.hypervolumes(seen)[-1],
        "test": BOX.hypervolumes(held_out)[-1],
        "trials": result.trials,
        "stopped": sum(trial.state == "stopped" for trial in result.history),
        "epsilon_spent": result.epsilon_spent,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()

    runs: dict[str, list[dict[str, float]]] = {"gp": [], "random": []}
    with scratch_homes():
        test = TestSet()
        for seed in range(arguments.repeats):
            for sampler, found in runs.items():
                found.append(measure(sampler, seed, arguments.trials, test))
                if not arguments.json:
                    print(sampler, seed, found[-1], flush=True)

    report: dict[str, Any] = {"runs": runs}
    for key in ("validation", "test"):
        columns = {sampler: [run[key] for run in found] for sampler, found in runs.items()}
        columns["lead"] = np.subtract(columns["gp"], columns["random"]).tolist()
        means = {name: Mean.of(values) for name, values in columns.items()}
        report[key] = {name: mean.model_dump() for name, mean in means.items()}
        if not arguments.json:
            shown = (f"{name} {m.value:.3f} ± {m.interval or 0:.3f}" for name, m in means.items())
            print(f"Hypervolume by {key} accuracy: {', '.join(shown)}")
    if arguments.json:
        print(json.dumps(report))


if __name__ == "__main__":
    main()
