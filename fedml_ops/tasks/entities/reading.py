"""From a cell of spans, as annotation tools write it, to offsets into its text."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import Counted, label_key, quoted, suggestion
from fedml_ops.serving.spans import Marks, Positions, Span, touched, words_of
from fedml_ops.tasks.base import LabelError
from fedml_ops.tasks.labels.names import index_labels

IGNORED = "ignored"
OVERLAPS = Counted("span", "overlapped another. Both are scored, and the longer is learned")
SPLITS = Counted("span", "split a word. The whole word is learned")
_KEYS = (
    ("start", "start_offset", "begin"),
    ("end", "end_offset"),
    ("label", "labels", "type", "entity_group"),
)
_ASTRAL = "[\U00010000-\U0010ffff]"
_MISCOUNTS = (("\r(?=\n)", 0), ("^\ufeff", 0), ("[\u0300-\u036f]", 0), (_ASTRAL, 2))
"""What some tools count as no character, or as two."""
_LONGEST_LITERAL = 1_000_000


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


class SpanReader:
    def __init__(
        self,
        labels: Sequence[str],
        aliases: Mapping[str, Sequence[str]],
        note: Callable[[str], None],
    ) -> None:
        self._labels, self._note = labels, note
        self._types: dict[str, int | None] = dict(index_labels(labels, fewest=1))
        known = {IGNORED: None} | self._types
        for label, names in aliases.items():
            if label_key(label) not in known:
                raise InputError(
                    f"data.aliases: {label!r} is neither one of data.labels nor `{IGNORED}`."
                    f"{suggestion(label, labels)} Write each label with the files' names for it."
                )
            self._types |= dict.fromkeys(map(label_key, names), known[label_key(label)])

    def __call__(self, cells: Sequence[str], texts: Sequence[str]) -> Marks:
        text, words = texts[0], words_of(texts[0])
        written = [span for span in written_spans(cells[0]) if self._type(span) is not None]
        spans = sorted({_trimmed(span, text) for span in self._placed(written, text, words)})
        reach = accumulate((span.end for span in spans), max)
        for span, earlier in zip(spans, (0, *reach), strict=False):
            if span.start < earlier:
                self._note(OVERLAPS)
            if not _is_whole(span, words):
                self._note(SPLITS)
        return Marks.of(words, spans)

    def _type(self, span: Written) -> int | None:
        if label_key(span.label) not in self._types:
            raise LabelError(
                f"{quoted(span.label)} is not one of data.labels."
                f"{suggestion(span.label, self._labels)} Add it there, or under data.aliases: as "
                f"another name of a label, or as `{IGNORED}`."
            )
        return self._types[label_key(span.label)]

    def _placed(self, written: list[Written], text: str, words: Positions) -> list[Span]:
        """Offsets count characters, unless only another way of counting fits all the spans."""
        as_written = [Span(span.start, span.end, self._type(span) or 0) for span in written]

        def fits(spans: list[Span]) -> bool:
            return all(
                not _fault(own, span, text) and (own.text or _is_whole(_trimmed(span, text), words))
                for own, span in zip(written, spans, strict=True)
            )

        if not fits(as_written):
            for spans in filter(fits, _recounted(as_written, text)):
                self._note("had offsets that count line ends, accents, a BOM or emoji otherwise")
                return spans
        for own, span in zip(written, as_written, strict=True):
            if fault := _fault(own, span, text):
                raise LabelError(f"{own} {fault}. Correct its offsets, or the text.")
        return as_written


def _recounted(spans: list[Span], text: str) -> Iterator[list[Span]]:
    """As tools count that drop a character, or that count in UTF-16, in every combination."""
    ways = [np.ones(len(text), np.int64)]
    for pattern, width in _MISCOUNTS:
        if places := [found.start() for found in re.finditer(pattern, text)]:
            ways += [np.where(np.isin(np.arange(len(text)), places), width, way) for way in ways]
    for widths in ways[1:]:
        counted = np.append(0, widths.cumsum())
        if all(0 <= start < end <= counted[-1] for start, end, _ in spans):
            ends = counted.searchsorted([span[:2] for span in spans], "right") - 1
            each = zip(ends.tolist(), spans, strict=True)
            yield [Span(start, end, span.type) for (start, end), span in each]


def _fault(written: Written, span: Span, text: str) -> str | None:
    if not 0 <= span.start < span.end <= len(text):
        return f"is not within its text of {len(text):,} characters"
    if not len(words_of(found := text[span.start : span.end])):
        return "holds no word"
    if written.text and _visible(written.text) != _visible(found):
        return f"should be {quoted(written.text)}, but the text there is {quoted(found)}"
    return None


def _visible(text: str) -> str:
    """Tools write a span's line break as a space, or as a backslash and n."""
    return re.sub(r"\s|\\n|\ufeff", "", text)


def _trimmed(span: Span, text: str) -> Span:
    """Without the spaces that a selection often takes along."""
    words = words_of(text[span.start : span.end])
    return Span(span.start + int(words[0, 0]), span.start + int(words[-1, 1]), span.type)


def _is_whole(span: Span, words: Positions) -> bool:
    own = touched(words, span)
    return bool(words[own[0], 0] == span.start and words[own[-1], 1] == span.end)
