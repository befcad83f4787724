"""From a text to its words and windows, and from the words' logits to spans. Training uses it too.

A word has a logit for each type, then one for having none, then one for beginning a span.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, pre_tokenizers

Positions = NDArray[np.int64]

MORE_LOGITS, OUTSIDE, BEGINS = 2, -2, -1
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORDS = pre_tokenizers.Split(
    Regex(rf"[\p{{L}}\p{{M}}\p{{N}}&&[^{_UNSPACED}]]+|[^\s\p{{C}}]"), "removed", invert=True
)
_MARGIN = 8
"""A word has at least this fraction of a window on either side, where its text does."""


class Span(NamedTuple):
    """Of characters, as in `text[start:end]`."""

    start: int
    end: int
    type: int


def words_of(text: str) -> Positions:
    """The start and end of each run of letters and digits, and of each other visible sign."""
    return np.array([ends for _, ends in _WORDS.pre_tokenize_str(text)], np.int64).reshape(-1, 2)


def touched(words: Positions, span: Span) -> range:
    """The words of which the span holds any part."""
    return range(
        np.searchsorted(words[:, 1], span.start, "right"), np.searchsorted(words[:, 0], span.end)
    )


class Marks(NamedTuple):
    """What is scored of a text's spans, whether they are true or predicted."""

    spans: tuple[Span, ...]
    words: tuple[tuple[int, int], ...]
    """The number and the type of each word that they touch."""

    @classmethod
    def of(cls, words: Positions, spans: Iterable[Span]) -> "Marks":
        ordered = tuple(sorted(spans))
        return cls(
            ordered, tuple({at: s.type for s in ordered for at in touched(words, s)}.items())
        )


def column_of(marks: Sequence[Marks]) -> NDArray[np.object_]:
    """numpy would make rows of the tuples."""
    return np.fromiter(marks, object, len(marks))


class Window(NamedTuple):
    ids: Positions
    is_read: NDArray[np.bool_]


class Reading(NamedTuple):
    """The tokens that are read, over all windows, give one row of logits each."""

    words: Positions
    rows: Positions
    """For each word, that of its first token."""
    windows: list[Window]

    @classmethod
    def of(cls, text: str, tokenizer: Tokenizer, length: int) -> "Reading":
        """A text without words is read at one token, so that every window has a row."""
        encoded, words = tokenizer.encode(text), words_of(text)
        ids = np.array(encoded.ids, np.int64)
        own = [at for at, owner in enumerate(encoded.sequence_ids) if owner is not None]
        if not (own and len(words)):
            ids = np.delete(ids, own[1:])
            return cls(words[:0], words[:0, 0], [Window(ids, np.arange(len(ids)) == 0)])
        before, body, after = np.split(ids, [own[0], own[-1] + 1])
        ends = np.maximum.accumulate(np.array(encoded.offsets)[own, 1])
        firsts = np.searchsorted(ends, words[:, 0], "right").clip(max=len(body) - 1)
        read, rows = np.unique(firsts, return_inverse=True)
        windows = []
        for seen, owned in _overlapping(len(body), length - len(before) - len(after)):
            if len(places := read[slice(*np.searchsorted(read, owned))]):
                tokens = np.concatenate([before, body[seen], after])
                is_read = np.isin(np.arange(len(tokens)), places - seen.start + len(before))
                windows.append(Window(tokens, is_read))
        return cls(words, rows, windows)

    def spans(self, logits: NDArray[np.floating]) -> list[tuple[Span, float]]:
        """The likeliest ones, each with the mean probability that its words have its type."""
        by_word = np.nan_to_num(logits[self.rows].astype(np.float64))
        classes = by_word[:, :BEGINS] - np.logaddexp.reduce(by_word[:, :BEGINS], 1, keepdims=True)
        return [
            (
                Span(int(self.words[first, 0]), int(self.words[end - 1, 1]), kind),
                float(np.exp(classes[first:end, kind]).mean()),
            )
            for first, end, kind in _likeliest(classes, by_word[:, BEGINS])
        ]

    def marks(self, logits: NDArray[np.floating]) -> Marks:
        return Marks.of(self.words, (span for span, _ in self.spans(logits)))


def _overlapping(tokens: int, room: int) -> list[tuple[slice, tuple[int, int]]]:
    """The tokens that each window sees, and the range of those that it answers for."""
    margin = room // _MARGIN
    count = max(1, math.ceil((tokens - 2 * margin) / (room - 2 * margin)))
    cuts = [margin + (tokens - 2 * margin) * part // count for part in range(1, count)]
    return [
        (slice(max(0, start - margin), end + margin), (start, end))
        for start, end in pairwise([0, *cuts, tokens])
    ]


def _likeliest(
    classes: NDArray[np.float64], begins: NDArray[np.float64]
) -> list[tuple[int, int, int]]:
    """Viterbi's path through words' log probabilities: each span's first word, end and type.

    A word is outside, begins a span, or continues one of its own type.
    """
    outside = classes.shape[1] - 1
    opening, going_on = classes.copy(), classes.copy()
    opening[:, :outside] -= np.logaddexp(0, -begins)[:, None]
    going_on[:, :outside] -= np.logaddexp(0, begins)[:, None]
    best = np.append(np.full(outside, -np.inf), 0)
    leaders, continues = [], []
    for opened, gone_on in zip(opening, going_on, strict=True):
        leaders.append(leader := int(best.argmax()))
        new, longer = best[leader] + opened, best + gone_on
        continues.append(longer > new)
        best = np.maximum(new, longer)
    found, kind, end = [], int(best.argmax()), len(classes)
    for word in reversed(range(len(classes))):
        if not continues[word][kind]:
            found += [(word, end, kind)] * (kind != outside)
            kind, end = leaders[word], word
    return found[::-1]
