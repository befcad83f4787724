"""JSON Lines, with one object a line, and JSON arrays of objects."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice

from fedml_ops.data.formats.columns import locate
from fedml_ops.data.formats.grid import HEAD_ROWS
from fedml_ops.data.formats.source import Row, Source
from fedml_ops.data.spelling import fold

# Numbers stay as written, so that long ids keep every digit; pairs keep a repeated key visible.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=tuple)

_OPENING, _BETWEEN = re.compile(r"\s*\[\s*"), re.compile(r"\s*,?\s*")
_fold_key = lru_cache(maxsize=1024)(fold)


def read_jsonl(source: Source, lines: Sequence[str]) -> Iterator[Row]:
    """Columns are keys, numbered in order of first appearance. An absent key is an empty cell."""
    objects = (
        (number, _parse(source, number, line))
        for number, line in enumerate(lines, start=1)
        if line.strip()
    )
    head = list(islice(objects, HEAD_ROWS))
    if not head:
        return
    header = list(dict.fromkeys(key for _, fields in head for key in fields))
    keys = [header[position] for position in locate(source, header)]
    if source.whole_rows:
        yield from _whole_rows(source, lines, [*head, *objects], keys)
        return
    for number, fields in chain(head, objects):
        yield source.typed_row(number, [_without_surrogates(fields.get(key)) for key in keys])


def array_items(source: Source, document: str) -> list[str]:
    """The text of each item, so that it can be read as a line. Rows are numbered by item."""

    def past(pattern: re.Pattern[str], position: int) -> int:
        match = pattern.match(document, position)
        return match.end() if match else position

    items: list[str] = []
    start = past(_OPENING, 0)
    while not document.startswith("]", start):
        try:
            if not document.startswith("{", start):
                raise ValueError
            end = _DECODER.raw_decode(document, start)[1]
        except (ValueError, RecursionError):
            raise source.error(
                "this item is not a whole JSON object. Write one array of objects, or one object "
                "on each line.",
                len(items) + 1,
            ) from None
        items.append(document[start:end])
        start = past(_BETWEEN, end)
    if document[start + 1 :].strip():
        raise source.error("more follows the end of the JSON array. Write one array of objects.")
    return items


def _whole_rows(
    source: Source, lines: Sequence[str], rows: list[tuple[int, dict[str, object]]], keys: list[str]
) -> Iterator[Row]:
    """Every key is a column, spelt as in the file. Lists, objects and booleans stay JSON."""
    objects = [json.loads(lines[number - 1]) for number, _ in rows]
    source.header = list(dict.fromkeys(key for values in objects for key in values))
    for (number, fields), values in zip(rows, objects, strict=True):
        whole = (
            json.dumps(value, ensure_ascii=False)
            if isinstance(value, list | dict | bool)
            else value
            for value in map(values.get, source.header)
        )
        wanted = [_without_surrogates(fields.get(key)) for key in keys]
        yield source.typed_row(number, wanted, list(map(_without_surrogates, whole)))


def _parse(source: Source, number: int, line: str) -> dict[str, object]:
    try:
        pairs = _DECODER.decode(line)
    except (ValueError, RecursionError):
        pairs = None
    if not isinstance(pairs, tuple):
        raise source.error(
            "this is not one JSON object. Write a whole object on each line, with no brackets, "
            "commas or comments between them.",
            number,
        )
    fields = {_fold_key(key): value for key, value in pairs}
    if len(fields) < len(pairs):
        keys = [_fold_key(key) for key, _ in pairs]
        for column in source.columns:
            if keys.count(fold(column)) > 1:
                raise source.error("this key appears twice. Remove one.", number, column)
    return fields


def _without_surrogates(value: object) -> object:
    """JSON can spell half of an emoji, which no tokenizer accepts; it becomes `?`."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
