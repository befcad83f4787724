"""Resolves a pipeline's `model` section against the model that it names."""

import json
import re
from datetime import date
from typing import Any

from torch import nn

from fedml_ops.common.errors import InputError, cause_of
from fedml_ops.config.pipeline import ModelConfig
from fedml_ops.model.architectures import DECODER_NAMES, OTHER_NAMES, ROLES
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.layers import outline
from fedml_ops.protocol.recipe import ChatFormat, Head, ModelSpec
from fedml_ops.serving.prompts import PROMPT_SHARE

_TURN = "TurnOfTheChat"
_DAY = date(2024, 7, 26)
"""For templates that tell the date, so that a model's format is the same tomorrow."""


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
        raise InputError(f"model.long_text: the tokenizer of {backbone.name!r} allows only start.")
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
    around = chat_format(backbone.tokenizer, backbone.name)
    ends = (around.opening, around.before_reply)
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
        and spec.chat_format == (chat_format(backbone.tokenizer, spec.name) if is_causal else None)
        and spec.new_modules == new_modules(backbone, spec.head)
        and spec.max_length <= backbone.window
        and all(0 <= layer <= backbone.depth for layer in (*spec.pool_layers, *spec.layers))
    )


def chat_format(tokenizer: Any, name: str) -> ChatFormat:
    """Without a template, a line break follows each turn.

    A template is a program. Kept as the strings that it puts around the turns, it is signed with
    the adapter, needs no template engine in serving, and cannot fail on a site's records.

    Raises:
        InputError: The tokenizer cannot mark the end of a text, or its template cannot be used.
    """
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token is None:
        raise InputError(
            f"model.name: {name!r} needs a tokenizer.json and an end-of-text token to generate. "
            "Choose another model."
        )
    if not tokenizer.chat_template:
        start = tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""
        return ChatFormat(opening=start, before_system=start, end=tokenizer.eos_token)
    try:
        opening, before_reply = _around(tokenizer, "user")
        _, *earlier, _ = _around(tokenizer, "user", "assistant", "user")
        ending = _around(tokenizer, "user", "assistant")[-1]
        before_earlier_reply, after_earlier_reply = earlier
    except Exception as error:  # A template may raise anything.
        raise InputError(
            f"model.name: the chat template of {name!r} fails on a plain chat ({cause_of(error)}). "
            "Choose another model, or remove the template from a copy of this one."
        ) from error
    try:
        before_system, after_system, _ = _around(tokenizer, "system", "user")
    except Exception:  # Some templates have no system role.
        before_system, after_system = opening, "\n\n"
    marks = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    return ChatFormat(
        opening=opening,
        before_system=before_system,
        after_system=after_system,
        before_earlier_reply=before_earlier_reply,
        after_earlier_reply=after_earlier_reply,
        before_reply=before_reply,
        end=next((t for t in tokenizer.tokenize(ending) if t in marks), tokenizer.eos_token),
    )


def chat_template(around: ChatFormat) -> str:
    """A template that prompts as `Prompter` does."""
    names = "".join(f"{{% set {k} = {json.dumps(v, ensure_ascii=False)} %}}" for k, v in around)
    return names + (
        "{% for m in messages %}"
        "{% if m.role == 'system' %}{{ before_system + m.content + after_system }}"
        "{% elif m.role == 'assistant' %}{{ m.content + after_earlier_reply }}"
        "{% else %}{{ opening if loop.first else '' }}{{ m.content }}"
        "{{ before_reply if loop.last else before_earlier_reply }}"
        "{% endif %}{% endfor %}"
    )


def _around(tokenizer: Any, *roles: str) -> list[str]:
    text = tokenizer.apply_chat_template(
        [{"role": role, "content": _TURN} for role in roles],
        tokenize=False,
        add_generation_prompt=roles[-1] == "user",
        strftime_now=_DAY.strftime,
        enable_thinking=False,
    )
    return text.split(_TURN)
