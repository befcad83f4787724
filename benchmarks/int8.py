"""Size, latency and accuracy of one SST-2 model in int8, against the fp32 PEFT model.

    python benchmarks/int8.py --data FOLDER

It trains with LoRA at ε = 3, registers the run and exports it, all in a temporary store. The head
reads the last layer, so both forms run the whole encoder.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from scratch import scratch_homes

import fedml_ops
from fedml_ops.config.data import Place
from fedml_ops.config.policy import Form
from fedml_ops.model.layers import TEXT_ENCODER
from fedml_ops.registry import files, forms, public
from fedml_ops.serving import Predictor, TextGenerator
from fedml_ops.tables.records import Text
from fedml_ops.tasks import label_task

FORMS: tuple[Form, ...] = ("adapter", "int8")
TURN = 25
"""The forms take turns of this many sentences, so that a busy moment hits both."""


def pipeline(data: Path, model: str, sample: int) -> dict[str, Any]:
    return {
        "data": {
            "files": [data / "sst2/train.csv"],
            "text": "sentence",
            "labels": ["negative", "positive"],
            "sample": sample,
            "partition": {"sites": 4},
        },
        "model": {"name": model, "rank": 4},
        "training": {"rounds": 12, "head_rounds": 10},
        "privacy": {"epsilon": 3, "delta": 1e-5},
    }


def timed(predictor: Predictor | TextGenerator, text: Text) -> tuple[int, float]:
    """The label of one text, and the milliseconds that it took."""
    start = time.perf_counter()
    label = int(predictor.logits([text]).argmax())
    return label, 1000 * (time.perf_counter() - start)


def compare(options: argparse.Namespace, scratch: Path) -> dict[str, dict[str, float]]:
    run = fedml_ops.run(pipeline(options.data.absolute(), options.model, options.sample))
    fedml_ops.register("sst2", policy={"epsilon": 3, "delta": 1e-5}, run_id=run.run_id)
    exports = {form: fedml_ops.export("sst2", scratch / form, form=form) for form in FORMS}
    predictors = {form: forms.load_predictor(scratch / form / files.PAYLOAD) for form in FORMS}
    columns = forms.Columns(("sentence",), "label")
    file = Place(options.data / "sst2/dev.csv")
    test = public.read(file, columns, exports["adapter"].labels, label_task("classify"))
    texts, labels = test.texts[: options.sentences], test.labels[: options.sentences]
    answers: dict[Form, list[tuple[int, float]]] = {form: [] for form in FORMS}
    for start in range(0, len(texts), TURN):
        for form, predictor in predictors.items():
            answers[form] += [timed(predictor, text) for text in texts[start : start + TURN]]
    exact = np.array(answers["adapter"])[:, 0]
    results = {}
    for form in FORMS:
        predicted, times = np.array(answers[form]).T
        results[str(form)] = {
            "size_mb": exports[form].forms[form].size_mb,
            "latency_ms": float(np.median(times)),
            "accuracy": float(np.mean(predicted == labels)),
            "same_label": float(np.mean(predicted == exact)),
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds sst2/")
    parser.add_argument("--model", default=TEXT_ENCODER)
    parser.add_argument("--sample", type=int, default=2000, help="records to train on")
    parser.add_argument("--sentences", type=int, default=872, help="to score and time, one by one")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with scratch_homes() as folder:
        results = compare(options, folder)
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
