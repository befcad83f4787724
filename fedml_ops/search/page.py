"""A search's report as one interactive page that needs no network."""

from collections.abc import Callable, Sequence
from html import escape

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from fedml_ops import figures
from fedml_ops.privacy.accounting import round_up
from fedml_ops.search.config import Measure, score_measures, title
from fedml_ops.search.findings import Findings, error_bars, shown
from fedml_ops.search.picture import STYLES
from fedml_ops.search.results import Trial

_SYMBOLS = {"x": "x", "s": "square", "o": "circle", "*": "star"}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white; margin: 0; }
main { max-width: 1240px; margin: 2em auto; padding: 0 1em; }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(380px, 1fr)); gap: 1em; }
.plots > div { min-width: 0; }
table { width: 100%; border-collapse: collapse; font-size: 13px;
  font-variant-numeric: tabular-nums; }
th, td { padding: 3px 10px; text-align: right; border-bottom: 1px solid #ddd; }
td { white-space: nowrap; vertical-align: top; }
:is(td, th):nth-last-child(-n + 2) { text-align: left; white-space: normal;
  overflow-wrap: anywhere; }
.plots .plotly-graph-div { overflow: hidden; }
tr.front { background: #e8f2f9; }
tr.recommended { background: #fcf0d6; font-weight: 600; }
"""


_SCRIPT = """
addEventListener("load", () => document.querySelectorAll(".js-plotly-plot").forEach(plot => {
  Plotly.Plots.resize(plot);
  plot.on("plotly_click", ({points: [point]}) => point.customdata && open(point.customdata));
}));
"""
RunUrl = Callable[[str], str]


def page_html(findings: Findings, summary: Sequence[str], url: RunUrl) -> bytes:
    result = findings.result
    fronts = [_front(findings, x, y, url) for x, y in findings.panels]
    progress = [_hypervolume(findings), _budget(findings), _importance(findings)]
    heading = escape(f"Search {result.study}")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>{heading}</title>
<style>{_STYLE}</style><script>{get_plotlyjs()}</script></head>
<body><main><h1>{heading}</h1>
{"".join(f"<p>{escape(line)}</p>" for line in summary)}
<h2>Front</h2><p>Bars are 95% intervals, from privacy noise and sampling. A trial can be on
the front of all objectives and yet look beaten in a plot of two.
Click a point to open its run.</p>{_plots(fronts)}
<h2>Progress</h2>{_plots(progress)}
<h2>Trials</h2>{_table(findings, url)}
</main><script>{_SCRIPT}</script></body></html>""".encode()


def figure_text(measure: Measure, trial: Trial) -> str:
    if measure not in trial.measures:
        return ""
    value = trial.measures[measure]
    if measure in score_measures():
        return str(trial.estimate(measure))
    return f"{round_up(value, 3):.3f}" if measure == "epsilon" else f"{value:,.10g}"


def _plots(plots: Sequence[go.Figure]) -> str:
    buttons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]]  # Another uploads the chart.
    options = {"displaylogo": False, "responsive": True, "modeBarButtons": buttons}
    parts = (f.to_html(full_html=False, include_plotlyjs=False, config=options) for f in plots)
    return f'<div class="plots">{"".join(parts)}</div>'


def _figure(title: str, x: str, y: str) -> go.Figure:
    return go.Figure(
        layout={
            "template": "plotly_white",
            "title": {"text": title, "font": {"size": 14}},
            "height": 420,
            "margin": {"l": 60, "r": 10, "t": 50, "b": 50},
            "legend": {"orientation": "h", "y": -0.2},
            "xaxis": {"title": x},
            "yaxis": {"title": y},
        }
    )


def _front(findings: Findings, x: Measure | None, y: Measure, url: RunUrl) -> go.Figure:
    figure = _figure("", title(x) if x else "trial", title(y))
    for name, trials in findings.groups.items():
        marker, colour, size = STYLES[name]
        bars = {
            f"error_{axis}": dict(
                zip(("arrayminus", "array"), error_bars(trials, measure), strict=True), thickness=1
            )
            for axis, measure in (("x", x), ("y", y))
            if measure in score_measures()
        }
        figure.add_scatter(
            x=[trial.measures[x] if x else trial.number for trial in trials],
            y=[trial.measures[y] for trial in trials],
            name=name,
            mode="markers",
            marker={"symbol": _SYMBOLS[marker], "color": colour, "size": size + 3},
            hovertext=[_hover(findings, trial) for trial in trials],
            hoverinfo="text",
            customdata=[url(trial.run_id or "") for trial in trials],
            **bars,
        )
    if x and x not in score_measures():
        figure.update_xaxes(type="log", tickformat="~s" if x == "bytes" else "~g")
    return figure


def _hover(findings: Findings, trial: Trial) -> str:
    lines = [f"trial {trial.number}"]
    lines += [f"{key}: {shown(value)}" for key, value in trial.params.items()]
    lines += [f"{title(name)}: {figure_text(name, trial)}" for name in trial.values]
    lines.append(f"ε of the whole search: {findings.result.spent.epsilon:g}")
    return "<br>".join(escape(line, quote=False) for line in lines)


def _hypervolume(findings: Findings) -> go.Figure:
    volumes = findings.hypervolumes
    figure = _figure("Hypervolume over trials", "trial", "share of the observed ranges")
    return figure.add_scatter(x=list(volumes), y=list(volumes.values()), line_shape="hv")


def _budget(findings: Findings) -> go.Figure:
    result = findings.result
    trials = [trial for trial in result.history if trial.measures]
    numbers = [trial.number for trial in trials]
    figure = _figure("Budget spent", "trial", f"ε at δ = {result.spent.delta:g}")
    figure.add_bar(x=numbers, y=[t.measures["epsilon"] for t in trials], name="the model's own")
    figure.add_scatter(x=numbers, y=[t.epsilon_spent for t in trials], name="the search so far")
    if result.spent.limit:
        figure.add_hline(result.spent.limit, line_dash="dash", annotation_text="budget")
    return figure


def _importance(findings: Findings) -> go.Figure:
    title = "Parameter importance" + ("" if findings.importances else ": too few trials to tell")
    figure = _figure(title, "share of the variance (fANOVA)", "")
    for name, shares in findings.importances.items():
        figure.add_bar(x=list(shares.values()), y=list(shares), name=name, orientation="h")
    return figure.update_yaxes(automargin=True)


def _table(findings: Findings, url: RunUrl) -> str:
    """The results come first, and the settings share one cell, so that any space fits the page."""
    result = findings.result
    measures = list(dict.fromkeys([*result.objectives, "epsilon"]))
    headers = ["trial", *measures, "search ε so far", "settings", "state"]
    rows = [f"<tr>{''.join(f'<th>{escape(header)}</th>' for header in headers)}</tr>"]
    for trial in result.history:
        mark = "recommended" if trial == result.recommended else "front" * (trial in result.front)
        texts = [
            *(figure_text(name, trial) for name in measures),
            "" if trial.epsilon_spent is None else figures.epsilon(trial.epsilon_spent),
            ", ".join(f"{key.partition('.')[2]}={shown(v)}" for key, v in trial.params.items()),
            mark or ": ".join(filter(None, (trial.state, trial.reason))),
        ]
        number = str(trial.number)
        if trial.run_id:
            number = f'<a href="{escape(url(trial.run_id))}" target="_blank">{number}</a>'
        cells = "".join(f"<td>{cell}</td>" for cell in (number, *map(escape, texts)))
        rows.append(f'<tr class="{mark}">{cells}</tr>')
    return f"<table>{''.join(rows)}</table>"
