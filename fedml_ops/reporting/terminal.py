"""A report at the terminal. Names and messages are shown as they are, never as markup."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedml_ops.reporting.report import Grid, Paragraph, Report, visible

_STYLES = {"heading": "bold", "aside": "dim", "note": "yellow", "warning": "yellow"}


def console(*, as_json: bool) -> Console:
    """With `--json`, what is meant for people goes to stderr."""
    shown = Console(stderr=as_json, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not shown.is_terminal:
        shown.width = 200
    return shown


def show(console: Console, report: Report) -> None:
    """A blank line comes before each heading, and around each table."""
    before = None
    for block in visible(report):
        is_heading = isinstance(block, Paragraph) and block.tone == "heading"
        if before and (is_heading or isinstance(block, Grid) or isinstance(before, Grid)):
            console.print()
        if isinstance(block, Grid):
            console.print(_table(block))
        elif isinstance(block, Paragraph):
            label = f"{block.tone}: " if block.tone in ("note", "warning") else ""
            console.print(label + block.text, style=_STYLES.get(block.tone))
        elif isinstance(block, tuple):
            title, value = block
            console.print(f"{title:<20} {value}", style="yellow" if title == "Warning" else None)
        before = block


def _table(grid: Grid) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(grid.headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in grid.rows:
        table.add_row(*(Text("–" if cell is None else str(cell)) for cell in row))
    return table
