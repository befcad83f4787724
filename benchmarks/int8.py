"""Size, latency and accuracy of each form of one SST-2 model, against the fp32 PEFT model.

    python benchmarks/int8.py --data FOLDER

It trains with LoRA at ε = 3, registers the run and exports it, all in a temporary store. The head
reads the last layer, so every form runs the whole encoder.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import fedml_ops
from fedml_ops.registry import files, forms
from fedml_ops.schema.policy import Form

FORMS: tuple[Form, ...] = ("adapter", "merged", "int8")


def pipeline(data: Path, model: str, sample: int) -> dict[str, Any]:
    return {
        "data": {
            "files": [data / "sst2/train.csv"],
            "text": "sentence",
            "labels": ["negative", "positive"],
            "sample": sample,
            "partition": {"sites": 4},
        },
        "model": {"name": model, "rank": 4, "pool_layers": [-3, -2, -1]},
        "training": {"rounds": 12, "head_rounds": 10},
        "privacy": {"epsilon": 3, "delta": 1e-5},
    }


def compare(options: argparse.Namespace, scratch: Path) -> dict[str, dict[str, float]]:
    run = fedml_ops.run(pipeline(options.data.absolute(), options.model, options.sample))
    fedml_ops.register("sst2", policy={"epsilon": 3, "delta": 1e-5}, run_id=run.run_id)
    exports = {form: fedml_ops.export("sst2", scratch / form, form=form) for form in FORMS}
    predictors = {form: forms.load_predictor(scratch / form / files.PAYLOAD) for form in FORMS}
    test = forms.Columns(("sentence",), "label").read(
        options.data / "sst2/dev.csv", exports["adapter"].labels
    )
    predicted = {form: predictors[form].probabilities(test.texts).argmax(1) for form in FORMS}
    times: dict[Form, list[float]] = {form: [] for form in FORMS}
    for start in range(0, options.timed, 25):  # In turns, so that a busy moment hits every form.
        for form, predictor in predictors.items():
            texts = test.texts[start : min(start + 25, options.timed)]
            times[form] += [forms.latency_ms(predictor, text) for text in texts]
    return {
        form: {
            "size_mb": exports[form].forms[form].size_mb,
            "latency_ms": statistics.median(times[form]),
            "accuracy": float((predicted[form] == test.labels).mean()),
            "same_label": float((predicted[form] == predicted["adapter"]).mean()),
        }
        for form in FORMS
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds sst2/")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--sample", type=int, default=4000, help="records to train on")
    parser.add_argument("--timed", type=int, default=400, help="sentences to time, one at a time")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "FEDML_OPS_LEDGER_URL"):
            os.environ.pop(name, None)
        os.environ["FEDML_OPS_HOME"] = f"{scratch}/mlruns"
        os.environ["FEDML_OPS_SITE_HOME"] = f"{scratch}/site"
        results = compare(options, Path(scratch))
    exact, int8 = results["adapter"], results["int8"]
    gains = {
        "times_smaller": exact["size_mb"] / int8["size_mb"],
        "times_faster": exact["latency_ms"] / int8["latency_ms"],
        "points_lost": 100 * (exact["accuracy"] - int8["accuracy"]),
    }
    if options.json:
        print(json.dumps({"forms": results, "int8": gains}))
        return
    for name, figures in (*results.items(), ("int8 gains", gains)):
        print(f"{name:<12}" + "  ".join(f"{key} {value:.3f}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
