"""The adapter folder: a standard PEFT adapter, the centred head, and how to apply them."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fedml_ops.common.errors import RefusedError
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.recipe import ModelSpec

FORMAT_VERSION = 4
_SINCE_FORMAT_2 = {"new_modules", "config_sha256", "tokenizer_sha256"}
_CAUSAL = {"chat_format", "transposed"}

PERSONAL = "personal.json"
"""The file that marks the folder of a personal model."""
NO_GUARANTEE = (
    "This is a personal model, with no privacy guarantee. It was tuned on one site's records "
    "without noise, and can reveal them. Keep it as private as those records."
)


def is_personal(path: Path | str) -> bool:
    """Whether it is the folder of a personal model, or the adapter in one."""
    folder = Path(path).expanduser().absolute()
    is_inside = folder.match("data/classifier/adapter")
    return ((folder.parents[2] if is_inside else folder) / PERSONAL).is_file()


def refuse_personal(path: Path | str) -> None:
    if is_personal(path):
        raise RefusedError(
            f"{path} is a personal model. It has no privacy guarantee, so only `predict` and "
            "`serve` take it. Name the federated model that it came from."
        )


def lora_settings(spec: ModelSpec) -> dict[str, Any]:
    """The adapter's PEFT config. At rank 0 it describes rank 1, whose B stays zero."""
    return {
        "r": max(spec.rank, 1),
        "lora_alpha": spec.alpha,
        "lora_dropout": spec.dropout,
        "target_modules": list(spec.targets),
        "task_type": {"stock": "SEQ_CLS", "causal": "CAUSAL_LM"}.get(spec.head),
        "revision": spec.revision,
        **({"modules_to_save": list(spec.new_modules)} if spec.new_modules else {}),
        **({"fan_in_fan_out": True} if spec.transposed else {}),
    }


def adapter_files(spec: ModelSpec, weights: Weights) -> dict[str, bytes]:
    """The folder's files by name. The same weights give the same bytes on every machine."""
    from fedml_ops.model import head  # It imports torch, which checking a digest must not need.

    config = {"peft_type": "LORA", "base_model_name_or_path": spec.name} | lora_settings(spec)
    for_peft = {name: w for name, w in weights.items() if name not in (head.WEIGHT, head.CENTRE)}
    files = {
        "adapter_config.json": _json(config),
        "adapter_model.safetensors": safetensors.numpy.save(for_peft, {"format": "pt"}),
        "classifier.json": _json(_description(spec)),
    }
    if spec.head == "centred":
        files["head.safetensors"] = safetensors.numpy.save(
            {
                "centre": weights[head.CENTRE],
                "weight": np.ascontiguousarray(weights[head.WEIGHT][:, :-1]),
                "bias": weights[head.WEIGHT][:, -1] * np.float32(head.BIAS_INPUT),
            }
        )
    return files


def adapter_weights(files: Mapping[str, bytes]) -> Weights:
    """What `adapter_files` wrote."""
    from fedml_ops.model import head

    weights = safetensors.numpy.load(files["adapter_model.safetensors"])
    if "head.safetensors" in files:
        own = safetensors.numpy.load(files["head.safetensors"])
        bias = own["bias"] / np.float32(head.BIAS_INPUT)
        weights |= {head.CENTRE: own["centre"], head.WEIGHT: np.c_[own["weight"], bias]}
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def spec_of(files: Mapping[str, bytes]) -> ModelSpec:
    document = json.loads(files["classifier.json"])
    if document.pop("format_version") not in range(1, FORMAT_VERSION + 1):
        raise RefusedError("its classifier.json has a later format; upgrade fedml-ops")
    return ModelSpec.model_validate(document)


def adapter_digest(files: Mapping[str, bytes]) -> str:
    """The SHA-256 of what `sha256sum *` prints in the folder."""
    lines = (f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _description(spec: ModelSpec) -> dict[str, Any]:
    """In the earliest format that can hold it, since sites of earlier runs signed those bytes."""
    if spec.config_sha256 is None:
        return {"format_version": 1} | spec.model_dump(exclude={*_SINCE_FORMAT_2, *_CAUSAL, "task"})
    if "task" not in spec.model_dump(exclude_defaults=True):
        return {"format_version": 2} | spec.model_dump(exclude={*_CAUSAL, "task"})
    version = FORMAT_VERSION if spec.tags_words or (spec.chat_format and not spec.has_frames) else 3
    return {"format_version": version} | spec.model_dump(
        exclude=None if spec.chat_format else _CAUSAL
    )


def _json(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()


def trained_parts(spec: ModelSpec) -> str:
    """In words."""
    if not spec.rank:
        return "the head alone"
    return f"LoRA rank {spec.rank}" + ("" if spec.head == "causal" else " and the head")
