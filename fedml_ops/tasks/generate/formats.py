"""The shapes in which people keep chats and instructions."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from fedml_ops.serving.chats import Chat, ChatError, Note, from_json, read_chat, text_of
from fedml_ops.tasks.base import RecordFormat

_UNSUPPORTED = ("documents", "chat_template_kwargs", "images", "videos", "audios")
_BESIDE = ("system", "tools", "functions", *_UNSUPPORTED)


def joined(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map(str.strip, parts)))


def example(chat: Chat, note: Note) -> tuple[tuple[str, ...], str] | None:
    """Its prompt and its last reply. A lone exchange is kept as two columns would give it."""
    replies = [at for at, message in enumerate(chat.messages) if message["role"] == "assistant"]
    asked = next(at for at, message in enumerate(chat.messages) if message["role"] == "user")
    if not chat.learned or chat.learned[-1] < asked:
        note("left out, with no reply to learn: it is missing, empty or has a weight of 0")
        return None
    if not all(text_of(chat.messages[at]) for at in replies):
        note("had an empty reply, which is not learned")
    if chat.messages[replies[-1] + 1 :]:
        note("had messages after the last reply, from which nothing is learned")
    chat = chat.before(replies[-1] + 1)
    is_plain = len(chat) == 1 and not chat.tools and "tool_calls" not in chat.messages[-1]
    return tuple(chat) if is_plain else chat, text_of(chat.messages[-1])


def shown(chat: Chat) -> tuple[str, ...]:
    return tuple(
        f"{m['role']}{' (not learned)' if 'weight' in m else ''}: {text_of(m)}"
        for m in chat.messages
    )


def _chat(messages: Any, cells: Mapping[str, str], note: Note) -> Chat:
    for column in _UNSUPPORTED:
        if from_json(cells.get(column, "").strip()):
            raise ChatError(
                f"`{column}` is not supported. Put its text in a message, or remove it."
            )
    if isinstance(messages, list) and (system := cells.get("system")):
        messages = [{"role": "system", "content": system}, *messages]
    return read_chat(messages, cells.get("tools") or cells.get("functions"), note)


def _whole(column: str, cells: Mapping[str, str], note: Note) -> Chat:
    return _chat(from_json(cells[column].strip() or []), cells, note)


def _turns(cell: str, role: str) -> list[Any]:
    """TRL has a text, or else a list of messages."""
    listed = from_json(cell)
    if (
        isinstance(listed, list)
        and listed
        and all(isinstance(m, dict) and "role" in m for m in listed)
    ):
        return listed
    return [{"role": role, "content": cell}]


def _completion(cells: Mapping[str, str], note: Note) -> Chat:
    """Replies within the prompt are not learned."""
    prompt = _turns(cells["prompt"], "user")
    messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in prompt]
    if "completion" in cells:
        messages += _turns(cells["completion"], "assistant")
    return _chat(messages, cells, note)


def _instruction(cells: Mapping[str, str], note: Note) -> Chat:
    history = from_json(cells.get("history", "").strip() or [])
    if not isinstance(history, list) or not all(
        isinstance(x, list) and len(x) == 2 for x in history
    ):
        raise ChatError('write the history as pairs, such as [["question", "reply"]].')
    turns = [turn for pair in history for turn in pair]
    turns.append(joined((cells["instruction"], cells.get("input", ""))))
    turns += [cells["output"]] if "output" in cells else []
    messages = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(turns)]
    return _chat(messages, cells, note)


FORMATS = (
    RecordFormat("messages", None, _BESIDE, partial(_whole, "messages")),
    RecordFormat("conversations", None, _BESIDE, partial(_whole, "conversations")),
    RecordFormat("prompt", "completion", _BESIDE, _completion),
    RecordFormat("instruction", "output", ("input", "history", *_BESIDE), _instruction),
)
"""OpenAI's, ShareGPT's, TRL's and Alpaca's."""
