"""Comparisons and repeats at the terminal."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from fedml_ops import figures
from fedml_ops.cli import output
from fedml_ops.comparison.doubts import score_titles
from fedml_ops.comparison.results import ComparedRuns, Comparison
from fedml_ops.runs.results import Mean, RepeatedRuns
from fedml_ops.tasks import wording

_HEADERS = {
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "worst_site_accuracy": "worst site",
    "test_accuracy": "test",
    "test_macro_f1": "test macro-F1",
    "loss": "loss",
    "test_loss": "test loss",
    "test_bleu": "test BLEU",
    "epsilon": "ε",
    "bytes": "traffic",
    "train_seconds": "seconds",
    "latency_ms": "latency ms",
    "composite": "composite",
}
_MOST_SITES, _MOST_COLUMNS = 12, 6


def show_comparison(console: Console, comparison: Comparison) -> None:
    rows = comparison.rows

    def section(title: str, columns: Mapping[str, Sequence[object]]) -> None:
        """A column with nothing in it is left out."""
        used = {k: cells for k, cells in columns.items() if any(c is not None for c in cells)}
        if used:
            lines = zip((row.name for row in rows), *used.values(), strict=True)
            console.print(output.table((title, *used), lines))
            console.print()

    results: dict[str, Sequence[object]] = {
        _HEADERS[n]: [_figure(n, row.metrics.get(n)) for row in rows] for n in _HEADERS
    }
    for name in _HEADERS.keys() & score_titles().keys():
        results[_HEADERS[name]] = [row.estimates.get(name) for row in rows]
    drowned = {row.name for row in rows if not all(_site_is_known(row, s) for s in row.sites)}
    worst = zip(rows, results[_HEADERS["worst_site_accuracy"]], strict=True)
    results["worst site"] = ["unknown" if row.name in drowned else cell for row, cell in worst]
    results["ε"] = [figures.epsilon(row.epsilon) for row in rows]
    results["ε alone"] = [row.epsilon_alone and figures.epsilon(row.epsilon_alone) for row in rows]
    ids = [row.run_ids[0][:8] + f" ×{len(row.run_ids)}" * (len(row.run_ids) > 1) for row in rows]
    totals = {
        "search ε": [_total(row.search_epsilon or None, row.search_is_certified) for row in rows],
        "data's ε": [
            "public" if row.public_data else _total(row.total_epsilon, row.total_is_certified)
            for row in rows
        ],
    }
    section("Results", {"run": ids} | results | totals)
    settings = {key: [_setting(row.settings[key]) for row in rows] for key in rows[0].settings}
    if len("   ".join(["Settings that differ", *settings])) <= console.width:
        section("Settings that differ", settings)
    elif len(rows) <= _MOST_COLUMNS:
        lines = [(key, *values) for key, values in settings.items()]
        console.print(output.table(("Settings that differ", *(row.name for row in rows)), lines))
        console.print()
    else:
        console.print("Settings that differ", style="bold")
        for position, row in enumerate(rows):
            own = (f"{key}={values[position] or '–'}" for key, values in settings.items())
            console.print(f"{row.name}: {', '.join(own)}")
        console.print()
    deltas = {_HEADERS[n]: [_figure(n, row.deltas.get(n), "+") for row in rows] for n in _HEADERS}
    for position, row in enumerate(rows):
        if drowned & {row.name, comparison.baseline}:
            deltas["worst site"][position] = None
    section(f"Against {comparison.baseline}", deltas)
    sites = list(dict.fromkeys(site for row in rows for site in row.sites))
    shown = sites[:_MOST_SITES]
    section(
        "Accuracy by site",
        {s: [r.estimates.get(f"site/{s}/accuracy") for r in rows] for s in shown},
    )
    if len(sites) > len(shown):
        console.print(f"--output and --json give all {len(sites)} sites.")
    console.print(wording.INTERVALS + " ± is that of a mean over repeats (×n).")
    console.print("The data's ε is that of all runs up to this one; ~ marks an estimate.")
    if any(totals["search ε"]):
        console.print("A model that is picked from a search costs the whole search's ε.")
    if any("composite" in row.metrics for row in rows):
        console.print("A model at chance can have a high composite score: read it with accuracy.")
    for note in comparison.notes:
        console.print(f"note: {note}", style="yellow")
    for run_id, reason in comparison.left_out.items():
        console.print(f"Left out {run_id[:8]}: {reason}.", style="dim")


def show_repeats(console: Console, repeated: RepeatedRuns) -> None:
    say, count = console.print, len(repeated.runs)
    rows: list[Sequence[object]] = [
        (run.run_id, figures.score(run.accuracy), figures.score(run.test_accuracy))
        for run in repeated.runs
    ]
    means = (_figure(name, repeated.means.get(name)) for name in ("accuracy", "test_accuracy"))
    rows.append((f"mean of {count}, ± 95% over repeats", *means))
    say()
    say(output.table(("run", "validation accuracy", "test accuracy"), rows))
    say(f"\nEach model           {repeated.in_words()}")
    if repeated.total.epsilon:
        say(f"All runs on the data {repeated.total}")
    output.link(console, repeated.runs[-1].url)


def repeats_summary(repeated: RepeatedRuns) -> dict[str, Any]:
    """What `run --repeats --json` prints: the last run's keys, with means for its figures."""
    means = {name: mean.value for name, mean in repeated.means.items()}
    return repeated.runs[-1].model_dump() | means | repeated.model_dump()


def _site_is_known(row: ComparedRuns, site: str) -> bool:
    estimate = row.estimates.get(f"site/{site}/accuracy")
    return estimate is None or estimate.is_known


def _setting(value: str | None) -> str | None:
    """A derived number is shown to four digits."""
    return f"{float(value):.4g}" if value and re.fullmatch(r"\d+\.\d{7,}", value) else value


def _total(epsilon: float | None, is_certified: bool) -> str | None:
    return None if epsilon is None else "~" * (not is_certified) + figures.epsilon(epsilon)


def _figure(name: str, mean: Mean | None, sign: str = "") -> str | None:
    if mean is None:
        return None
    if name == "bytes":
        return ("-" if mean.value < 0 else sign) + figures.size(abs(mean.value))
    digits = 1 if name in ("train_seconds", "latency_ms", "composite", "test_bleu") else 3
    interval = "" if mean.interval is None else f" ± {mean.interval:.{digits}f}"
    return f"{mean.value:{sign}.{digits}f}{interval}"
