"""Resolves a pipeline's `model` section against the encoder that it names."""

import re

from torch import nn

from fedml_ops.config.pipeline import ModelConfig
from fedml_ops.errors import InputError
from fedml_ops.model.architectures import OTHER_NAMES, ROLES
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.layers import outline
from fedml_ops.protocol.recipe import ModelSpec


def resolve_model(
    config: ModelConfig, backbone: Backbone, *, labels: tuple[str, ...], pairs: bool, rank: int
) -> ModelSpec:
    """Raises `InputError` for a module or layer that the encoder lacks or never uses."""
    spec = outline(config, backbone.name, backbone.depth, labels=labels, pairs=pairs, rank=rank)
    if config.long_text != "start" and not hasattr(backbone.tokenizer, "backend_tokenizer"):
        raise InputError(f"model.long_text: the tokenizer of {backbone.name!r} allows only start.")
    linears = _linear_modules(backbone)
    is_shared = len(set(linears.values())) < backbone.depth  # ALBERT runs one layer many times.
    adapted = [path for path, layer in linears.items() if is_shared or layer in spec.layers]
    return spec.model_copy(
        update={
            "revision": backbone.revision,
            "fingerprint": backbone.fingerprint,
            "max_length": min(config.max_length, backbone.window),
            "prompt": _prompt(config, backbone),
            "targets": _targets(config, backbone, adapted) if rank else (list(linears)[-1],),
            "new_modules": new_modules(backbone, spec.head),
            "config_sha256": backbone.config_sha256,
            "tokenizer_sha256": backbone.tokenizer_sha256,
        }
    )


def new_modules(backbone: Backbone, head: str) -> tuple[str, ...]:
    """Those with a weight that each load draws anew, and that PEFT would not keep by itself."""
    if head != "stock":
        return ()
    names = (name for name, _ in backbone.model.named_parameters() if name in backbone.untrained)
    paths = {name.rpartition(".")[0] for name in names}
    return tuple(sorted(path for path in paths if not re.search(r"(classifier|score)\b", path)))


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


def _targets(config: ModelConfig, backbone: Backbone, linears: list[str]) -> tuple[str, ...]:
    parts = backbone.architecture
    aliases = {role: (getattr(parts, role),) for role in ROLES} if parts else OTHER_NAMES

    def named(module: str) -> list[str]:
        names = aliases.get(module, (module,))
        return next(filter(None, ([p for p in linears if p.endswith(f".{n}")] for n in names)), [])

    for module in config.modules:
        if not named(module):
            names = sorted(filter(named, {path.rpartition(".")[2] for path in linears} | {*ROLES}))
            raise InputError(
                f"model.modules: the chosen layers of {backbone.name!r} have no linear module "
                f"{module!r}. Choose from {', '.join(names)}."
            )
    targets = {path for module in config.modules for path in named(module)}
    return tuple(path for path in linears if path in targets)
