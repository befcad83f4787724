"""JSON Lines, and JSON documents in the shapes that people, pandas and web services write."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import column_key, fold, quoted
from fedml_ops.tables import exports
from fedml_ops.tables.grid import HEAD_ROWS, locate, wanted_names
from fedml_ops.tables.source import Row, Source


class _Number(str):
    """As it was written, so that a long id keeps every digit."""


# An object is a tuple of pairs, which keeps a repeated key visible.
_DECODER = json.JSONDecoder(parse_float=_Number, parse_int=_Number, object_pairs_hook=tuple)
_Object = tuple[tuple[str, Any], ...]
_fold_key = lru_cache(maxsize=1024)(fold)


def read_json(source: Source, lines: Sequence[str]) -> Iterator[Row]:
    """Columns are keys, numbered in order of first appearance. An absent key is an empty cell."""
    objects = _flat(source, (_checked(source, *found) for found in _values(source, lines)))
    head = list(islice(objects, None if source.whole_rows or source.holds_json else HEAD_ROWS))
    if not head:
        return
    spelt = list(dict.fromkeys(key for _, pairs in head for key, _ in pairs))
    header = list(dict.fromkeys(map(_fold_key, spelt)))
    keys = [header[position] for position in locate(source, header)]
    source.header = spelt if source.whole_rows else []
    for number, pairs in chain(head, objects):
        fields = {_fold_key(key): value for key, value in pairs}
        for column, key in (
            zip(source.columns, keys, strict=True) if len(fields) < len(pairs) else ()
        ):
            if sum(_fold_key(name) == key for name, _ in pairs) > 1:
                raise source.error("this key appears twice. Remove one.", number, column)
        wanted = [_without_surrogates(fields.get(key)) for key in keys]
        if source.holds_json:
            wanted = [_plain(v) if isinstance(v, list | tuple) else v for v in wanted]
        whole = [_without_surrogates(_cell(value)) for value in map(dict(pairs).get, source.header)]
        yield source.typed_row(number, wanted, whole)


def _flat(source: Source, objects: Iterable[tuple[int, _Object]]) -> Iterator[tuple[int, _Object]]:
    for number, pairs in objects:
        if not (format := exports.format_of(dict(pairs))):
            yield number, pairs
            continue
        source.form[-1], flatten = format
        try:
            flat = flatten(source, number, _plain(pairs))
        except InputError:
            raise
        except (LookupError, AttributeError, TypeError, ValueError):
            problem = f"this is damaged, or not as {format[0]} has it. Export it again."
            raise source.error(problem, number) from None
        if flat is not None:
            yield number, tuple(flat.items())


def _values(source: Source, lines: Sequence[str]) -> Iterable[tuple[int, Any]]:
    """Each record, with its line; or in a document, with its position."""
    filled = list(islice(filter(str.strip, lines), 2))
    if not filled or (len(filled) > 1 and isinstance(_line(filled[0]), tuple)):
        source.form.append("JSON Lines")
        return ((number, _line(line)) for number, line in enumerate(lines, 1) if line.strip())
    source.form.append("JSON")
    try:
        return enumerate(_records(source, _DECODER.decode("".join(lines))), 1)
    except json.JSONDecodeError as error:
        raise source.error(
            f"this is not valid JSON ({error.msg}, at character {error.colno}). Write one "
            "document, or one whole object on each line.",
            error.lineno,
        ) from None
    except RecursionError:
        raise source.error("this JSON is nested too deeply. Write an array of objects.") from None


def _line(line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError):
        return None


def _records(source: Source, value: Any) -> list[Any]:
    """Finds the records of a document, by the columns that are wanted."""
    if isinstance(value, list):
        if value and all(isinstance(item, list) for item in value):
            has_header = _has_columns(source, map(str, value[0]))
            return _rows(source, value[0] if has_header else None, value[has_header:])
        return value
    if not isinstance(value, tuple):
        return [value]
    fields = dict(value)
    holds_lists = source.holds_json or source.verbatim
    if exports.format_of(fields) or (holds_lists and _is_record(source, value)):
        return [value]
    if isinstance(fields.get("columns"), list) and isinstance(rows := fields.get("data"), list):
        return (
            _rows(source, fields["columns"], rows)
            if all(isinstance(row, list) for row in rows)
            else rows
        )
    nested = [(key, item) for key, item in value if isinstance(item, list | tuple)]
    if len(nested) == len(value) and _has_columns(source, fields):
        return _columns(source, value)
    if len(nested) == len(value) and all(_is_record(source, item) for _, item in value):
        return [_with_id(key, item) for key, item in value]
    inner = ((key, _records(source, item)) for key, item in nested if not _is_record(source, item))
    holders = [(key, found) for key, found in inner if any(_is_record(source, x) for x in found)]
    if len(holders) > 1:
        raise source.error(
            f"the keys {quoted(holders[0][0])} and {quoted(holders[1][0])} both hold records. "
            "Save the ones to read as a file of their own."
        )
    return holders[0][1] if holders else [value]


def _has_columns(source: Source, keys: Iterable[str]) -> bool:
    return not wanted_names(source).isdisjoint(map(column_key, keys))


def _is_record(source: Source, value: Any) -> bool:
    if not isinstance(value, tuple):
        return False
    plain = [key for key, item in value if not isinstance(item, list | tuple)]
    if source.holds_json:  # A chat is a list of objects.
        lists = ((key, item) for key, item in value if isinstance(item, list))
        plain += [key for key, item in lists if item and isinstance(item[0], tuple)]
    return _has_columns(source, plain) if wanted_names(source) else bool(plain)


def _with_id(key: str, record: _Object) -> _Object:
    """Of records by key, the key is the column `id`, unless they have one."""
    return record if any(_fold_key(name) == "id" for name, _ in record) else (*record, ("id", key))


def _rows(source: Source, header: list[Any] | None, rows: list[list[Any]]) -> list[_Object]:
    names = [str(name) for name in header or range(1, len(rows[0]) + 1)]
    for number, row in enumerate(rows, 1):
        if len(row) != len(names):
            raise source.error(f"this has {len(row)} values for {len(names)} columns.", number)
    return [tuple(zip(names, row, strict=True)) for row in rows]


def _columns(source: Source, value: _Object) -> list[_Object]:
    """Each column is a list, or has its cells by the row's index."""
    if len({len(cells) for _, cells in value}) > 1:
        raise source.error("its columns differ in length. Give each a value for every row.")
    by_index = [dict(enumerate(cells) if isinstance(cells, list) else cells) for _, cells in value]
    if len(by_index[0]) < len(value[0][1]):
        raise source.error("its rows' index repeats a value. Save it as an array of objects.")
    rows = [[cells.get(index) for cells in by_index] for index in by_index[0]]
    return _rows(source, [name for name, _ in value], rows)


def _checked(source: Source, number: int, value: Any) -> tuple[int, _Object]:
    if not isinstance(value, tuple):
        raise source.error(
            "this is not one JSON object. Write an array of objects, or a whole object on each "
            "line, with no brackets, commas or comments between them.",
            number,
        )
    return number, value


def _cell(value: Any) -> Any:
    """Lists, objects and booleans stay JSON."""
    plain = _plain(value)
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, list | dict | bool) else plain


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return {key: _plain(item) for key, item in value}
    if isinstance(value, list):
        return list(map(_plain, value))
    return json.loads(value) if isinstance(value, _Number) else value


def _without_surrogates(value: object) -> object:
    """JSON can spell half of an emoji, which no tokenizer accepts; it becomes `?`."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
