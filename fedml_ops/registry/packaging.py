"""Wraps a form of the model as an MLflow pyfunc, and seals it with its card and certificate."""

import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc

from fedml_ops.config.policy import Form
from fedml_ops.registry import files, forms
from fedml_ops.registry.card import model_card
from fedml_ops.registry.certificate import Certificate, Measurement
from fedml_ops.serving import runtime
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
    from fedml_ops.model.corpus import invented_texts
    from fedml_ops.model.exporting import add_pipeline_files

    with tempfile.TemporaryDirectory() as scratch:
        payload, loader = Path(scratch, files.PAYLOAD.name), Path(scratch, _LOADER)
        forms.convert(source, form, payload)
        predictor = forms.load_predictor(payload)
        measured = forms.measure(predictor, payload, public)
        own = Path(runtime.__file__).parent
        shutil.copytree(own, loader, ignore=shutil.ignore_patterns(files.NO_BYTECODE))
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=_LOADER,
            data_path=str(payload),
            code_paths=[str(loader)],
            **predictor.mlflow_interface(invented_texts(2, pairs=predictor.manifest["pairs"])),
            pip_requirements=[_pinned(name) for name in sorted((*_ALWAYS, *_REQUIRED[form]))],
            uv_project_path=scratch,  # Or MLflow copies the working folder's project files.
        )
    add_pipeline_files(predictor, folder, _LOADER)
    for marker in sorted((folder / "code").rglob("__init__.py")):
        marker.with_name(files.NO_BYTECODE).write_text("Keeps Python from caching bytecode.\n")
    return measured


def seal(folder: Path, certificate: Certificate) -> Certificate:
    """Writes the card, then the certificate with the hashes of all that `folder` holds."""
    (folder / files.CARD).write_text(model_card(certificate), encoding="utf-8")
    sealed = certificate.model_copy(update={"files": files.model_hashes(folder)})
    (folder / files.CERTIFICATE).write_text(sealed.model_dump_json(indent=1), encoding="utf-8")
    return sealed


def _pinned(name: str) -> str:
    return f"{name}=={version(name).partition('+')[0]}"  # PyPI has no local builds, such as +cpu.
