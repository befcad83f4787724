"""Markdown in which users' names stay text."""

import re
from collections.abc import Iterable, Sequence

_MARKUP = re.compile(r"[\\`*\[\]<>|&~#!$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def text(value: object) -> str:
    return _MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", " ".join(str(value).split()))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def description(facts: Iterable[tuple[str, object]], links: Iterable[tuple[str, str]] = ()) -> str:
    """The facts that have a value. The links come first, since MLflow folds the rest away."""
    lines = [f"- **{title}:** {text(value)}" for title, value in facts if value]
    linked = " · ".join(f"[{text(title)}]({target})" for title, target in links)
    return "\n\n".join(filter(None, [linked, "\n".join(lines)]))
