"""Wraps a form of the model as an MLflow pyfunc, and seals it with its card and certificate."""

import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.llm import CHAT_MODEL_INPUT_SCHEMA, CHAT_MODEL_OUTPUT_SCHEMA

from fedml_ops.config.policy import Form
from fedml_ops.model.adapter import spec_of
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.registry import files, forms
from fedml_ops.registry.card import model_card
from fedml_ops.registry.certificate import Certificate, Measurement
from fedml_ops.serving import runtime
from fedml_ops.serving.answers import LABEL_ANSWERS
from fedml_ops.serving.manifest import FORMAT_VERSION
from fedml_ops.tables.records import Records

_LOADER = f"fedml_ops_runtime_{FORMAT_VERSION}"
"""Python imports a module once, so models of different formats must name theirs differently."""

_ALWAYS = ("mlflow", "numpy", "pandas", "tokenizers")
_TORCH = ("safetensors", "torch", "transformers")
_REQUIRED: dict[Form, tuple[str, ...]] = {
    "adapter": (*_TORCH, "peft"),
    "bundle": (*_TORCH, "peft"),
    "merged": _TORCH,
    "int8": ("onnxruntime",),
}


def package(source: Path, form: Form, folder: Path, public: Records | None) -> Measurement:
    """Writes the model in `source` to the new `folder`, less what `seal` adds, and measures it."""
    spec = spec_of(files.read_adapter(source / "adapter"))
    with tempfile.TemporaryDirectory() as scratch:
        payload, loader = Path(scratch, files.PAYLOAD.name), Path(scratch, _LOADER)
        forms.convert(source, form, payload)
        own = Path(runtime.__file__).parent
        shutil.copytree(own, loader, ignore=shutil.ignore_patterns(files.NO_BYTECODE))
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=_LOADER,
            data_path=str(payload),
            code_paths=[str(loader)],
            **(_chat_interface() if spec.chat_format else _label_interface(spec)),
            pip_requirements=[_pinned(name) for name in sorted((*_ALWAYS, *_REQUIRED[form]))],
            uv_project_path=scratch,  # Or MLflow copies the working folder's project files.
        )
    if not spec.chat_format:
        _for_transformers(folder, spec)
    for marker in sorted((folder / "code").rglob("__init__.py")):
        marker.with_name(files.NO_BYTECODE).write_text("Keeps Python from caching bytecode.\n")
    return forms.measure(folder / files.PAYLOAD, public)


def seal(folder: Path, certificate: Certificate) -> Certificate:
    """Writes the card, then the certificate with the hashes of all that `folder` holds."""
    (folder / files.CARD).write_text(model_card(certificate), encoding="utf-8")
    sealed = certificate.model_copy(update={"files": files.model_hashes(folder)})
    (folder / files.CERTIFICATE).write_text(sealed.model_dump_json(indent=1), encoding="utf-8")
    return sealed


def _for_transformers(folder: Path, spec: ModelSpec) -> None:
    module = "modeling_fedml_ops"
    shutil.copy(Path(runtime.__file__).with_name("for_transformers.py"), folder / f"{module}.py")
    auto = "AutoModelForSequenceClassification"
    pipeline = {"impl": f"{module}.PackagedPipeline", "pt": [auto]}
    config = {
        "model_type": "fedml_ops",
        "runtime": _LOADER,
        "auto_map": {"AutoConfig": f"{module}.PackagedConfig", auto: f"{module}.PackagedModel"},
        "custom_pipelines": {"text-classification": pipeline},
        "problem_type": LABEL_ANSWERS[spec.task].problem_type,
        "id2label": dict(enumerate(spec.labels)),
    }
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def _label_interface(spec: ModelSpec) -> dict[str, Any]:
    from fedml_ops.model.corpus import invented_texts

    label, *probabilities = runtime.output_names(spec.labels)
    columns = runtime.COLUMNS[: 1 + spec.pairs]
    texts = [ColSpec("string", name) for name in columns]
    answers = [ColSpec("string", label), *(ColSpec("double", name) for name in probabilities)]
    return {
        "signature": ModelSignature(Schema([*texts]), Schema([*answers])),
        "input_example": pd.DataFrame(invented_texts(2, pairs=spec.pairs), columns=columns),
    }


def _chat_interface() -> dict[str, Any]:
    """MLflow's, with a column of prompts as the other way to ask."""
    chat = [
        ColSpec.from_json_dict(**c | {"required": False}) for c in CHAT_MODEL_INPUT_SCHEMA.to_dict()
    ]
    inputs = Schema([*chat, ColSpec("string", "text", required=False)])
    return {
        "signature": ModelSignature(inputs, CHAT_MODEL_OUTPUT_SCHEMA),
        "input_example": {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 8},
        "metadata": {"task": "llm/v1/chat"},
    }


def _pinned(name: str) -> str:
    return f"{name}=={version(name).partition('+')[0]}"  # PyPI has no local builds, such as +cpu.
