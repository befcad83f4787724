"""Resolves a pipeline's `model` section against the model that it names."""

import re

from torch import nn

from fedml_ops.common.errors import InputError
from fedml_ops.config.pipeline import ModelConfig
from fedml_ops.model.architectures import DECODER_NAMES, OTHER_NAMES, ROLES
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.layers import outline
from fedml_ops.protocol.recipe import ChatFrames, Head, ModelSpec
from fedml_ops.serving.prompts import PROMPT_SHARE
from fedml_ops.serving.templates import MARK, render


def resolve_model(
    config: ModelConfig,
    backbone: Backbone,
    *,
    labels: tuple[str, ...],
    pairs: bool,
    task: str,
    head: Head,
) -> ModelSpec:
    """Raises `InputError` for a module or layer that the model lacks or never uses."""
    spec = outline(
        config, backbone.name, backbone.depth, labels=labels, pairs=pairs, task=task, head=head
    )
    if config.long_text != "start" and not hasattr(backbone.tokenizer, "backend_tokenizer"):
        raise InputError(
            f"The tokenizer of {backbone.name!r} gives no offsets, so it can read only the start "
            "of a text. Choose another model, or remove model.long_text."
        )
    linears = _linear_modules(backbone)
    is_shared = len(set(linears.values())) < backbone.depth  # ALBERT runs one layer many times.
    adapted = [path for path, layer in linears.items() if is_shared or layer in spec.layers]
    targets = _targets(config, backbone, adapted) if spec.rank else (list(linears)[-1],)
    spec = spec.model_copy(
        update={
            "revision": backbone.revision,
            "fingerprint": backbone.fingerprint,
            "max_length": min(config.max_length, backbone.window),
            "prompt": _prompt(config, backbone),
            "targets": targets,
            "new_modules": new_modules(backbone, spec.head),
            "config_sha256": backbone.config_sha256,
            "tokenizer_sha256": backbone.tokenizer_sha256,
        }
    )
    return _causal(spec, backbone) if spec.head == "causal" else spec


def _causal(spec: ModelSpec, backbone: Backbone) -> ModelSpec:
    around = backbone.chat_format
    ends = render(around.template, [{"role": "user", "content": MARK}], prompts=True).split(MARK)
    least = 2 * PROMPT_SHARE * max(len(backbone.tokenizer.tokenize(end)) for end in ends)
    if spec.max_length < min(least, backbone.window):
        raise InputError(
            f"model.max_length: the chat template of {backbone.name!r} is so long that a "
            f"prompt that is cut to fit {spec.max_length} tokens could lose part of it. Give at "
            f"least {least}."
        )
    transposed = not isinstance(backbone.linear_modules[spec.targets[0]], nn.Linear)
    return spec.model_copy(update={"chat_format": around, "transposed": transposed})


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
    paths = backbone.linear_modules
    found = {path: int(match[1]) for path in paths if (match := re.search(r"\.(\d+)\.", path))}
    if not found:
        raise InputError(f"model.name: {backbone.name!r} has no linear layers for LoRA to adapt.")
    return found


def _targets(config: ModelConfig, backbone: Backbone, linears: list[str]) -> tuple[str, ...]:
    parts = backbone.architecture
    aliases = {role: (getattr(parts, role),) for role in ROLES} if parts else OTHER_NAMES

    def named(module: str) -> list[str]:
        if backbone.model.can_generate():
            endings = tuple(f".{name}" for name in DECODER_NAMES.get(module, (module,)))
            return [path for path in linears if path.endswith(endings)]
        names = aliases.get(module, (module,))
        return next(filter(None, ([p for p in linears if p.endswith(f".{n}")] for n in names)), [])

    if backbone.model.can_generate() and set(config.modules) == set(ROLES):
        return tuple(linears)  # Whatever this family calls them.
    for module in config.modules:
        if not named(module):
            names = sorted(filter(named, {path.rpartition(".")[2] for path in linears} | {*ROLES}))
            raise InputError(
                f"model.modules: the chosen layers of {backbone.name!r} have no linear module "
                f"{module!r}. Choose from {', '.join(names)}."
            )
    targets = {path for module in config.modules for path in named(module)}
    return tuple(path for path in linears if path in targets)


def has_parts(backbone: Backbone, spec: ModelSpec) -> bool:
    """Whether the backbone has every module, layer and token that `spec` names."""
    is_causal = spec.head == "causal"
    return (
        set(spec.targets) <= backbone.linear_modules.keys()
        and (_has_format(backbone, spec) if is_causal else spec.chat_format is None)
        and spec.new_modules == new_modules(backbone, spec.head)
        and spec.max_length <= backbone.window
        and all(0 <= layer <= backbone.depth for layer in (*spec.pool_layers, *spec.layers))
    )


def _has_format(backbone: Backbone, spec: ModelSpec) -> bool:
    """A template is a program, so a site runs none but its own model's. Frames are only text."""
    if isinstance(spec.chat_format, ChatFrames):
        return spec.chat_format.end in backbone.tokenizer.get_vocab()
    return spec.chat_format == backbone.chat_format
