"""Reads a tokenizer's chat template once, as the fixed strings that it puts around the turns.

A template is a program. Kept as strings, it is signed with the adapter, needs no template engine
where the model is served, and cannot fail on one of a site's records.
"""

import json
from datetime import date
from typing import Any

from fedml_ops.errors import InputError, cause_of
from fedml_ops.protocol.recipe import ChatFormat

_TURN = "TurnOfTheChat"
_DAY = date(2024, 7, 26)
"""For templates that tell the date, so that a model's format is the same tomorrow."""


def chat_format(tokenizer: Any, name: str) -> ChatFormat:
    """Without a template, a line break follows each turn.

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
