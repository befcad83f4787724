import json
import random

import pytest

from tests.support import FILLER, SIGNS

TYPES = list(SIGNS)[:2]


def marked_notes(count, seed, longest=12):
    """Rows as doccano writes them. Each sign of the first two classes is a span."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        text, spans = "", []
        for _ in range(rng.randint(3, longest)):
            text += " ".join(rng.choices(FILLER, k=rng.randint(1, 3))) + " "
            if rng.random() < 0.5:
                sign = rng.choice(SIGNS[kind := rng.choice(TYPES)])
                spans.append([len(text), len(text) + len(sign), kind])
                text += f"{sign} "
        rows.append(
            {"id": number, "patient": f"p{seed}-{number // 2}", "text": text, "label": spans}
        )
    return rows


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


@pytest.fixture
def pipeline(tmp_path, tiny_model):
    data = {
        "files": [write_jsonl(tmp_path / "notes.jsonl", marked_notes(240, 0))],
        "public_test": write_jsonl(tmp_path / "test.jsonl", marked_notes(30, 1)),
        "labels": TYPES,
        "group": "patient",
        "partition": {"sites": 2},
    }
    return {
        "name": "notes",
        "task": "entities",
        "data": data,
        "model": {"name": str(tiny_model), "max_length": 24, "pool_layers": [0]},
        "training": {"rounds": 2, "aggregations": 8},
        "privacy": {"epsilon": 8, "delta": 1e-5},
    }
