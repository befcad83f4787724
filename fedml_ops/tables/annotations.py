"""Brat folders, PubTator and CoNLL, as tables with the columns `id`, `text` and `label`.

A `label` cell is a JSON list of spans. Each has `start`, `end`, `label`, and its `text` if known.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import Any

from fedml_ops.common.text import decode
from fedml_ops.tables.grid import HEAD_ROWS, read_values
from fedml_ops.tables.source import MAX_FILE_BYTES, Row, Source, too_large

Spans = list[dict[str, Any]]
_Document = tuple[int, str, str, Spans]
"""Its row's number, its id, its text and its spans."""
_Line = tuple[int, str]

_BRAT_SPAN = re.compile(r"T\S*\t(\S+) (\d{1,9} \d{1,9}(?:;\d{1,9} \d{1,9})*)(?:\t(.*))?")
_PASSAGE = re.compile(r"([^|\t]+)\|([ta])\|(.*)")
_MENTION = re.compile(r"([^\t]+)\t(\d{1,9})\t(\d{1,9})\t([^\t]*)\t([^\t]+).*")
_RELATION = re.compile(r"[^\t]+\t[^\t\d][^\t]*\t.*")
_TAGGED = re.compile(r"\s*(\S+)\s+(?:\S+\s+)*(?:O|([BIESLU])-(\S+))\s*")
_NEW_DOCUMENT = "-DOCSTART-"


def reader_of(lines: Sequence[str]) -> Callable[[Source, Sequence[str]], Iterator[Row]] | None:
    head = list(islice(filter(str.strip, lines), HEAD_ROWS))
    if head and _PASSAGE.match(head[0]):
        return _read_pubtator
    return _read_conll if 2 * sum(map(_is_tagged, head)) > len(head) else None


def _table(source: Source, form: str, documents: Iterable[_Document]) -> Iterator[Row]:
    """Spans quote their text, so a row has them only if they are asked for."""
    source.form.append(form)
    header = ("id", "text", "label")[: 3 if source.label else 2]
    rows = ((number, (id, text, json.dumps(spans))) for number, id, text, spans in documents)
    return read_values(source, header, rows)


def read_brat(source: Source) -> Iterator[Row]:
    """Each `.txt` file is a note. Where labels are wanted, its `.ann` file must be beside it."""
    files = sorted(f for f in source.path.rglob("*") if f.is_file() and f.name[0] != ".")
    if not (notes := [file for file in files if file.suffix == ".txt"]):
        raise source.error("this folder holds no .txt file. Name a brat folder, or a file.")
    if sum(file.stat().st_size for file in notes) > MAX_FILE_BYTES:
        raise source.error(too_large())
    paired = [file for file in files if source.label and file.suffix in (".txt", ".ann")]
    for file in paired:
        if not (other := file.with_suffix(".ann" if file.suffix == ".txt" else ".txt")).exists():
            raise source.error(
                f"{file.name} has no {other.name} beside it. Add that file, or move this one "
                "away. An empty .ann file says that a note has no spans."
            )

    def documents() -> Iterator[_Document]:
        for number, file in enumerate(notes, 1):
            name = file.relative_to(source.path).with_suffix("").as_posix()
            source.row_names[number] = f"{name}.{'ann' if source.label else 'txt'}"
            marks = _content(source, file.with_suffix(".ann")) if source.label else ""
            yield number, name, _content(source, file), list(_brat_spans(source, number, marks))

    return _table(source, "brat", documents())


def _content(source: Source, file: Path) -> str:
    """With its byte-order mark, which brat counts."""
    data = file.read_bytes()
    try:
        text = decode(data, source.encoding)[0] if data else ""
    except ValueError:
        raise source.error(
            f"{file.name} is not {source.encoding or 'UTF-8'}. Save it as UTF-8, or set "
            "data.encoding to its own, such as cp1252."
        ) from None
    return "\ufeff" * data.startswith(codecs.BOM_UTF8) + text.removeprefix("\ufeff")


def _brat_spans(source: Source, number: int, content: str) -> Iterator[dict[str, Any]]:
    """Relations, events, attributes and comments mark no text."""
    for at, line in enumerate(re.split(r"\r\n?|\n", content.removeprefix("\ufeff")), 1):
        if not re.match(r"T\d", line):
            continue
        if not (found := _BRAT_SPAN.fullmatch(line)):
            form = "T1, a tab, TYPE START END, a tab, and the text"
            raise source.error(f"line {at} is not a span. Write {form}.", number)
        label, ranges, quoted = found.groups()
        parts = [tuple(map(int, part.split())) for part in ranges.split(";")]
        if len(parts) > 1:
            source.note("had a span in several parts, each of which counts as a span", number)
        cuts = [0, *accumulate(end - start + 1 for start, end in parts)]
        for (start, end), cut in zip(parts, cuts, strict=False):
            own = quoted and quoted[cut : None if len(parts) == 1 else cut + end - start]
            yield {"start": start, "end": end, "label": label, "text": own}


def _blocks(lines: Sequence[str]) -> Iterator[list[_Line]]:
    """The runs of lines between blank ones, with their numbers."""
    numbered = enumerate((line.rstrip("\r\n") for line in lines), 1)
    return (
        [*run] for is_blank, run in groupby(numbered, lambda x: not x[1].strip()) if not is_blank
    )


def _read_pubtator(source: Source, lines: Sequence[str]) -> Iterator[Row]:
    """The title and the abstract are one text, with a space between them."""

    def documents() -> Iterator[_Document]:
        for block in _blocks(lines):
            for id, run in groupby(block, lambda line: re.split(r"[|\t]", line[1], maxsplit=1)[0]):
                own, passages, spans = list(run), [], []
                for number, line in own:
                    if found := _PASSAGE.fullmatch(line):
                        passages.append(found[3])
                    elif (found := _MENTION.fullmatch(line)) and passages:
                        ends = {"start": int(found[2]), "end": int(found[3])}
                        spans.append(ends | {"label": found[5], "text": found[4]})
                    elif not _RELATION.fullmatch(line):
                        raise source.error(
                            "this is no title, abstract or span of the document above. Write a "
                            "span as ID, START, END, TEXT and TYPE, with tabs between them.",
                            number,
                        )
                yield own[0][0], id, " ".join(passages), spans

    return _table(source, "PubTator", documents())


def _is_tagged(line: str) -> bool:
    return len(line) < 1000 and bool(_TAGGED.fullmatch(line))


def _read_conll(source: Source, lines: Sequence[str]) -> Iterator[Row]:
    """`-DOCSTART-` begins a record. Without it, each sentence is one."""
    has_documents = any(line.startswith(_NEW_DOCUMENT) for line in lines)
    if not has_documents:
        source.splits_notes = True
        source.note(f"it has no {_NEW_DOCUMENT} lines, so each sentence is a record of its own")
    records: list[list[list[_Line]]] = [[]]
    for block in _blocks(lines):
        if block[0][1].startswith(_NEW_DOCUMENT) or not has_documents:
            records.append([])
        records[-1].append([line for line in block if not line[1].startswith(_NEW_DOCUMENT)])
    filled = filter(None, ([*filter(None, sentences)] for sentences in records))
    return _table(source, "CoNLL", (_joined(source, sentences) for sentences in filled))


def _joined(source: Source, sentences: list[list[_Line]]) -> _Document:
    """A line a sentence, with spaces between the words. It reads IOB1, IOB2, BIOES and BILOU."""
    rows, spans, start = [], Spans(), 0
    for sentence in sentences:
        words, open_label = [], None
        for number, line in sentence:
            if not (found := _is_tagged(line) and _TAGGED.fullmatch(line)):
                if line.startswith("#"):
                    continue
                raise source.error("write a word, and then its tag: O, B-TYPE or I-TYPE.", number)
            word, place, label = found.groups()
            if label and label == open_label and place in "IEL":
                spans[-1]["end"] = start + len(word)
            elif label:
                spans.append({"start": start, "end": start + len(word), "label": label})
            open_label = label if place in ("B", "I") else None
            words.append(word)
            start += len(word) + 1
        rows += [" ".join(words)] if words else []
    first = sentences[0][0][0]
    return first, str(first), "\n".join(rows), spans
