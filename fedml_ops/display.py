"""Results as tables, for pandas and for a notebook."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

Facts = Iterable[tuple[str, object]]
"""Titles and their values. A value that is false is left out."""

_MOST_ROWS = 20


class Tabular:
    """A result that is a few facts and a table."""

    def to_frame(self) -> "pd.DataFrame":
        """The result as a pandas DataFrame."""
        import pandas as pd

        return pd.DataFrame(list(self._rows()))

    def _rows(self) -> Iterable[Mapping[str, Any]]:
        raise NotImplementedError

    def _facts(self) -> Facts:
        return ()

    def _shown_frame(self) -> "pd.DataFrame":
        return self.to_frame()

    def _repr_html_(self) -> str:
        facts = [f"<b>{escape(k)}:</b> {escape(str(v))}" for k, v in self._facts() if v]
        if url := getattr(self, "url", None):
            facts.append(f'<a href="{escape(url)}" target="_blank">Open in MLflow</a>')
        table = self._shown_frame().dropna(axis=1, how="all")
        shown = table.to_html(index=False, max_rows=_MOST_ROWS, float_format="{:.5g}".format)
        return f'<div class="tex2jax_ignore"><p>{"<br>".join(facts)}</p>{shown}</div>'
