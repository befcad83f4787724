"""Lists the public surface, one fact a line. It uses nothing internal, so it runs on any release.

At a release, store its list: python -m tests.formats.surface > tests/formats/VERSION.surface.txt
"""

import dataclasses
import inspect
import json
import os
import re
import tempfile
import typing
from pathlib import Path

import typer
from pydantic import BaseModel
from typer.testing import CliRunner

import fedml_ops
from fedml_ops.cli import app
from tests.support import ROOT, build_tiny_model, write_notes, write_yaml


def python_api():
    for name in fedml_ops.__all__:
        value = getattr(fedml_ops, name)
        yield f"python {name}"
        if inspect.isclass(value):
            yield from _members(f"python {name}", value)
        else:
            yield from _arguments(f"python {name}", value)


def _arguments(prefix, function):
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if argument.kind == argument.KEYWORD_ONLY else f"position {position}"
        default = "a function" if callable(argument.default) else repr(argument.default)
        default = "required" if argument.default is argument.empty else default
        yield f"{prefix}({argument.name}): {place}, {default}"


def _members(prefix, kind):
    fields = {}
    if issubclass(kind, BaseModel):
        fields = {name: field.annotation for name, field in kind.model_fields.items()}
    elif dataclasses.is_dataclass(kind):
        fields = {field.name: field.type for field in dataclasses.fields(kind)}
    for name, annotation in fields.items():
        yield f"{prefix}.{name}"
        for inner in _models(annotation):
            if inner.__name__ not in fedml_ops.__all__:
                yield from _members(f"{prefix}.{name}", inner)
    for owner in (base for base in kind.__mro__ if base.__module__.startswith("fedml_ops")):
        for name, member in vars(owner).items():
            if not name.startswith(("_", "model_")):
                yield f"{prefix}.{name}"
                if inspect.isfunction(member):
                    yield from _arguments(f"{prefix}.{name}", member)


def _models(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in typing.get_args(annotation):
        yield from _models(inner)


def commands(command=None, prefix="command"):
    command = command or typer.main.get_command(app)
    yield prefix
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    yield from (f"{prefix} argument {position}" for position in range(len(arguments)))
    for option in (p for p in command.params if p not in arguments):
        yield from (f"{prefix} {flag}: {option.default}" for flag in option.opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{prefix} {name}")


def config_keys():
    """From the reference, which another test holds to the schemas."""
    for section in (ROOT / "docs/configuration.md").read_text().split("\n## ")[1:]:
        title = section.partition("\n")[0]
        for key, default in re.findall(r"^\| `(.+?)` \|.*? \| (.*?) \|", section, re.MULTILINE):
            yield f"key of {title}: {key} = {default}"


def outputs(folder, model):
    """The keys that `--json` prints, and the names in MLflow, from a tour of the commands."""
    from mlflow import MlflowClient

    data = {"files": str(write_notes(folder / "notes.csv", 240)), "text": "note", "group": "none"}
    data |= {"label": "acuity", "labels": ["normal", "warning", "critical"]}
    data |= {"public_test": str(write_notes(folder / "test.csv", 30, 1)), "partition": {"sites": 1}}
    keys = {"data": data, "model": {"name": str(model)}, "training": {"rounds": 1}}
    pipeline = write_yaml(folder / "notes.yaml", keys | {"requirements": {"epsilon": 3}})
    space = {"pipeline": keys, "trials": 1, "budget": {"epsilon": 8}}
    search = write_yaml(folder / "study.yaml", space | {"space": {"privacy.epsilon": [1]}})
    policy = write_yaml(folder / "policy.yaml", {"epsilon": 8, "delta": 1e-5})
    tour = {
        "check": [pipeline],
        "plan": ["--records", "100", "--epsilon", "1"],
        "budget set": [pipeline, "--epsilon", "20"],
        "run --dry-run": [pipeline],
        "run": [pipeline],
        "run --repeats 1": [pipeline],
        "search --dry-run": [search],
        "search": [search],
        "compare": ["--experiment", "notes"],
        "register": ["--experiment", "notes", "--name", "triage", "--policy", policy],
        "verify": ["triage"],
        "predict": ["triage", folder / "test.csv"],
        "budget": [],
        "keys": ["ward"],
        "doctor": [],
    }
    for command, arguments in tour.items():
        done = CliRunner().invoke(app, [*command.split(), *map(str, arguments), "--json"])
        assert done.exit_code == 0, (command, done.exception)
        yield from (f"json of {command}: {key}" for key in json.loads(done.stdout))
    client = MlflowClient(f"sqlite:///{os.environ['FEDML_OPS_HOME']}/mlflow.db")
    for run in client.search_runs([e.experiment_id for e in client.search_experiments()]):
        yield from (f"metric {key}" for key in run.data.metrics)
        yield from (f"param {key}" for key in run.data.params)
        yield from (f"tag {key}" for key in run.data.tags)
        yield from (f"artifact {file.path}" for file in client.list_artifacts(run.info.run_id))


def surface(folder, model):
    return {*python_api(), *commands(), *config_keys(), *outputs(folder, model)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(FEDML_OPS_HOME=f"{scratch}/home", FEDML_OPS_SITE_HOME=f"{scratch}/site")
        print(*sorted(surface(Path(scratch), build_tiny_model(Path(scratch, "model")))), sep="\n")
