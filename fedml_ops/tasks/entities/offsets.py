"""Spans as annotation tools write them, and the ways in which those tools count characters."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from fedml_ops.common.text import quoted
from fedml_ops.serving.spans import Positions, Span, touched, words_of
from fedml_ops.tasks.base import LabelError

_KEYS = (
    ("start", "start_offset", "begin"),
    ("end", "end_offset"),
    ("label", "labels", "type", "entity_group"),
)
_LONGEST_LITERAL = 1_000_000
_MISCOUNTS = {
    "crlf_as_one": (re.compile("\r(?=\n)"), 0),
    "no_bom": (re.compile("^\ufeff"), 0),
    "utf16": (re.compile("[\U00010000-\U0010ffff]"), 2),
    "no_accents": (re.compile("[\u0300-\u036f]"), 0),
}
Counting = tuple[str, ...]
COUNTINGS: list[Counting] = [way for size in range(5) for way in combinations(_MISCOUNTS, size)]
"""The first counts each Unicode character as one."""


class Written(NamedTuple):
    start: int
    end: int
    label: str
    text: str | None = None

    def __str__(self) -> str:
        return f"the {quoted(self.label)} span from {self.start:,} to {self.end:,}"


def written_spans(cell: str) -> list[Written]:
    """Of JSON, or of a list as Python prints it. An empty cell has none."""
    with suppress(ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError):
        try:
            items = json.loads(cell.strip() or "[]")
        except ValueError:
            items = ast.literal_eval(cell.strip()[:_LONGEST_LITERAL])
        if isinstance(items, list | tuple):
            return [span for item in items for span in _written(item)]
    raise LabelError(
        'this is not a list of spans. Write it as [[0, 5, "NAME"], [12, 20, "DATE"]], or leave '
        "the cell empty if the text has none."
    )


def _written(item: Any) -> Iterator[Written]:
    text = None
    if isinstance(item, dict):
        text, item = item.get("text"), [item[k] for keys in _KEYS for k in keys if k in item][:3]
    start, end, labels = item if isinstance(item, list | tuple) else ()
    if any(float(offset) % 1 for offset in (start, end)) or not isinstance(text, str | None):
        raise ValueError
    for label in labels if isinstance(labels, list) else [labels]:
        yield Written(int(start), int(end), str(label), text)


class MarkedText:
    """A text with its written spans."""

    def __init__(self, text: str, written: Sequence[Written]) -> None:
        self.text, self.written = text, written
        self._found = {kind for kind, (signs, _) in _MISCOUNTS.items() if signs.search(text)}
        self._fitting: dict[Counting, bool] = {}

    @cached_property
    def words(self) -> Positions:
        return words_of(self.text)

    def _within(self, counting: Counting) -> Counting:
        """The part of it that matters to this text."""
        return tuple(kind for kind in counting if kind in self._found)

    def spans(self, counting: Counting) -> list[Span]:
        """Without types, and without the spaces that a selection often takes along.

        Raises:
            LabelError: One is not in the text, or quotes other words.
        """
        widths = np.ones(len(self.text), np.int64)
        for signs, width in map(_MISCOUNTS.__getitem__, self._within(counting)):
            widths[[found.start() for found in signs.finditer(self.text)]] = width
        counted = np.append(0, widths.cumsum())
        return [self._placed(written, counted) for written in self.written]

    def splits_a_word(self, span: Span) -> bool:
        own = touched(self.words, span)
        return bool(self.words[own[0], 0] != span.start or self.words[own[-1], 1] != span.end)

    def fits(self, counting: Counting) -> bool:
        """Whether each span then has the text that it quotes, or else whole words."""
        if (own := self._within(counting)) not in self._fitting:
            self._fitting[own] = False
            with suppress(LabelError):
                each = zip(self.written, self.spans(own), strict=True)
                self._fitting[own] = all(w.text or not self.splits_a_word(s) for w, s in each)
        return self._fitting[own]

    def _placed(self, written: Written, counted: Positions) -> Span:
        if not 0 <= written.start < written.end <= counted[-1]:
            fault = f"is not within its text of {counted[-1]:,} characters"
        else:
            start, end = (counted.searchsorted(written[:2], "right") - 1).tolist()
            words = words_of(found := self.text[start:end])
            if written.text and _visible(written.text) != _visible(found):
                fault = f"should be {quoted(written.text)}, but the text there is {quoted(found)}"
            elif len(words):
                return Span(start + int(words[0, 0]), start + int(words[-1, 1]), 0)
            else:
                fault = "holds no word"
        other = " If its tool counts otherwise, set data.offsets." * bool(
            self._found and not written.text
        )
        raise LabelError(f"{written} {fault}. Correct its offsets, or the text.{other}")


def _visible(text: str) -> str:
    """Tools write a span's line break as a space, or as a backslash and n."""
    return re.sub(r"\s|\\n|\ufeff", "", text)
