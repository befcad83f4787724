"""From a file's cells of spans to `Marks`."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import Counted, column_key, label_key, quoted, suggestion
from fedml_ops.reporting import figures
from fedml_ops.serving.spans import Marks
from fedml_ops.tasks.base import LabelError
from fedml_ops.tasks.entities.offsets import COUNTINGS, Counting, MarkedText, Written, written_spans
from fedml_ops.tasks.labels.names import index_labels

if TYPE_CHECKING:
    from fedml_ops.tables.source import Source

COLUMNS = ("label", "labels", "spans", "entities")
"""Where tools keep the spans."""
_IGNORED, _EVERY_FILE = "ignored", "all"
_OVERLAPS = Counted("span", "overlapped another. Both are scored, and the longer is learned")
_SPLITS = Counted("span", "split a word. The whole word is learned")
_ENOUGH = 10
"""So many rows with a fault are no chance."""


class SpanReader:
    """A note's spans depend on no other note, or one unit could change the others' gradients.

    What the whole file shows can only have it refused.
    """

    def __init__(self, source: "Source", note: Callable[[str], None]) -> None:
        self._source, self._note, self._types = source, note, _types(source)
        stated = source.offsets.get(source.path.name, source.offsets.get(_EVERY_FILE))
        self._is_stated, wanted = stated is not None, {*(stated or ())} - {"unicode"}
        self._counting = next(way for way in COUNTINGS if {*way} == wanted)
        self._rows = self._marked = 0
        self._fitting, self._lone_spans = Counter[Counting](), defaultdict[int, set[Written]](set)
        source.at_end += [self._check_columns, self._check_rows, self._check_counting]

    def __call__(self, cells: Sequence[str], texts: Sequence[str]) -> Marks:
        written = written_spans(cells[0])
        typed = [(span, kind) for span in written if (kind := self._type(span)) is not None]
        note, counting = MarkedText(texts[0], [span for span, _ in typed]), self._counting
        self._rows, self._marked = self._rows + 1, self._marked + bool(written)
        if len(written) == 1:
            self._lone_spans[hash(note.text)].update(written)
        if all(span.text for span in note.written):  # Its quotes tell for certain.
            counting = next(filter(note.fits, (counting, *COUNTINGS)), counting)
            self._fitting.update(COUNTINGS if written else ())
        else:
            self._fitting.update(filter(note.fits, COUNTINGS))
        each = zip(note.spans(counting), typed, strict=True)
        spans = sorted({span._replace(type=kind) for span, (_, kind) in each})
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
                f"{suggestion(span.label, self._source.labels)} Add it there, or under "
                f"data.aliases: as another name of a label, or as `{_IGNORED}`."
            )
        return self._types[label_key(span.label)]

    def _check_columns(self) -> None:
        source = self._source
        present, read = ({*map(column_key, names)} for names in (source.names, source.columns))
        unread = min(present & {*COLUMNS} - read, default=None)
        if self._rows and not self._marked:
            other = f" If they are in {unread!r}, name that as data.label." if unread else ""
            raise source.error(f"there are no spans in it.{other}", column=source.label)
        if unread:
            source.note(f"only its column {source.label!r} is read for spans, and not {unread!r}")

    def _check_rows(self) -> None:
        repeats = sum(len(spans) - 1 for spans in self._lone_spans.values())
        if repeats > max(_ENOUGH, self._marked / 4):
            raise self._source.error(
                f"{repeats:,} rows repeat a note with another span. Each row is a record, so give "
                "each note one row, with the list of all its spans."
            )

    def _check_counting(self) -> None:
        """One note seldom shows how its offsets were counted, but a file does."""
        source, fitting, notes = self._source, self._fitting, self._marked
        best = max(COUNTINGS, key=fitting.__getitem__)
        if (more := fitting[best] - fitting[self._counting]) > _ENOUGH * self._is_stated:
            line = f"{json.dumps(source.path.name)}: [{', '.join(best) or 'unicode'}]"
            other = "" if self._is_stated else " If those spans do split words, give [unicode]."
            raise source.error(
                f"in {figures.count(more, 'note')}, the spans miss their words unless characters "
                f"are counted another way. Under data.offsets, add `{line}`.{other}"
            )
        if (misfits := notes - fitting[best]) > max(_ENOUGH, 0.9 * notes):
            raise source.error(
                f"in {misfits:,} of {notes:,} notes, a span splits a word or misses its text. "
                "Offsets must count from 0 in the text as it is stored, and end after the last "
                "character."
            )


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
