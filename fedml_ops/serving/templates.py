"""Runs a chat template, and finds out what it has a place for."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

from .chats import Chat, ChatError, Message

MARK = "TurnOfTheChat7f3a"
"""A word that no template changes, and no record has."""

_USER = {"role": "user", "content": "Hello."}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "find", "arguments": {"x": 1}}}
_RESULT = {"role": "tool", "name": "find", "tool_call_id": _CALL["id"], "content": MARK}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "It."}}}
_TOOL = {"name": "find", "description": MARK, "parameters": _PARAMETERS}


def render(source: str, messages: Sequence[Message], tools: Any = None, *, prompts: bool) -> str:
    """As `apply_chat_template` does, in its sandbox."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        (text,), _ = render_jinja_template(
            [messages], tools=tools or None, chat_template=source, add_generation_prompt=prompts
        )
    except Exception as error:  # A template may raise anything.
        raise ChatError(f"the model's chat template fails on it ({str(error)[:200]}).") from error
    return str(text)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Template:
    """`chat_format` has the keys of `ChatFormat`, or those of `ChatFrames`."""

    def __init__(self, chat_format: Mapping[str, Any]) -> None:
        if "template" not in chat_format:
            chat_format = _from_frames(chat_format)
        self.source: str = chat_format["template"]
        self.ends: Sequence[str] = chat_format["ends"]
        self._gap, self._closing = chat_format["gap"], chat_format["closing"]

    def prompt(self, chat: Chat) -> str:
        self._require_places(chat)
        return render(self.source, chat.messages, chat.tools, prompts=True)

    def reply(self, chat: Chat, position: int) -> str:
        """What follows the prompt for that message, up to its end token."""
        message = chat.messages[position]
        if "tool_calls" not in message:
            return str(self._gap + message["content"] + self._closing)
        self._require_places(chat.before(position + 1))
        return self._calling(chat, position)

    def written(self, chat: Chat, position: int) -> str:
        """That reply as a model would write it."""
        message = chat.messages[position]
        is_plain = "tool_calls" not in message
        return (
            message["content"]
            if is_plain
            else self._without_end(self.reply(chat, position)).strip()
        )

    def spans(self, chat: Chat, prompt: str) -> Iterator[tuple[int, int]]:
        """Where `prompt`, which is that of `chat`, has the replies to learn."""
        if not chat.learned:
            return
        marked = list(chat.messages)
        for at in chat.learned:  # A template may leave out the content of a call.
            at -= "tool_calls" in marked[at]
            marked[at] = marked[at] | {"content": marked[at]["content"] + MARK}
        *parts, last = render(self.source, marked, chat.tools, prompts=True).split(MARK)
        if len(parts) != len(chat.learned) or "".join(parts) + last != prompt:
            raise ChatError(_MOVED)
        mark = 0
        for at, part in zip(chat.learned, parts, strict=True):
            message, mark = chat.messages[at], mark + len(part)
            if "tool_calls" in message:
                calls = self.written(chat, at)
                if (start := prompt.find(calls, mark)) < 0:
                    raise ChatError(_MOVED)
                end = start + len(calls)
            else:  # A template may leave out the thoughts that an earlier reply begins with.
                start, end = mark - _in_common(message["content"][::-1], part[::-1]), mark
            closing = (c for c in (self._closing, self.ends[0]) if prompt.startswith(c, end))
            yield start, end + len(next(closing, ""))

    def calls_in(self, reply: str) -> tuple[str, list[Message]]:
        """The text before the tool calls that a model wrote, and their functions."""
        if self._call_opening is None:
            raise ChatError(
                "tools: this model's chat template has no tool calls in JSON. Leave them out."
            )
        start, calls = _json_calls(reply)
        return reply[:start].rstrip().removesuffix(self._call_opening).rstrip(), calls

    def _calling(self, chat: Chat, position: int) -> str:
        before, message = chat.messages[:position], chat.messages[position]
        plain, whole = (
            render(self.source, [*before, reply], chat.tools, prompts=False)
            for reply in ({"role": "assistant", "content": MARK}, message)
        )
        head = plain.partition(MARK)[0].removesuffix(self._gap)
        if not whole.startswith(head.rstrip()):
            raise ChatError(_no_place("tool calls"))
        reply = whole[_in_common(head, whole) :]
        body = self._without_end(reply)
        end = next((end for end in self.ends[:-1] if reply.startswith(end, len(body))), None)
        return body + (end or self.ends[0])

    def _without_end(self, reply: str) -> str:
        return re.split("|".join(map(re.escape, self.ends)), reply, maxsplit=1)[0]

    def _require_places(self, chat: Chat) -> None:
        calling = [message for message in chat.messages if "tool_calls" in message]
        used = {
            "tool calls": calling,
            "tools": chat.tools,
            "a tool's result": any(message["role"] == "tool" for message in chat.messages),
            "text beside a tool call": any(message["content"] for message in calling),
            "several tool calls at once": any(message["tool_calls"][1:] for message in calling),
        }
        for part, is_used in used.items():
            if is_used and part in self._lacking:
                raise ChatError(_no_place(part))

    @cached_property
    def _lacking(self) -> set[str]:
        """What it would fail on, or leave out in silence."""
        marked = _CALL | {"function": {"name": "find", "arguments": {"x": MARK}}}
        tool = {"type": "function", "function": _TOOL}
        trials: dict[str, Callable[[], str]] = {
            "tool calls": lambda: self._trial_call("", marked),
            "tools": lambda: render(self.source, [_USER], [tool], prompts=True),
            "a tool's result": lambda: render(
                self.source, [_USER, _calling("", _CALL), _RESULT], prompts=True
            ),
            "text beside a tool call": lambda: self._trial_call(MARK, _CALL),
            "several tool calls at once": lambda: self._trial_call("", _CALL, marked),
        }
        lacking = set(trials)
        for part, trial in trials.items():
            with suppress(ChatError):
                lacking -= {part} if MARK in trial() else set()
        return lacking

    @cached_property
    def _call_opening(self) -> str | None:
        """What stands before a call's JSON. None if the calls are not JSON."""
        with suppress(ChatError):
            start, calls = _json_calls(reply := self._trial_call("", _CALL))
            if calls == [_CALL["function"]]:
                return reply[:start].strip()
        return None

    def _trial_call(self, content: str, *calls: Message) -> str:
        return self._calling(Chat([_USER, _calling(content, *calls)]), 1)


_MOVED = (
    "the model's chat template leaves out or rewrites one of its earlier replies. Give that a "
    "weight of 0, or choose another model."
)


def _no_place(part: str) -> str:
    return (
        f"the model's chat template has no place for {part}. Remove that from the chat, or choose "
        "a model that uses tools, such as Qwen2.5."
    )


def _calling(content: str, *calls: Message) -> Message:
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def _in_common(one: str, other: str) -> int:
    """How many characters both begin with."""
    return sum(takewhile(bool, map(str.__eq__, one, other)))


def _json_calls(reply: str) -> tuple[int | None, list[Message]]:
    """Where the first begins, and the functions."""
    first, calls, end = None, [], 0
    for match in re.finditer(r'\{\s*"(name|arguments|parameters)"', reply):
        with suppress(ValueError, RecursionError):
            if match.start() >= end:
                call, end = json.JSONDecoder().raw_decode(reply, match.start())
                arguments = call.get("arguments", call.get("parameters"))
                if isinstance(call.get("name"), str) and isinstance(arguments, dict):
                    first = match.start() if first is None else first
                    calls.append({"name": call["name"], "arguments": arguments})
    return first, calls


def _from_frames(frames: Mapping[str, str]) -> dict[str, Any]:
    names = "".join(f"{{% set {name} = {literal(text)} %}}" for name, text in frames.items())
    template = names + (
        "{% for m in messages %}"
        "{% if m.role == 'system' %}{{ before_system + m.content + after_system }}"
        "{% elif m.role == 'assistant' %}{{ m.content + after_earlier_reply }}"
        "{% elif m.role == 'user' %}{{ opening if loop.first else '' }}{{ m.content }}"
        "{{ before_reply if loop.last else before_earlier_reply }}"
        "{% endif %}{% endfor %}"
    )
    return {"template": template, "ends": [frames["end"]], "gap": "", "closing": frames["end"]}
