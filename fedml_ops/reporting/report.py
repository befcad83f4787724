"""What a result says, wherever it is shown. Users' text in it always stays text."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    import pandas as pd

    from fedml_ops.reporting.charts import Plot

Fact = tuple[str, object]
"""A title and its value. One whose value is false is left out."""


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Literal["plain", "heading", "aside", "note", "warning"] = "plain"


@dataclass(frozen=True)
class Link:
    text: str
    url: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Grid:
    """A cell that is None has no value."""

    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    marked: Collection[int] = ()
    """The positions of the rows that a page highlights."""


@dataclass(frozen=True)
class Blanks:
    """Lines to fill in by hand, on a page that is printed."""

    titles: Sequence[str]


Block: TypeAlias = "Fact | Paragraph | Grid | Plot | Blanks"
Report = Iterable[Block]


def heading(text: str) -> Paragraph:
    return Paragraph(text, "heading")


def as_notes(lines: Iterable[str]) -> list[Paragraph]:
    return [Paragraph(line, "note") for line in lines]


def as_warnings(lines: Iterable[str]) -> list[Paragraph]:
    """They may count private rows. MLflow gets a report's facts alone, so it never sees them."""
    return [Paragraph(line, "warning") for line in lines]


def visible(report: Report) -> Iterator[Block]:
    """Without the facts that have no value, and the tables that have no rows."""
    for block in report:
        if isinstance(block, tuple) and not block[1]:
            continue
        if not isinstance(block, Grid) or block.rows:
            yield block


class Result:
    """What a command returns. The terminal, a notebook and MLflow all show its `report`."""

    def report(self) -> Report:
        raise NotImplementedError

    def to_frame(self) -> "pd.DataFrame":
        """The result as a pandas DataFrame."""
        import pandas as pd

        return pd.DataFrame(list(self._rows()))

    def _rows(self) -> Iterable[Mapping[str, Any]]:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        from fedml_ops.reporting import html

        url = getattr(self, "url", None)
        return html.fragment([*self.report(), ("MLflow", url and Link("Open in MLflow", url))])
