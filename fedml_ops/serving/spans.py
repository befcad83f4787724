"""From a text to its words and windows, and from the words' logits to spans. Training uses it too.

A word has a logit for each type, then one for having none, then one for beginning a span. The head
gives three such sets at each word: for the word itself, for the next one and for the one before.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, pre_tokenizers

Positions = NDArray[np.int64]
Floats = NDArray[np.float64]

MORE_LOGITS, OUTSIDE, BEGINS = 2, -2, -1
SETS, OWN, NEIGHBOURS = 3, 0.7, 0.5
"""The weights of the sets in a word's logits. Their squares add up to about 1."""
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORDS = pre_tokenizers.Split(
    Regex(rf"[\p{{L}}\p{{M}}\p{{N}}&&[^{_UNSPACED}]]+|[^\s\p{{C}}]"), "removed", invert=True
)
_MARGIN = 8
"""A word has at least this fraction of a window on either side, where its text does."""
_BY_NAMESAKES = 0.8
"""How far a word with a capital letter is judged by all its mentions in the text."""
_FOR_ANY_TYPE, _FOR_GOING_ON, _AGAINST_A_SPAN, _AGAINST_A_SIGN = 0.75, 0.5, 1.25, 3.0
"""In nats. Noise leaves holes in spans, stray words, and signs at their ends."""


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


def pieces(text: str, spans: Iterable[tuple[int, int, str]]) -> list[tuple[str, str]]:
    """All of the text, each piece with its label or an empty one. No character comes twice."""
    found, done = [], 0
    for start, end, label in sorted(spans):
        found += [(text[done:start], ""), (text[max(done, start) : end], label)]
        done = max(done, end)
    return [piece for piece in (*found, (text[done:], "")) if piece[0]]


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


def plain(tokenizer: Tokenizer) -> Tokenizer:
    """Turns its cutting and padding off."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Window(NamedTuple):
    ids: Positions
    is_read: NDArray[np.bool_]


class WindowedText(NamedTuple):
    """The tokens that are read, over all windows, give one row of logits each.

    A window reads the first token of each word that it answers for, and of one more on either side.
    """

    text: str
    words: Positions
    rows: Positions
    """For each word, that of its first token."""
    windows: list[Window]

    @classmethod
    def of(cls, text: str, tokenizer: Tokenizer, length: int) -> "WindowedText":
        """A text without words is read at one token, so that every window has a row."""
        encoded, words = tokenizer.encode(text), words_of(text)
        ids = np.array(encoded.ids, np.int64)
        own = [at for at, owner in enumerate(encoded.sequence_ids) if owner is not None]
        if not (own and len(words)):
            ids = np.delete(ids, own[1:])
            return cls(text, words[:0], words[:0, 0], [Window(ids, np.arange(len(ids)) == 0)])
        before, body, after = np.split(ids, [own[0], own[-1] + 1])
        ends = np.maximum.accumulate(np.array(encoded.offsets)[own, 1])
        firsts = np.searchsorted(ends, words[:, 0], "right").clip(max=len(body) - 1)
        read, ranks = np.unique(firsts, return_inverse=True)
        windows, rows, done = [], list[int](), 0
        for seen, owned in _overlapping(len(body), length - len(before) - len(after)):
            (first, end), (least, most) = np.searchsorted(read, [owned, seen])
            if first < end:
                start, stop = max(least, first - 1), min(most, end + 1)
                tokens = np.concatenate([before, body[slice(*seen)], after])
                places = read[start:stop] - seen[0] + len(before)
                windows.append(Window(tokens, np.isin(np.arange(len(tokens)), places)))
                rows += range(done + first - start, done + end - start)
                done += stop - start
        return cls(text, words, np.array(rows)[ranks], windows)

    def tags(self, marks: Marks) -> NDArray[np.int16]:
        """For each row: its type, or −1 for none; whether it begins a span; whether it is learned;
        and whether the row before is of the same window.

        Of spans that overlap, the longer is learned. Of words that share a token, the first is.
        """
        by_word = np.tile([-1, 0, 1], (len(self.words), 1))
        for span in sorted(marks.spans, key=lambda span: span.start - span.end):
            if (own := touched(self.words, span)) and (by_word[own, 0] < 0).all():
                by_word[own, 0], by_word[own[0], 1] = span.type, 1
        follows = np.concatenate([np.arange(window.is_read.sum()) > 0 for window in self.windows])
        tags = np.c_[np.zeros((len(follows), 3)), follows].astype(np.int16)
        rows, firsts = np.unique(self.rows, return_index=True)
        tags[rows, :3] = by_word[firsts]
        return tags

    def spans(self, logits: NDArray[np.floating]) -> list[tuple[Span, float]]:
        """The likeliest ones, each with the mean probability that its words have its type."""
        padded = np.pad(np.nan_to_num(logits).astype(np.float64), [(1, 1), (0, 0)])
        own, for_next, for_previous = np.split(padded, SETS, 1)
        around = for_next[self.rows] + for_previous[self.rows + 2]
        by_word = OWN * own[self.rows + 1] + NEIGHBOURS * around
        spelled = [self.text[start:end] for start, end in self.words.tolist()]
        classes = _log_softmax(_with_namesakes(_log_softmax(by_word[:, :BEGINS]), spelled))
        is_sign = np.array([not word[0].isalnum() for word in spelled], bool)
        return [
            (
                Span(int(self.words[first, 0]), int(self.words[end - 1, 1]), kind),
                float(np.exp(classes[first:end, kind]).mean()),
            )
            for first, end, kind in _likeliest(classes, by_word[:, BEGINS], is_sign)
        ]

    def marks(self, logits: NDArray[np.floating]) -> Marks:
        return Marks.of(self.words, (span for span, _ in self.spans(logits)))


def _overlapping(tokens: int, room: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """The range of tokens that each window sees, and of those that it answers for."""
    margin = room // _MARGIN
    count = max(1, math.ceil((tokens - 2 * margin) / (room - 2 * margin)))
    cuts = [margin + (tokens - 2 * margin) * part // count for part in range(1, count)]
    return [
        ((max(0, start - margin), end + margin), (start, end))
        for start, end in pairwise([0, *cuts, tokens])
    ]


def _log_softmax(logits: Floats) -> Floats:
    return logits - np.logaddexp.reduce(logits, 1, keepdims=True)


def _with_namesakes(classes: Floats, spelled: Sequence[str]) -> Floats:
    """A name or an abbreviation keeps its meaning through a text."""
    numbers: dict[str, int] = {}
    same = np.array([numbers.setdefault(word, len(numbers)) for word in spelled], np.int64)
    means = np.zeros((len(numbers), classes.shape[1]))
    np.add.at(means, same, classes / np.bincount(same)[same, None])
    shares = _BY_NAMESAKES * np.array([word != word.lower() for word in spelled])
    return classes + shares[:, None] * (means[same] - classes)


def _likeliest(
    classes: Floats, begins: Floats, is_sign: NDArray[np.bool_]
) -> list[tuple[int, int, int]]:
    """Viterbi's path through words' log probabilities: each span's first word, end and type.

    A word is outside, begins a span, or continues one of its own type. Its likeliest type stands
    against having none with the weight of all types, so doubt about which does not lose the word.
    """
    types, outside = classes[:, :-1], classes.shape[1] - 1
    types = types + (np.logaddexp.reduce(types, 1) - types.max(1) + _FOR_ANY_TYPE)[:, None]
    odds, at_ends = begins[:, None] - _FOR_GOING_ON, _AGAINST_A_SIGN * is_sign[:, None]
    opening = np.c_[types - np.logaddexp(0, -odds) - _AGAINST_A_SPAN - at_ends, classes[:, -1]]
    going_on = np.c_[types - np.logaddexp(0, odds), classes[:, -1]]
    closing = at_ends * (np.arange(outside + 1) < outside)
    best = closed = np.append(np.full(outside, -np.inf), 0)
    leaders, continues = [], []
    for opened, gone_on, cost in zip(opening, going_on, closing, strict=True):
        leaders.append(leader := int(closed.argmax()))
        new, longer = closed[leader] + opened, best + gone_on
        continues.append(longer > new)
        best = np.maximum(new, longer)
        closed = best - cost
    found, kind, end = [], int(closed.argmax()), len(classes)
    for word in reversed(range(len(classes))):
        if not continues[word][kind]:
            found += [(word, end, kind)] * (kind != outside)
            kind, end = leaders[word], word
    return found[::-1]
