"""A report as Markdown, for MLflow's descriptions and the model card."""

import re
from collections.abc import Iterable

from fedml_ops.reporting.report import Fact, Grid, Paragraph, Report, visible

_INTERVAL = r"\[[-+−\d. ]*,[-+−\d. ]*\](?![(\[:])"
_MARKUP = re.compile(rf"({_INTERVAL})|[\\`*\[\]<>|&~#!$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def text(value: object) -> str:
    """Escapes all markup. An interval that cannot start a link keeps its brackets."""
    return _MARKUP.sub(lambda mark: mark[1] or f"&#{ord(mark[0])};", " ".join(str(value).split()))


def document(title: str, report: Report) -> str:
    parts = [f"# {text(title)}"]
    for block in visible(report):
        if isinstance(block, Grid):
            lines = [block.headers, ["---"] * len(block.headers), *block.rows]
            parts.append("\n".join(f"| {' | '.join(map(text, line))} |" for line in lines))
        elif isinstance(block, Paragraph):
            parts.append(f"## {text(block.text)}" if block.tone == "heading" else text(block.text))
        elif isinstance(block, tuple):
            parts.append(_fact(block))
    return "\n\n".join(parts) + "\n"


def description(report: Report, links: Iterable[tuple[str, str]] = (), lead: str = "") -> str:
    """The report's facts alone. `lead` and the links come first: MLflow folds the rest away."""
    lines = [_fact(block) for block in visible(report) if isinstance(block, tuple)]
    linked = " · ".join(f"[{text(title)}]({target})" for title, target in links)
    return "\n\n".join(filter(None, [lead and f"**{text(lead)}**", linked, "\n".join(lines)]))


def _fact(fact: Fact) -> str:
    return f"- **{fact[0]}:** {text(fact[1])}"
