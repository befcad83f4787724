"""The code in docs/serving.md, in a process that never imports fedml_ops."""

import csv
import json
import subprocess
import sys

import numpy as np
import safetensors.numpy

import fedml_ops
from fedml_ops.tasks.learner import Learner
from tests.support import SIGNS, blocks, write_notes

DRIVER = """
import sys
jobs = json.load(sys.stdin)
print(json.dumps([classify(folder, *columns) for folder, columns in jobs]))
assert "fedml_ops" not in sys.modules
"""

VARIANTS = [
    {},
    {"model.rank": 0, "model.pool_first_token": True},
    {"model.prompt": "it was {mask} .", "model.train_a": True},
    {"model.head": "stock", "model.pool_layers": None, "training.learning_rate": 0.03},
    {"data.text": ["note", "patient"]},
]


def test_plain_transformers_and_peft_give_the_same_predictions(
    pipeline, client, tmp_path, monkeypatch
):
    test_file = write_notes(tmp_path / "test.csv", 90, seed=1)
    with test_file.open() as file:
        rows = list(csv.DictReader(file))
    predictions, predict = [], Learner.predict
    monkeypatch.setattr(
        Learner, "predict", lambda *args: predictions.append(predict(*args)) or predictions[-1]
    )
    common = {"data.public_test": str(test_file), "data.validation": 0}
    common |= {"training.lora_learning_rate": 0.05}
    jobs, ours = [], []
    for overrides in VARIANTS:
        result = fedml_ops.run(pipeline, overrides=common | overrides)
        folder = client.download_artifacts(result.run_id, "adapter")
        columns = overrides.get("data.text", ["note"])
        jobs.append((folder, [[row[column] for row in rows] for column in columns]))
        ours.append([list(SIGNS)[label] for label in predictions[-1]])
        right = [label == row["acuity"] for label, row in zip(ours[-1], rows, strict=True)]
        assert np.isclose(np.mean(right), result.test_accuracy)
        lora = safetensors.numpy.load_file(f"{folder}/adapter_model.safetensors")
        has_moved = any(lora[name].any() for name in lora if ".lora_B." in name)
        assert has_moved == (overrides.get("model.rank") != 0)

    (code,) = blocks("docs/serving.md", "The adapter alone", "python")
    plain = subprocess.run(
        [sys.executable, "-c", code + DRIVER],
        input=json.dumps(jobs),
        capture_output=True,
        text=True,
    )
    assert plain.returncode == 0, plain.stderr
    assert json.loads(plain.stdout) == ours
