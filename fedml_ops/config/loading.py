"""Reads YAML config files into schemas, with errors that name the key and the fix."""

import copy
import difflib
import re
import typing
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from numbers import Number
from pathlib import Path, PurePath
from typing import Any, TypeVar

import pydantic
import yaml
from pydantic_core import ErrorDetails

from fedml_ops.common.errors import InputError, remedy
from fedml_ops.common.text import decode

Model = TypeVar("Model", bound=pydantic.BaseModel)

MOST_BYTES = 1_000_000
MOST_NODES = 100_000
"""Values in a file, with its aliases expanded."""
MOST_DEPTH = 20

_CHARACTERS_A_NODE = 100
_CODE_FENCE = re.compile(r"^```\w*(?=\s*$)", re.MULTILINE)
_PASTED_SPACES = re.compile(r"(?:^|[:,-])[ \xa0]*\xa0", re.MULTILINE)


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's top-level mapping. See `parse_yaml`."""
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy(error)}") from None
    if len(raw) > MOST_BYTES:
        raise InputError(f"{path} is over {MOST_BYTES:,} bytes. Give a YAML config file.")
    try:
        text, _ = decode(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not {error.encoding}. Save the file as UTF-8."
        ) from None
    except ValueError:
        raise InputError(f"{path} is not a text file. Give a YAML config file.") from None
    config = parse_yaml(_as_typed(text), str(path))
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold lines of `key: value`. `fedml-ops init` has examples.")
    return config


def read_source(
    source: Mapping[str, Any] | Path | str, kind: str
) -> tuple[dict[str, Any], str, Path]:
    """The keys of a file or a mapping, what errors call it, and where its paths start.

    A file's name is the default `name`.
    """
    if isinstance(source, Mapping):
        return dict(source), kind, Path()
    config = read_yaml(path := Path(source).expanduser())
    return config | {"name": config.get("name") or path.stem}, str(path), path.parent


def _as_typed(text: str) -> str:
    """Without the code fence and no-break indentation of a copy from a web page."""
    return _PASTED_SPACES.sub(lambda m: m[0].replace("\xa0", " "), _CODE_FENCE.sub("", text))


def parse_yaml(text: str, origin: str) -> Any:
    """YAML in which every scalar is text, for the schema to convert.

    YAML's own guesses would turn the labels `no` and `1.0` into False and 1. A key with no value,
    or with `null`, is None.
    """
    try:
        node = yaml.compose(text, Loader=yaml.BaseLoader)
        return None if node is None else _value(node, 0, iter(range(MOST_NODES, 0, -1)))
    except RecursionError:
        raise InputError(f"{origin}: nested more than {MOST_DEPTH} levels deep.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not a text file. Give a YAML config file.") from None


def _value(node: yaml.Node, depth: int, allowance: Iterator[int]) -> Any:
    def fail(problem: str, at: yaml.Node = node) -> yaml.YAMLError:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark)

    # A long text counts as several values, or aliases could repeat it beyond any memory.
    extra = len(node.value) // _CHARACTERS_A_NODE if isinstance(node, yaml.ScalarNode) else 0
    if depth > MOST_DEPTH or not next(islice(allowance, extra, None), 0):
        raise fail(f"more than {MOST_DEPTH} levels or {MOST_NODES:,} values, with aliases expanded")
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, depth + 1, allowance) for item in node.value]
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise fail("a key must be a name", key)
        if key.value in own:
            raise fail(f"the key {key.value!r} appears twice; keep one", key)
        value = _value(item, depth + 1, allowance)
        if key.value == "<<" and isinstance(value, dict):
            merged |= value
        else:
            is_null = value in ("", "~", "null") and not item.style
            own[key.value] = None if is_null else value
    return merged | own


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`--set` arguments, such as `training.rounds=3`, by dotted key. Values are YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key.strip() and equals):
            raise InputError(f"--set {assignment}: write KEY=VALUE, such as training.rounds=3.")
        value = parse_yaml(text, f"--set {key}")
        overrides[key.strip()] = None if text.strip() in ("null", "~") else value
    return overrides


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = copy.deepcopy(dict(config))
    for dotted, value in overrides.items():
        *parents, last = dotted.split(".")
        section = result
        for key in parents:
            if not isinstance(section.get(key), dict):
                section[key] = {}
            section = section[key]
        section[last] = value
    return result


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_section = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def validate(schema: type[Model], config: Mapping[str, Any], origin: str) -> Model:
    """`config` as a `schema`, in which a key with no value counts as left out.

    Raises:
        InputError: With one line for each key that is wrong.
    """
    config = _without_empty(config)
    try:
        return schema.model_validate(config)
    except pydantic.ValidationError as error:
        if (respelt := _with_keywords(config, error.errors())) != config:
            return validate(schema, respelt, origin)
        lines = [f"{origin}: {line}" for line in explain(schema, error.errors())]
        raise InputError("\n".join(lines)) from None


def _without_empty(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_empty(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if value is not None
    }


def _with_keywords(config: dict[str, Any], errors: list[ErrorDetails]) -> dict[str, Any]:
    """With keywords such as `PLD` in the case that the schema has them in."""

    def respelt(value: Any, place: tuple[int | str, ...], keyword: str) -> Any:
        if isinstance(value, dict) and place and place[0] in value:
            return value | {place[0]: respelt(value[place[0]], place[1:], keyword)}
        if isinstance(value, list):
            return [respelt(item, (), keyword) for item in value]
        return keyword if isinstance(value, str) and _folded(value) == keyword else value

    for detail in errors:
        keyword = _folded(str(detail["input"])) if detail["type"] == "literal_error" else None
        if keyword and repr(keyword) in detail["ctx"]["expected"]:
            config = respelt(config, detail["loc"], keyword)
    return config


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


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
        problem = detail["msg"].removeprefix("Value error, ")
        return key, problem if problem.endswith((".", "?")) else f"{problem}."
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
