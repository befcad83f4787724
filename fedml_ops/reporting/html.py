"""A report as HTML: a fragment for a notebook, or an interactive page that needs no network."""

import html
from functools import cache
from typing import Any

import jinja2

from fedml_ops.reporting import figures
from fedml_ops.reporting.charts import Plot, Series
from fedml_ops.reporting.report import Report, visible

_MOST_ROWS_IN_A_NOTEBOOK = 20
_BUTTONS = [["toImage", "zoom2d", "pan2d", "resetScale2d"]]
"""Plotly's usual ones include one that uploads the chart."""


def fragment(report: Report) -> str:
    return template("report.html").render(
        blocks=visible(report), most_rows=_MOST_ROWS_IN_A_NOTEBOOK
    )


def page(title: str, report: Report) -> bytes:
    from plotly.offline import get_plotlyjs

    values = {"title": title, "blocks": visible(report), "most_rows": None}
    return template("page.html").render(**values, plotly=get_plotlyjs()).encode()


def paper(title: str, report: Report) -> bytes:
    """A page to print, with no script."""
    values = {"title": title, "blocks": visible(report), "most_rows": None}
    return template("paper.html").render(**values).encode()


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"epsilon": figures.epsilon, "moment": figures.moment}
    environment.filters |= {"kind": lambda block: type(block).__name__, "interactive": _interactive}
    return environment.get_template(name)


def _interactive(plot: Plot) -> str:
    import plotly.graph_objects as go

    layout = {
        "template": "plotly_white",
        "title": {"text": plot.title, "font": {"size": 14}},
        "height": 420,
        "margin": {"l": 60, "r": 10, "t": 50, "b": 50},
        "legend": {"orientation": "h", "y": -0.2},
        "xaxis": {"title": plot.x},
        "yaxis": {"title": plot.y, "automargin": True},
    }
    figure = go.Figure([_trace(series, plot) for series in plot.series], layout)
    if plot.x_scale in ("log", "bytes"):
        figure.update_xaxes(type="log", tickformat="~s" if plot.x_scale == "bytes" else "~g")
    elif plot.x_scale == "whole":
        last = max((series.along("x")[0].max(initial=0) for series in plot.series), default=0)
        figure.update_xaxes(dtick=last // 8 + 1)
    options = {"displaylogo": False, "responsive": True, "modeBarButtons": _BUTTONS}
    return figure.to_html(full_html=False, include_plotlyjs=False, config=options)


def _trace(series: Series, plot: Plot) -> dict[str, Any]:
    trace: dict[str, Any] = {"name": series.name, "marker": {"color": series.colour}}
    for axis in ("x", "y"):
        values, lows, highs = series.along(axis)
        trace[axis] = values.tolist()
        if (lows < highs).any():
            errors = {"arrayminus": (values - lows).tolist(), "array": (highs - values).tolist()}
            trace[f"error_{axis}"] = errors | {"thickness": 1}
    if plot.rows:
        trace |= {"y": [plot.rows[int(row)] for row in trace["y"]], "orientation": "h"}
    if series.kind == "bars":
        return trace | {"type": "bar"}
    if series.kind != "points":
        line = {"steps": {"shape": "hv"}, "dashed": {"dash": "dash"}}.get(series.kind)
        return trace | {"type": "scatter", "mode": "lines", "line": line}
    trace["marker"] |= {"symbol": series.marker, "size": 18 if series.marker == "star" else 9}
    details = (point.details for point in series.points)
    return trace | {
        "type": "scatter",
        "mode": "markers",
        "hovertext": ["<br>".join(html.escape(line, False) for line in own) for own in details],
        "hoverinfo": "text",
        "customdata": [point.url for point in series.points],
    }
