"""Words a schema's errors for the user: the key, what is wrong with it, and the fix."""

import difflib
import typing
from collections.abc import Iterator
from numbers import Number
from pathlib import PurePath
from typing import Any

import pydantic
from pydantic_core import ErrorDetails


def explain(schema: type[pydantic.BaseModel], errors: list[ErrorDetails]) -> list[str]:
    """One line for each key that is wrong."""
    problems: dict[str, list[str]] = {}
    for detail in errors:
        key, problem = _explain(schema, detail)
        problems.setdefault(key, []).append(problem)
    return [f"{key}: {_either(found)}" for key, found in problems.items()]


def _either(problems: list[str]) -> str:
    """One sentence for a value that fits none of a key's alternatives."""
    parts = [problem.rpartition(", not ") for problem in dict.fromkeys(problems)]
    if len(parts) == 1 or not all(wanted for wanted, _, _ in parts):
        return problems[0]
    wanted = " or ".join(wanted.removeprefix("must be ") for wanted, _, _ in parts)
    return f"must be {wanted}, not {parts[0][2]}"


def _explain(schema: type[pydantic.BaseModel], detail: ErrorDetails) -> tuple[str, str]:
    path: list[str] = []
    section: type[pydantic.BaseModel] | None = schema
    by_name = None
    for part in map(str, detail["loc"]):
        if section is None and by_name is None:
            break  # What follows a value's key is a position or one of its alternative types.
        path.append(part)
        if section is None:
            section, by_name = by_name, None
        elif part in section.model_fields:
            kind = section.model_fields[part].annotation
            section = _section_of(kind)
            by_name = (
                _section_of(typing.get_args(kind)[1]) if typing.get_origin(kind) is dict else None
            )
    key = ".".join(path) or "top level"
    if detail["type"] == "extra_forbidden":
        return key, f"unknown key. {_suggestion(schema, path, section)}"
    if detail["type"] == "missing":
        return key, "this key is required. Add it."
    if detail["type"] == "value_error":
        return key, f"{detail['msg'].removeprefix('Value error, ')}."
    wanted = detail["msg"].replace("Input should", "must").split(", unable to")[0]
    if detail["type"] == "too_long":
        return key, f"has too many entries; the most is {detail['ctx']['max_length']:,}."
    if detail["type"] == "path_type":
        wanted = "must be a path (for records, also a pandas DataFrame or a Hugging Face Dataset)"
    if detail["type"] in ("model_type", "dict_type"):
        wanted = "must hold `key: value` pairs"
    return key, f"{wanted.replace('tuple', 'list')}, not {_shown(detail['input'])}."


def _shown(value: object) -> str:
    """A collection may hold records, so only its type is named."""
    if value is None or isinstance(value, str | Number | PurePath):
        return repr(str(value)[:80])
    return f"a value of type {type(value).__name__}"


def _suggestion(
    schema: type[pydantic.BaseModel], path: list[str], section: type[pydantic.BaseModel] | None
) -> str:
    siblings = list(section.model_fields) if section else []
    name = path[-1].casefold()
    elsewhere = [key for key in _dotted_keys(schema) if key.rpartition(".")[2] == name]
    if name in _dotted_keys(schema) and "." in name:
        return "In a file, write it as {}: {{{}: ...}}.".format(*name.split(".", 1))
    close = difflib.get_close_matches(name, siblings, n=1)
    if found := elsewhere or [".".join([*path[:-1], key]) for key in close]:
        return f"Did you mean {found[0]}?"
    return f"The keys here are {', '.join(siblings)}."


def _dotted_keys(schema: type[pydantic.BaseModel]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield name
        if section := _section_of(field.annotation):
            yield from (f"{name}.{key}" for key in _dotted_keys(section))


def _section_of(annotation: Any) -> type[pydantic.BaseModel] | None:
    if typing.get_origin(annotation) in (dict, tuple, list):
        return None
    for option in (annotation, *typing.get_args(annotation)):
        if isinstance(option, type) and issubclass(option, pydantic.BaseModel):
            return option
    return None
