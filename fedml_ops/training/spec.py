"""Resolves a pipeline's `model` section against the encoder that it names."""

import re

from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as PEFT_QUERY_AND_VALUE
from torch import nn

from fedml_ops.errors import InputError
from fedml_ops.schema.pipeline import ModelConfig
from fedml_ops.schema.recipe import ModelSpec
from fedml_ops.training.architectures import ROLES
from fedml_ops.training.backbone import Backbone
from fedml_ops.training.layers import outline


def resolve_model(
    config: ModelConfig, backbone: Backbone, *, labels: tuple[str, ...], pairs: bool, rank: int
) -> ModelSpec:
    """Raises `InputError` for a module or layer that the encoder lacks or never uses."""
    spec = outline(config, backbone.name, backbone.depth, labels=labels, pairs=pairs, rank=rank)
    if config.long_text != "start" and not hasattr(backbone.tokenizer, "backend_tokenizer"):
        raise InputError(f"model.long_text: the tokenizer of {backbone.name!r} allows only start.")
    linears = _linear_modules(backbone)
    adapted = {path: layer for path, layer in linears.items() if layer in spec.layers}
    return spec.model_copy(
        update={
            "revision": backbone.revision,
            "fingerprint": backbone.fingerprint,
            "max_length": min(config.max_length, backbone.window),
            "prompt": _prompt(config, backbone),
            "targets": _targets(config, backbone, adapted) if rank else (list(linears)[-1],),
        }
    )


def _prompt(config: ModelConfig, backbone: Backbone) -> str | None:
    if config.prompt is None:
        return None
    if backbone.tokenizer.mask_token is None:
        raise InputError(f"model.prompt: {backbone.name!r} has no mask token. Remove the prompt.")
    prompt = config.prompt.replace("{mask}", backbone.tokenizer.mask_token)
    if len(backbone.tokenizer.tokenize(prompt)) > min(config.max_length, backbone.window) / 2:
        raise InputError("model.prompt takes over half of model.max_length. Shorten it.")
    return prompt


def _linear_modules(backbone: Backbone) -> dict[str, int]:
    """The layer of each linear module, by its path."""
    modules = backbone.model.base_model.named_modules()
    paths = [path for path, module in modules if isinstance(module, nn.Linear)]
    found = {path: int(match[1]) for path in paths if (match := re.search(r"\.(\d+)\.", path))}
    if not found:
        raise InputError(f"model.name: {backbone.name!r} has no linear layers for LoRA to adapt.")
    return found


def _targets(config: ModelConfig, backbone: Backbone, linears: dict[str, int]) -> tuple[str, ...]:
    if parts := backbone.architecture:
        aliases = {role: getattr(parts, role) for role in ROLES}
    else:
        usual = PEFT_QUERY_AND_VALUE.get(backbone.model.config.model_type, ("q", "v"))
        aliases = {"query": usual[0], "value": usual[-1]}
    targets: set[str] = set()
    for module in config.modules:
        found = {path for path in linears if path.endswith(f".{aliases.get(module, module)}")}
        if not found:
            names = sorted({path.rpartition(".")[2] for path in linears} | set(aliases))
            raise InputError(
                f"model.modules: the chosen layers of {backbone.name!r} have no linear module "
                f"{module!r}. Choose from {', '.join(names)}."
            )
        targets |= found
    return tuple(path for path in linears if path in targets)
