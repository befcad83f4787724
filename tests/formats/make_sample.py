"""Stores what this release leaves on disk: python -m tests.formats.make_sample

Run it once for each release that changes a format, with a name if the version has a sample already.
The records, the models and the keys are made up.
"""

import json
import os
import shutil
import sys
import tarfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import fedml_ops
from fedml_ops.common import process
from fedml_ops.tracking import outbox
from fedml_ops.tracking.outbox import Write
from tests.entities.conftest import TYPES, marked_notes, write_jsonl
from tests.support import SIGNS, build_tiny_model, build_tiny_writer, write_notes, write_yaml

ORIGIN = Path("/tmp/fedml-ops-sample")
PIPELINE = {
    "data": {"files": "notes.csv", "text": "note", "label": "acuity", "labels": list(SIGNS)}
    | {"group": "patient", "partition": {"sites": 2}},
    "model": {"name": "./base", "rank": 1, "pool_layers": [1], "layers": 1},
    "training": {"rounds": 2, "head_rounds": 1, "batch_size": 16, "sampler": "truncated"},
    "privacy": {"epsilon": 2, "histogram_share": 0.1},
    "requirements": {"epsilon": 2},
}
SEARCH = {
    "pipeline": "notes.yaml",
    "trials": 1,
    "budget": {"epsilon": 6},
    "space": {"privacy.epsilon": [1, 1.5], "training.batch_size": ["full"]},
    "sampler": "random",
}


class Interrupter(fedml_ops.RunListener):
    def on_round(self, record):
        raise KeyboardInterrupt


def fill():
    build_tiny_model(Path("base"), intermediate_size=4, max_position_embeddings=32)
    write_notes(Path("notes.csv"), 200, per_patient=2)
    write_yaml(Path("notes.yaml"), PIPELINE)
    write_yaml(Path("tuning.yaml"), SEARCH)
    fedml_ops.set_budget("notes.yaml", epsilon=20)
    run = fedml_ops.run("notes.yaml")
    fedml_ops.run_search("tuning.yaml", allow_inconclusive=True)
    fedml_ops.register("triage", policy={"epsilon": 2, "delta": 1e-5}, run_id=run.run_id)
    fedml_ops.export("triage", "exported", form="bundle")
    with suppress(KeyboardInterrupt):
        fedml_ops.run("notes.yaml", listener=Interrupter())
    Path("outbox/1").mkdir(parents=True)
    outbox._save(Path("outbox/1/00000000.zip"), Write(run.run_id, tags={"late": "yes"}))
    expected = {
        "origin": str(ORIGIN),
        "run": run.model_dump(mode="json"),
        "spent": fedml_ops.budget()[0].spent.epsilon,
        "sites": fedml_ops.check("notes.yaml").model_dump(mode="json")["sites"],
        "predictions": fedml_ops.predict("exported", "notes.csv").rows[:10],
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    for cache in Path("site").glob("activations.db*"):
        cache.unlink()


def fill_generative():
    build_tiny_writer(Path("base"), hidden_size=8, intermediate_size=4, num_hidden_layers=1)
    write_notes(Path("notes.csv"), 60)
    data = {"files": "notes.csv", "text": "note", "target": "acuity", "group": "none"}
    data["partition"] = {"sites": 2}
    keys = {"task": "generate", "data": data, "model": {"name": "./base", "rank": 1}}
    keys |= {"training": {"rounds": 1, "local_steps": 2}, "privacy": {"epsilon": 2}}
    run = fedml_ops.run(write_yaml(Path("notes.yaml"), keys))
    fedml_ops.register("writer", policy={"epsilon": 2, "delta": 1e-5}, run_id=run.run_id)
    fedml_ops.export("writer", "exported", form="bundle")
    Path("expected.json").write_text(json.dumps({"run": run.model_dump(mode="json")}, indent=1))


def fill_entities():
    build_tiny_model(Path("base"), intermediate_size=4, max_position_embeddings=32)
    write_jsonl(Path("notes.jsonl"), marked_notes(120, 0))
    data = {"sites": {"a": "notes.jsonl"}, "labels": TYPES, "group": "patient"}
    keys = {"task": "entities", "data": data, "model": {"name": "./base", "pool_layers": [0]}}
    run = fedml_ops.run(write_yaml(Path("notes.yaml"), keys | {"privacy": {"epsilon": 8}}))
    fedml_ops.register("spans", policy={"epsilon": 8, "delta": 1e-5}, run_id=run.run_id)
    fedml_ops.export("spans", "exported", form="bundle")
    fedml_ops.personalize("spans", "notes.yaml", output="personal")
    found = {
        name: fedml_ops.predict(name, "notes.jsonl", spans_as="redacted").rows[:10]
        for name in ("exported", "personal")
    }
    Path("expected.json").write_text(json.dumps(found, indent=1))


def move_in(folder):
    folder.mkdir()
    os.chdir(folder)
    os.environ.update(
        FEDML_OPS_HOME=str(folder / "mlruns"), FEDML_OPS_SITE_HOME=str(folder / "site")
    )


def anonymous(member):
    is_wanted = not member.name.endswith((".png", ".html", "lock", "__pycache__"))
    member.uname = member.gname = ""
    return member if is_wanted else None


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else version("fedml-ops")
    target = Path(__file__).absolute().with_name(f"{name}.tar.xz")
    move_in(ORIGIN)
    process.host = lambda: "sample"
    try:
        fill()
        move_in(ORIGIN / "generative")
        fill_generative()
        move_in(ORIGIN / "entities")
        fill_entities()
        os.chdir(ORIGIN)
        with tarfile.open(target, "x:xz") as archive:
            archive.add(".", filter=anonymous)
    finally:
        shutil.rmtree(ORIGIN)
