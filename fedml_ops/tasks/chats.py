"""Reads a chat's `messages`: its last is the target, and all before it the prompt."""

import json
from dataclasses import replace

from fedml_ops.serving.prompts import last_role, turns_of
from fedml_ops.tables.limits import MAX_TEXT_CHARACTERS
from fedml_ops.tables.records import Text
from fedml_ops.tables.source import Source

MESSAGES = "messages"


def chat_source(source: Source) -> Source:
    return replace(source, text=(), label=MESSAGES, holds_chats=True)


def chat_of(source: Source, number: int, cell: str) -> tuple[Text, str | None]:
    """The prompt, and the assistant's reply if the chat ends with one."""
    try:
        messages = json.loads(cell)
    except (ValueError, RecursionError):
        messages = None
    try:
        turns = turns_of(messages)
        if sum(map(len, turns)) > MAX_TEXT_CHARACTERS:
            raise ValueError(f"the chat has over {MAX_TEXT_CHARACTERS:,} characters. Shorten it.")
        if (role := last_role(messages)) not in ("user", "assistant"):
            raise ValueError("the chat has no message from the user. Add one, or remove the row.")
    except ValueError as error:
        raise source.error(str(error), number, MESSAGES) from None
    return (tuple(turns), None) if role == "user" else (tuple(turns[:-1]), turns[-1])
