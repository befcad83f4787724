"""From a file's cells of spans to `Marks`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import Counted, column_key, label_key, quoted, suggestion
from fedml_ops.serving.spans import Marks
from fedml_ops.tasks.base import LabelError
from fedml_ops.tasks.entities.offsets import COUNTINGS, Counting, MarkedText, Written, written_spans
from fedml_ops.tasks.labels.names import index_labels

if TYPE_CHECKING:
    from fedml_ops.tables.source import Row, Source

_Read = Callable[["Source"], Iterator["Row"]]
COLUMNS = ("label", "labels", "spans", "entities")
"""Where tools keep the spans."""
_IGNORED = "ignored"
_OVERLAPS = Counted("span", "overlapped another. Both are scored, and the longer is learned")
_SPLITS = Counted("span", "split a word. The whole word is learned")
_ENOUGH = 10
"""So many rows with a fault are no chance."""


class SpanReader:
    def __init__(self, source: "Source", note: Callable[[str], None]) -> None:
        self._labels, self._note, self._types = source.labels, note, _types(source)
        self._counting = COUNTINGS[0]

    def survey(self, source: "Source", read: _Read) -> None:
        """Reads the whole file first, since one note seldom shows how its offsets were counted."""
        self._counting = _surveyed(source, read)

    def __call__(self, cells: Sequence[str], texts: Sequence[str]) -> Marks:
        typed = [(w, kind) for w in written_spans(cells[0]) if (kind := self._type(w)) is not None]
        note, counting = MarkedText(texts[0], [written for written, _ in typed]), self._counting
        if all(written.text for written in note.written):  # Its quotes tell for certain.
            counting = next(filter(note.fits, (counting, *COUNTINGS)), counting)
        each = zip(note.spans(counting), typed, strict=True)
        spans = sorted({span._replace(type=kind) for span, (_, kind) in each})
        if spans and (used := note.within(counting)):
            self._note(f"had offsets that count {' and '.join(used)}, and were read that way")
        reach = accumulate((span.end for span in spans), max)
        for span, earlier in zip(spans, (0, *reach), strict=False):
            if span.start < earlier:
                self._note(_OVERLAPS)
            if note.splits_a_word(span):
                self._note(_SPLITS)
        return Marks.of(note.words, spans)

    def _type(self, span: Written) -> int | None:
        if label_key(span.label) not in self._types:
            raise LabelError(
                f"{quoted(span.label)} is not one of data.labels."
                f"{suggestion(span.label, self._labels)} Add it there, or under data.aliases: as "
                f"another name of a label, or as `{_IGNORED}`."
            )
        return self._types[label_key(span.label)]


def _types(source: "Source") -> dict[str, int | None]:
    """By every name that a file may use. None leaves a span out."""
    types: dict[str, int | None] = dict(index_labels(source.labels, fewest=1))
    known = {_IGNORED: None} | types
    for label, names in source.aliases.items():
        if label_key(label) not in known:
            raise InputError(
                f"data.aliases: {label!r} is neither one of data.labels nor `{_IGNORED}`."
                f"{suggestion(label, source.labels)} Write each label with the files' names for it."
            )
        types |= dict.fromkeys(map(label_key, names), known[label_key(label)])
    return types


def _surveyed(source: "Source", read: _Read) -> Counting:
    """The way of counting that fits most notes. It refuses what would teach a model nonsense."""
    fitting, rows, alone = Counter[Counting](), 0, defaultdict[int, set[Written]](set)
    for note in _marked_notes(source, read):
        rows += 1
        fitting.update(filter(note.fits, COUNTINGS))
        if len(note.written) == 1:
            alone[hash(note.text)].update(note.written)
    if (repeats := sum(len(spans) - 1 for spans in alone.values())) > max(_ENOUGH, rows / 4):
        raise source.error(
            f"{repeats:,} rows repeat a note with another span. Each row is a record, so give "
            "each note one row, with the list of all its spans."
        )
    counting = max(COUNTINGS, key=fitting.__getitem__)
    if (misfits := rows - fitting[counting]) > max(_ENOUGH, 0.9 * rows):
        raise source.error(
            f"in {misfits:,} of {rows:,} notes, a span splits a word or misses its text. Offsets "
            "must count from 0 in the text as it is stored, and end after the last character."
        )
    return counting


def _marked_notes(source: "Source", read: _Read) -> Iterator[MarkedText]:
    """A cell that holds no spans is refused later, with its row."""
    again, is_blank = replace(source), True
    for _, (text, cell, *_) in read(again):
        written = None
        with suppress(LabelError):
            if written := written_spans(cell):
                yield MarkedText(text, written)
        is_blank &= written == []
    unread = {*map(column_key, again.names)} & {*COLUMNS} - {*map(column_key, source.columns)}
    other = f" If they are in {min(unread)!r}, name that as data.label." if unread else ""
    if is_blank and again.names:
        raise source.error(f"there are no spans in it.{other}", column=source.label)
    if unread:
        source.note(f"only its column {source.label!r} is read for spans, and not {min(unread)!r}")
