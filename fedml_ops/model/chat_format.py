"""Makes a tokenizer's chat template give the same prompt on any day, in any program."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from typing import Any

import transformers

from fedml_ops.common.errors import InputError, cause_of
from fedml_ops.config.settings import moved
from fedml_ops.model.costs import model_file
from fedml_ops.protocol.recipe import ChatFormat
from fedml_ops.serving.chats import ChatError
from fedml_ops.serving.decoding import Decoding
from fedml_ops.serving.networks import TOKENIZER, from_hub
from fedml_ops.serving.prompts import Prompter
from fedml_ops.serving.spans import plain
from fedml_ops.serving.templates import MARK, literal, render

_DAY = date(2024, 7, 26)
_USER, _REPLY = {"role": "user", "content": "Hello."}, {"role": "assistant", "content": MARK}
_PLAIN = (
    "{% for m in messages if m.role != 'tool' %}"
    "{{ m.content + (eos_token if m.role == 'assistant' else '') + '\\n' }}{% endfor %}"
)
"""For a model that has no template."""
_SYSTEM_AS_USER = (
    "{% if messages[0].role == 'system' %}{% set messages = [{'role': 'user', 'content': "
    "messages[0].content + '\\n\\n' + messages[1].content}] + messages[2:] %}{% endif %}\n"
)


def chat_format(tokenizer: Any, name: str, revision: str | None) -> ChatFormat:
    """Raises `InputError` if the tokenizer cannot end a text, or its template cannot be used."""
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token is None:
        raise InputError(
            f"model.name: {name!r} needs a tokenizer.json and an end-of-text token to generate. "
            "Choose another model."
        )
    try:
        source, gap = _up_to_the_reply(_with_system(_pinned(tokenizer)))
        closing, ends = _ending(source, tokenizer, _own_ends(tokenizer, name, revision))
    except ValueError as error:
        raise InputError(
            f"model.name: {name!r} cannot read a plain chat: {error} Choose another model, or "
            "remove the template from a copy of this one."
        ) from error
    return ChatFormat(template=source, gap=gap, closing=closing, ends=ends)


def prompter_without_model(name: str, revision: str | None, length: int) -> Prompter:
    load = partial(transformers.AutoTokenizer.from_pretrained, trust_remote_code=False)
    for file in ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"):
        with suppress(Exception):  # A download without them would load too. A model may lack some.
            model_file(moved(name), file, revision)
    try:
        tokenizer = from_hub(moved(name), revision, load)
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: cannot load {name!r} ({cause_of(error)}).") from error
    found = chat_format(tokenizer, name, revision)
    return Prompter(plain(tokenizer.backend_tokenizer).to_str(), dict(found), length)


def chat_files(prompter: Prompter, beams: int = 1) -> dict[str, bytes]:
    """With these, `transformers` prompts and stops the model as in training."""
    end = prompter.template.ends[0]
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end, "pad_token": end}
    decoding = Decoding(prompter.length, beams).settings(prompter.ends)
    texts = {
        "chat_template.jinja": prompter.template.source,
        TOKENIZER: prompter.tokenizer_json,
        "tokenizer_config.json": json.dumps(tokenizer, indent=2),
        "generation_config.json": json.dumps(decoding, indent=2),
    }
    return {name: text.encode() for name, text in texts.items()}


def _pinned(tokenizer: Any) -> str:
    """With its special tokens and the date written in, and with thinking off."""
    has_start = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    plain = "{{ bos_token }}" * has_start + _PLAIN
    source = tokenizer.get_chat_template() if tokenizer.chat_template else plain
    dated = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    source = re.sub(dated, lambda call: literal(_DAY.strftime(call[2])), source)
    if "strftime_now(" in source:
        raise ChatError("its template computes the format of a date.")
    tokens = sorted(tokenizer.special_tokens_map.items())
    values = {key: literal(token) for key, token in tokens if isinstance(token, str)}
    pins = (values | {"enable_thinking": "false"}).items()
    return "".join(f"{{% set {k} = {value} %}}\n" for k, value in pins if k in source) + source


def _with_system(source: str) -> str:
    """Where it has no place for a system message, that begins the user's first."""
    with suppress(ChatError):
        if MARK in render(source, [{"role": "system", "content": MARK}, _USER], prompts=True):
            return source
    return _SYSTEM_AS_USER + source


def _up_to_the_reply(source: str) -> tuple[str, str]:
    """A template whose prompt ends where the reply begins, but for the white space that follows."""
    prompt = render(source, [_USER], prompts=True)
    before, reply, _ = render(source, [_USER, _REPLY], prompts=False).partition(MARK)
    if not (reply and _USER["content"] in prompt):
        raise ChatError("its template leaves out the messages' text.")
    lead = before[len(prompt) :] if before.startswith(prompt) else ""
    if (prompt + lead).rstrip().endswith("<think>"):
        lead += "\n</think>\n\n"
    if not lead.strip():
        return source, lead
    ending = f"{{{{ {literal(lead.rstrip(' '))} if add_generation_prompt else '' }}}}"
    return source.removesuffix("\n") + ending, lead[len(lead.rstrip(" ")) :]


def _ending(source: str, tokenizer: Any, own: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """A base model has not learned its template's end token, and LoRA could not teach it."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    marks = re.compile("|".join(map(re.escape, sorted({*special, *own}, key=len, reverse=True))))
    after = render(source, [_USER, _REPLY], prompts=False).partition(MARK)[2]
    if not marks.search(after):  # The next turn's first token ends it.
        after = render(source, [_USER, _REPLY, _USER], prompts=True).partition(MARK)[2]
        after = after.partition(_USER["content"])[0]
    found = list(marks.finditer(after))
    end = next((mark for mark in found if mark[0] in own), None)
    closing, first = (after[: end.end()], end[0]) if end else (own[0], own[0])
    return closing, (first, *(mark for mark in own if mark != first), *(m[0] for m in found[:1]))


def _own_ends(tokenizer: Any, name: str, revision: str | None) -> list[str]:
    """Those at which its makers stop the model."""
    ids: Any = None
    for file in ("generation_config.json", "config.json"):
        with suppress(Exception):  # It lacks the file, which a hub that is away cannot confirm.
            settings = json.loads(model_file(moved(name), file, revision).read_bytes())
            ids = settings.get("eos_token_id") if ids is None else ids
    listed = [ids] if isinstance(ids, int) else ids or []
    added = tokenizer.added_tokens_decoder
    return [added[id].content for id in listed if id in added] or [tokenizer.eos_token]
