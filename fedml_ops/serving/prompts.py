"""From a prompt and its target to a causal model's tokens. Training uses it too.

A prompt is the turns of a chat, which end with the user's and go back in turn with the assistant's.
If their number is even, the first is the system's.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer

PROMPT_SHARE = 4
"""A prompt keeps at least one in this many of a record's tokens, however long the target."""
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Encoded(NamedTuple):
    prompt: list[int]
    target: list[int]
    """It has the end token unless it was cut, so that no model learns to stop halfway."""
    cuts_prompt: bool
    cuts_target: bool


class Prompter:
    """`chat_format` has the keys of `ChatFormat`."""

    def __init__(self, tokenizer_json: str, chat_format: Mapping[str, str], length: int) -> None:
        self.tokenizer, self.length = Tokenizer.from_str(tokenizer_json), length
        self._format = chat_format
        self.end: int = self.tokenizer.get_vocab()[chat_format["end"]]
        added = self.tokenizer.get_added_tokens_decoder().values()
        marks = {chat_format["end"], *(token.content for token in added if token.special)}
        self._marks = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))

    def text(self, turns: Sequence[str]) -> str:
        around, turns = self._format, list(map(self._as_text, turns))
        opening = around["opening"]
        if len(turns) % 2 == 0:
            opening = around["before_system"] + turns.pop(0) + around["after_system"]
        earlier = (
            user + around["before_earlier_reply"] + reply + around["after_earlier_reply"]
            for user, reply in zip(turns[:-1:2], turns[1::2], strict=True)
        )
        return opening + "".join(earlier) + turns[-1] + around["before_reply"]

    def prompt(self, turns: Sequence[str], reply_tokens: int = 0) -> list[int]:
        """Cut so that it leaves room for a reply, though never by more than its share."""
        room = self.length - min(reply_tokens, self.length // PROMPT_SHARE)
        return _without_middle(self._ids([self.text(turns)])[0], room)

    def encode(self, prompts: Sequence[Sequence[str]], targets: Sequence[str]) -> list[Encoded]:
        """A record that is too long loses its prompt's middle, and only then its target's end."""
        records = []
        pairs = self._ids(map(self.text, prompts)), self._ids(map(self._as_text, targets))
        for prompt, words in zip(*pairs, strict=True):
            target = [*words, self.end]
            room = max(self.length - len(target), self.length // PROMPT_SHARE)
            kept = _without_middle(prompt, room)
            left = self.length - len(kept)
            records.append(Encoded(kept, target[:left], len(prompt) > room, len(target) > left))
        return records

    def _ids(self, texts: Iterable[str]) -> list[list[int]]:
        return [e.ids for e in self.tokenizer.encode_batch(list(texts), add_special_tokens=False)]

    def _as_text(self, text: str) -> str:
        """A text that spells a special token must not end its turn."""
        return self._marks.sub(lambda mark: f"{mark[0][0]} {mark[0][1:]}", text)


def turns_of(messages: Any) -> list[str]:
    """The contents of a chat's `messages`. Several in a row from one role are one turn.

    The first turn is the system's or the user's, as their number says if the last is the user's.

    Raises:
        ValueError: With the fault and its fix, and none of the content.
    """
    if not isinstance(messages, list) or not all(isinstance(m, Mapping) for m in messages):
        raise ValueError('write the messages as a list such as [{"role": "user", "content": "…"}].')
    roles: list[str] = []
    turns: list[str] = []
    for number, message in enumerate(messages, 1):
        role = _ROLES.get(str(message.get("role")).strip().casefold())
        if role is None:
            raise ValueError(f"give message {number} the role system, user or assistant.")
        if not (content := _content(message.get("content"), number)) and role == "system":
            continue
        if not content:
            raise ValueError(f"message {number} has no content. Fill it in or remove it.")
        if roles[-1:] == [role]:
            turns[-1] += f"\n\n{content}"
        elif (role == "system" and roles) or (role == "assistant" and roles[-1:] != ["user"]):
            raise ValueError(
                f"message {number} is out of turn. Put any system message first, then the user's."
            )
        else:
            roles.append(role)
            turns.append(content)
    return turns


def last_role(messages: Sequence[Mapping[str, Any]]) -> str | None:
    return _ROLES.get(str(messages[-1].get("role")).strip().casefold()) if messages else None


def _content(content: Any, number: int) -> str:
    parts = content if isinstance(content, list) else [{"text": "" if content is None else content}]
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise ValueError(f"the content of message {number} is not text. Remove that part.")
    return cleaned("\n".join(map(str, texts)))


def cleaned(text: str, longest: int | None = None) -> str:
    cut = text.strip()[:longest]
    return cut.replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace").decode()


def _without_middle(ids: list[int], room: int) -> list[int]:
    """Instructions are at a prompt's ends, and so are the chat format's own tokens."""
    return ids if len(ids) <= room else ids[: room // 2] + ids[len(ids) - (room + 1) // 2 :]
