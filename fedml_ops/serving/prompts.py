"""From a chat to a causal model's tokens. Training uses it too."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tokenizers import Encoding, Tokenizer

from .chats import Chat
from .templates import Template

PROMPT_SHARE = 4
"""A prompt keeps at least one in this many of a record's tokens, however long the target."""

Item = TypeVar("Item")


class Encoded(NamedTuple):
    prompt: list[int]
    target: list[int]
    """The last reply. If it was cut it has no end token, so no model learns to stop halfway."""
    is_learned: list[bool]
    """For each token of both, since the prompt may hold earlier replies."""
    cuts_prompt: bool
    cuts_target: bool


class Prompter:
    """A prompt is a `Chat`, or plain texts as `Chat.of` reads them."""

    def __init__(self, tokenizer_json: str, chat_format: Mapping[str, Any], length: int) -> None:
        self.tokenizer, self.length = Tokenizer.from_str(tokenizer_json), length
        self.tokenizer_json, self.template = tokenizer_json, Template(chat_format)
        self.ends = [self._encoded([end])[0].ids[-1] for end in dict.fromkeys(self.template.ends)]
        added = self.tokenizer.get_added_tokens_decoder().values()
        marks = {*self.template.ends, *(token.content for token in added if token.special)}
        self._marks = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))

    def whole(self, prompts: Iterable[Sequence[str]]) -> list[list[int]]:
        texts = (self.template.prompt(self._chat(prompt).question) for prompt in prompts)
        return [encoding.ids for encoding in self._encoded(texts)]

    def prompt(self, prompt: Sequence[str]) -> list[int]:
        return without_middle(self.whole([prompt])[0], self.length)

    def encode(self, prompts: Sequence[Sequence[str]], targets: Sequence[str]) -> list[Encoded]:
        """A record that is too long loses its prompt's middle, and only then its target's end.

        Raises:
            ChatError: The template cannot hold one of the records.
        """
        chats = list(map(self._chat, prompts, targets))
        asked = [chat.before(chat.learned[-1]) for chat in chats]
        texts = list(map(self.template.prompt, asked))
        replies = [self.template.reply(chat, chat.learned[-1]) for chat in chats]
        both = self._encoded(texts), self._encoded(map(str.__add__, texts, replies))
        records = []
        for chat, text, reply, alone, joined in zip(asked, texts, replies, *both, strict=True):
            prompt, target = alone.ids, joined.ids[len(alone) :]
            if joined.ids[: len(prompt)] != prompt:  # A token spans the two; none can when served.
                target = self._encoded([reply])[0].ids
            records.append(self._fitted(prompt, target, self._earlier(chat, text, alone)))
        return records

    def _earlier(self, chat: Chat, text: str, encoding: Encoding) -> list[bool]:
        """The tokens that overlap a reply. Nothing predicts the first."""
        is_learned = [False] * len(encoding)
        if spans := list(self.template.spans(chat, text)):
            firsts = [first for first, _ in encoding.offsets]
            lasts = [max(last, first + 1) for first, last in encoding.offsets]
            for start, end in spans:
                for at in range(max(1, bisect_right(lasts, start)), bisect_left(firsts, end)):
                    is_learned[at] = True
        return is_learned

    def _fitted(self, prompt: list[int], target: list[int], earlier: list[bool]) -> Encoded:
        room = max(self.length - len(target), self.length // PROMPT_SHARE)
        kept = without_middle(prompt, room)
        left = target[: self.length - len(kept)]
        is_learned = without_middle(earlier, room) + [True] * len(left)
        return Encoded(kept, left, is_learned, len(kept) < len(prompt), len(left) < len(target))

    def _encoded(self, texts: Iterable[str]) -> list[Encoding]:
        return list(self.tokenizer.encode_batch(list(texts), add_special_tokens=False))

    def _chat(self, prompt: Sequence[str], target: str | None = None) -> Chat:
        chat = Chat.of(prompt, target)
        return Chat(self._as_text(chat.messages), self._as_text(chat.tools))

    def _as_text(self, value: Any) -> Any:
        """A text that spells a special token must not end its turn."""
        if isinstance(value, str):
            text = value.encode(errors="replace").decode()
            return self._marks.sub(lambda mark: f"{mark[0][0]} {mark[0][1:]}", text)
        if isinstance(value, Mapping):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        return list(map(self._as_text, value)) if isinstance(value, list) else value


def without_middle(items: list[Item], room: int) -> list[Item]:
    """Instructions are at a prompt's ends, and so are the chat template's own tokens."""
    if len(items) <= room:
        return items
    return items[: room // 2] + items[len(items) - (room + 1) // 2 :]
