"""A chat as files and clients give it, checked and in the one form that chat templates read."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

MOST_CHARACTERS = 1_000_000
"""Of one text, or of all in a chat."""

Message = dict[str, Any]
Note = Callable[[str], None]

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
}
_WEIGHTS = ("weight", "train", "training", "loss")
_REFUSED = ("reasoning_content", "reasoning", "thinking", "audio", "images", "refusal")
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", *_WEIGHTS}


class ChatError(ValueError):
    """The fault and its fix, with none of the content."""


class EmptyChatError(ChatError):
    """It lacks a text, so a file goes on without its row."""


class Chat(tuple[str, ...]):
    """As a tuple, the texts of its messages but for a reply at the end: a ledger knows it by them.

    A reply that is not to be learned has `weight: 0`.
    """

    messages: list[Message]
    tools: list[Any]

    def __new__(cls, messages: Sequence[Message], tools: Sequence[Any] = ()) -> "Chat":
        texts = list(map(text_of, messages))
        chat = super().__new__(cls, texts[:-1] if messages[-1]["role"] == "assistant" else texts)
        chat.messages, chat.tools = list(messages), list(tools)
        return chat

    def __reduce__(self) -> tuple[Any, ...]:
        return Chat, (self.messages, self.tools)

    @classmethod
    def of(cls, text: Sequence[str], reply: str | None = None) -> "Chat":
        """Plain texts end with the user's, and go back in turn. A spare first is the system's."""
        if isinstance(text, Chat):
            return text
        roles = ["system"] * (1 - len(text) % 2) + ["user", "assistant"] * len(text)
        turns = [*text, *([] if reply is None else [reply])]
        return cls([{"role": r, "content": turn} for r, turn in zip(roles, turns, strict=False)])

    @property
    def learned(self) -> list[int]:
        """The positions of the replies to learn."""
        replies = (at for at, m in enumerate(self.messages) if m["role"] == "assistant")
        return [at for at in replies if self.messages[at].get("weight", 1)]

    @property
    def question(self) -> "Chat":
        """Without the reply at its end, if it has one."""
        return self.before(len(self))

    def before(self, position: int) -> "Chat":
        return Chat(self.messages[:position], self.tools)


def text_of(message: Message) -> str:
    calls = (json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls", ()))
    return message["content"] or "\n".join(calls)


def read_chat(messages: Any, tools: Any, note: Note) -> Chat:
    """From OpenAI's messages or ShareGPT's. Several in a row from one role are one."""
    if not isinstance(messages, list) or not all(isinstance(m, Mapping) for m in messages):
        raise ChatError('write the messages as a list such as [{"role": "user", "content": "…"}].')
    read: list[Message] = []
    for number, given in enumerate(messages, 1):
        message, last = _message(given, number, note), read[-1] if read else {}
        if (role := message["role"]) == "system" and not message["content"]:
            continue
        if role == last.get("role") != "tool":
            _merge(last, message, number)
        elif role == "system" and last:
            raise ChatError(f"message {number} is out of turn. Put any system message first.")
        else:
            read.append(message)
    if not any(message["role"] == "user" for message in read):
        raise EmptyChatError("the chat has no message from the user. Add one.")
    chat = Chat(read, _tools(tools))
    require_short(json.dumps([chat.messages, chat.tools], ensure_ascii=False), "chat")
    return chat


def require_short(text: str, noun: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise ChatError(f"the {noun} has over {MOST_CHARACTERS:,} characters. Shorten it.")


def _message(given: Mapping[str, Any], number: int, note: Note) -> Message:
    # A table gives every message every key, with None or NaN where it has no value.
    given = {k: v for k, v in given.items() if v not in (None, "", [], {}) and v == v}
    speaker = str(given.get("role", given.get("from"))).strip().casefold()
    if (role := _ROLES.get(speaker)) is None:
        raise ChatError(f"give message {number} the role system, user, assistant or tool.")
    content = given.get("content", given.get("value", ""))
    calls = given.get("tool_calls", given.get("function_call"))
    if speaker == "function_call":
        content, calls = "", content
    if role == "tool" and isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role, "content": _content(content, number)}
    own = ("name", "tool_call_id") if role == "tool" else ()
    message |= {key: str(given[key]) for key in own if key in given}
    if calls and role != "assistant":
        raise ChatError(f"message {number} has tool_calls, which only the assistant can make.")
    if calls:
        message["tool_calls"] = _calls(calls, number)
    for key in sorted(given.keys() - _READ - {*own}):
        if key in _REFUSED:
            raise ChatError(
                f"message {number} has `{key}`, which is not supported. Move its text into the "
                "content, or remove it."
            )
        note(f"had the key {key[:40]!r} in a message, which the model does not see")
    if role == "user" and not text_of(message):
        raise EmptyChatError(f"message {number} has no content. Fill it in or remove it.")
    if role == "assistant":
        weight = next((given[key] for key in _WEIGHTS if key in given), 1)
        if weight not in (0, 1):
            raise ChatError(f"give message {number} a weight of 0 or 1.")
        message |= {} if weight and text_of(message) else {"weight": 0}
    return message


def _merge(first: Message, second: Message, number: int) -> None:
    if first.get("weight") != second.get("weight"):
        raise ChatError(f"messages {number - 1} and {number} are one reply. Give them one weight.")
    first["content"] = "\n\n".join(filter(None, (first["content"], second["content"])))
    if "tool_calls" in second:
        first["tool_calls"] = first.get("tool_calls", []) + second["tool_calls"]


def _content(content: Any, number: int) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str | int | float):
            kind = str(part.get("type", ""))[:40] if isinstance(part, Mapping) else ""
            named = f"a part of type {kind!r}" if kind else "content"
            raise ChatError(f"message {number} has {named} that is not text. Remove it.")
    return cleaned("\n".join(map(str, texts)))


def _calls(given: Any, number: int) -> list[Message]:
    """Templates read the arguments as an object, where OpenAI's API has them as JSON text."""
    calls = []
    for call in _listed(given):
        function = call.get("function", call) if isinstance(call, Mapping) else None
        function = function if isinstance(function, Mapping) else {}
        name, arguments = function.get("name"), from_json(function.get("arguments") or {})
        if not (name and isinstance(name, str) and isinstance(arguments, Mapping)):
            raise ChatError(
                f"give each tool call of message {number} a name, and a JSON object as arguments."
            )
        own = {"id": str(call["id"])} if call.get("id") else {}
        calls.append(own | {"type": "function", "function": {"name": name, "arguments": arguments}})
    return calls


def _tools(given: Any) -> list[Any]:
    tools = _listed(given) if given else []
    functions = [t.get("function", t) if isinstance(t, Mapping) else None for t in tools]
    if not all(isinstance(f, Mapping) and isinstance(f.get("name"), str) for f in functions):
        raise ChatError("write the tools as a list of functions, each with a name.")
    return [{"type": "function", "function": function} for function in functions]


def _listed(given: Any) -> list[Any]:
    return value if isinstance(value := from_json(given), list) else [value]


def from_json(value: Any) -> Any:
    """What a text spells, if that is a list or an object; anything else as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def cleaned(text: str, longest: int | None = None) -> str:
    cut = text.strip()[:longest]
    return cut.replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace").decode()
