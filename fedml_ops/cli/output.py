"""How commands print. Names and messages are shown as they are, never as markup."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from fedml_ops.protocol.release import Spending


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


def epsilon(value: float) -> str:
    """Three decimals, rounded up."""
    return "∞" if math.isinf(value) else f"{math.ceil(round(value * 1000, 6)) / 1000:.3f}"


def accuracy(value: float | None, noise: float | None = None) -> str:
    """With the half-width of the 95% interval that privacy noise gives it."""
    if value is None:
        return "–"
    return f"{value:.3f} ± {1.96 * noise:.3f}" if noise else f"{value:.3f}"


def size(count: float) -> str:
    return f"{count / 1e6:,.2f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def spending(spent: "Spending") -> str:
    cost = f"ε = {epsilon(spent.epsilon)} at δ = {spent.delta:g}"
    if spent.limit is not None:
        cost += f", of a budget of {spent.limit:g}" + (
            f" for {spent.search}" if spent.search else ""
        )
    reason = spent.reason or "no budget was set beforehand"
    return f"{cost} (guaranteed)" if spent.certified else f"{cost} (an estimate: {reason})"
