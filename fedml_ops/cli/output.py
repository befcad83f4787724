"""How commands print. Names and messages are shown as they are, never as markup."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedml_ops.display import Facts


def console(*, as_json: bool) -> Console:
    """With `--json`, what is meant for people goes to stderr."""
    shown = Console(stderr=as_json, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not shown.is_terminal:
        shown.width = 200
    return shown


def print_json(document: Any) -> None:
    """Prints strict JSON, in which the infinite ε of a run without privacy is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(document), default=str))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        result.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text("–" if cell is None else str(cell)) for cell in row))
    return result


def facts(console: Console, lines: Facts) -> None:
    for title, value in lines:
        if value:
            console.print(f"{title:<20} {value}", style="yellow" if title == "Warning" else None)


def link(console: Console, url: str | None) -> None:
    """A local store has a page only while `ui` serves it."""
    if url:
        console.print(f"\nIn MLflow: {url}")
    if url and not os.environ.get("MLFLOW_TRACKING_URI", "").startswith(("http", "databricks")):
        command = os.environ.get("FEDML_OPS_COMMAND", "fedml-ops")
        console.print(f"The link works while `{command} ui` runs.", style="dim")
