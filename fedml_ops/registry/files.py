"""The files of an adapter and of a packaged model. Reading them needs neither torch nor MLflow."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy

from fedml_ops.common.errors import InputError, RefusedError, writing
from fedml_ops.model.adapter import NO_GUARANTEE, PERSONAL, spec_of
from fedml_ops.registry.certificate import Certificate
from fedml_ops.serving import manifest as serving_manifest
from fedml_ops.serving.networks import MANIFEST, ModelError

CERTIFICATE, CARD = "certificate.json", "MODEL_CARD.md"
PAYLOAD = Path("data", "classifier")
"""Where in a model the folder is that `serving.load` loads."""
NO_BYTECODE = "__pycache__"
"""A plain file. Python would run bytecode in a folder of this name, in place of the hashed code."""

_UNLISTED = {CERTIFICATE, "registered_model_meta"}
"""MLflow writes the second when it loads a model."""


def read_adapter(folder: Path) -> dict[str, bytes]:
    """The files by name; none if there is no such folder."""
    return {name: path.read_bytes() for name, path in _files(folder).items()}


def read_manifest(payload: Path) -> dict[str, Any]:
    """Raises `RefusedError` unless it is sound, and every weight is stored somewhere."""
    try:
        manifest = serving_manifest.read_manifest(payload)
        drawn = manifest["base_model"]["untrained"] if manifest["head"] == "stock" else []
    except ModelError:
        raise RefusedError(f"its {MANIFEST} has a later format; upgrade fedml-ops") from None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise RefusedError(f"its {MANIFEST} is damaged") from None
    spec_of(read_adapter(payload / "adapter"))
    kept = safetensors.numpy.load_file(payload / "adapter" / "adapter_model.safetensors")
    if lost := [name for name in drawn if f"base_model.model.{name}" not in kept]:
        raise RefusedError(
            f"its weight {lost[0]} is in neither the base model nor the adapter, so it would "
            "answer at random; train it again"
        )
    return manifest


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def model_hashes(folder: Path) -> dict[str, str]:
    return {
        name: sha256(path)
        for name, path in _files(folder).items()
        if name not in _UNLISTED and path.name != NO_BYTECODE  # Copying tools may drop those.
    }


def size_in_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in _files(folder).values())


def read_certificate(folder: Path) -> Certificate:
    """The certificate of a model whose files are the ones that it lists. Its claims are unchecked.

    Raises:
        RefusedError: There is no certificate, or a file is not as it says.
        InputError: It has a later format.
    """
    try:
        document = json.loads((folder / CERTIFICATE).read_bytes())
        if document["format_version"] > Certificate.model_fields["format_version"].default:
            raise InputError("The model's certificate has a later format. Upgrade fedml-ops.")
        certificate = Certificate.model_validate(document)
    except FileNotFoundError:
        raise RefusedError(f"it has no {CERTIFICATE}") from None
    except (IsADirectoryError, ValueError, KeyError, TypeError):
        raise RefusedError(f"its {CERTIFICATE} is damaged") from None
    _require_unchanged(model_hashes(folder), certificate.files, "the certificate")
    return certificate


def seal_personal(folder: Path, evidence: Mapping[str, Any]) -> None:
    document = {
        "format_version": 1,
        "warning": NO_GUARANTEE,
        **evidence,
        "files": model_hashes(folder),
    }
    (folder / PERSONAL).write_text(json.dumps(document, indent=1))


def check_personal(folder: Path) -> None:
    """As `read_certificate`, for a personal model."""
    try:
        document = json.loads((folder / PERSONAL).read_bytes())
        if document["format_version"] > 1:
            raise InputError(f"The model's {PERSONAL} has a later format. Upgrade fedml-ops.")
        listed = dict(document["files"])
    except (OSError, ValueError, KeyError, TypeError):
        raise RefusedError(f"its {PERSONAL} is damaged") from None
    found = {name: digest for name, digest in model_hashes(folder).items() if name != PERSONAL}
    _require_unchanged(found, listed, PERSONAL)


def _require_unchanged(found: Mapping[str, str], listed: Mapping[str, str], list_name: str) -> None:
    for name in sorted(found.keys() | listed.keys()):
        if found.get(name) != listed.get(name):
            change = "removed" if name not in found else "changed" if name in listed else "added"
            raise RefusedError(f"its file {name} was {change} after {list_name} was written")


def staging(target: Path) -> "tempfile.TemporaryDirectory[str]":
    """A folder beside `target`, so that a model appears there whole or not at all."""
    with writing(target):
        if target.exists() and (target.is_file() or any(target.iterdir())):
            raise InputError(f"{target} already exists. Choose a new folder, or remove it.")
        target.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent)


def _files(folder: Path) -> dict[str, Path]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}
