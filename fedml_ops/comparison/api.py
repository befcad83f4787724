"""Runs side by side. It reads what was already released, and so costs no privacy."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from mlflow.entities import Run

from fedml_ops.common.errors import InputError, writing
from fedml_ops.comparison import summaries
from fedml_ops.comparison.results import (
    ComparedRuns,
    Comparison,
    ScoreWeights,
    comparison_files,
    score_titles,
)
from fedml_ops.comparison.summaries import Summary, noise_key, objection, summarise
from fedml_ops.config.loading import validate
from fedml_ops.config.settings import Settings
from fedml_ops.protocol.scores import Z_95, Estimate
from fedml_ops.runs.results import Mean
from fedml_ops.tasks import all_metrics
from fedml_ops.tracking.lookup import experiment_runs, latest_runs, named_run, study_runs
from fedml_ops.tracking.store import Store

_COSTS = {
    "bytes": "bytes_total",
    "train_seconds": "train_seconds",
    "latency_ms": "latency_p50_ms",
    "memory_mb": "peak_memory_mb",
}
"""Our names for MLflow's."""

_LATEST = 10
_Group = list[Summary]


def compare(
    runs: Sequence[str] = (),
    *,
    experiment: str | None = None,
    study: str | None = None,
    baseline: str | None = None,
    weights: Mapping[str, Any] | None = None,
    budget: float | None = None,
    output: Path | str | None = None,
) -> Comparison:
    """Compares finished runs. Those with the same settings become one row of means.

    Without `runs`, `experiment` or `study`, it takes the latest ten.

    Args:
        runs: Runs, each by its id, the start of its id, or its name.
        experiment: Adds every finished run of this experiment.
        study: Adds every finished run of this search.
        baseline: The run against which deltas are taken. Default: the first.
        weights: Of the composite score's parts; see `ScoreWeights`.
        budget: The ε against which that score judges privacy. Default: what each run asked for.
        output: A folder for comparison.csv and the plots.

    Raises:
        InputError: A run cannot be found or compared, or a weight is wrong.
    """
    runs = [runs] if isinstance(runs, str) else runs
    if budget is not None and not 0 < budget < math.inf:
        raise InputError(f"--budget must be an ε above 0, not {budget:g}.")
    score_weights = validate(ScoreWeights, weights or {}, "--weight")

    store = Store(Settings.load())
    chosen = [_comparable(store, reference) for reference in runs]
    base = _comparable(store, baseline) if baseline else None
    chosen += experiment_runs(store, experiment) if experiment else []
    chosen += study_runs(store, study) if study else []
    chosen += [] if runs or experiment or study else latest_runs(store, _LATEST)
    unique = {run.info.run_id: run for run in (*chosen, *filter(None, [base]))}
    left_out = {id: reason for id, run in unique.items() if (reason := objection(run))}
    groups = _groups([summarise(store, run) for id, run in unique.items() if id not in left_out])
    if not groups:
        where = repr(experiment or study) if experiment or study else "this store"
        raise InputError(f"There is no finished run to compare in {where}.")

    keys = _differing_keys([group[0] for group in groups.values()])
    rows = [_row(name, group, keys, score_weights, budget) for name, group in groups.items()]
    base_row = next((row for row in rows if base and base.info.run_id in row.run_ids), rows[0])
    comparison = Comparison(
        rows=tuple(row if row is base_row else _with_deltas(row, base_row) for row in rows),
        baseline=base_row.name,
        weights=score_weights,
        left_out=left_out,
        notes=tuple(notes(rows, base_row, groups)),
    )
    if output is not None:
        _write(comparison, groups, Path(output).expanduser())
    return comparison


def _comparable(store: Store, reference: str) -> Run:
    run = named_run(store, reference)
    if reason := objection(run):
        raise InputError(f"The run {reference!r} cannot be compared: {reason}.")
    return run


def _settings(run: Summary) -> dict[str, str]:
    """A trial that was stopped early is no repeat of one that ran to the end."""
    stopped = {"stopped early": "true"} if run.tags.get("trial_state") == "stopped" else {}
    return run.params | stopped


def _groups(runs: Sequence[Summary]) -> dict[str, _Group]:
    """By the name of the first of them, made unique."""
    groups: dict[object, _Group] = defaultdict(list)
    for run in runs:
        groups[frozenset(_settings(run).items()), run.tags.get("scored_on")].append(run)
    names = Counter(first.name for first, *_ in groups.values())
    return {
        group[0].name + (f" {group[0].id[:8]}" if names[group[0].name] > 1 else ""): group
        for group in groups.values()
    }


def _differing_keys(runs: Sequence[Summary]) -> list[str]:
    """Where privacy is off, its other keys go without saying."""
    settings = [_settings(run) for run in runs]
    keys = []
    for key in sorted(set().union(*settings)):
        apply = [s for s in settings if not (key.startswith("privacy.") and "privacy" in s)]
        if len({values.get(key) for values in apply}) > 1:
            keys.append(key)
    return keys


def _row(
    name: str, group: _Group, keys: Sequence[str], weights: ScoreWeights, budget: float | None
) -> ComparedRuns:
    parts = [summaries.parts(run, budget) for run in group]
    scores = [prefix + name for prefix in ("", "test_") for name in all_metrics()]
    metrics = [
        {name: run.metrics.get(name) for name in scores}
        | {ours: run.metrics.get(theirs) for ours, theirs in _COSTS.items()}
        | {
            "worst_site_accuracy": _worst(run.sites.values()),
            "composite": summaries.score(part, weights),
        }
        for run, part in zip(group, parts, strict=True)
    ]
    last = max(group, key=lambda run: run.metrics.get("total_epsilon", 0))
    return ComparedRuns(
        name=name,
        run_ids=tuple(run.id for run in group),
        settings={key: _settings(group[0]).get(key) for key in keys},
        epsilon=max(run.metrics["epsilon"] for run in group),
        epsilon_alone=max(run.metrics.get("epsilon_alone", 0) for run in group) or None,
        total_epsilon=last.metrics.get("total_epsilon"),
        total_is_certified=last.tags.get("total_epsilon_is") == "certified",
        search_epsilon=last.metrics.get("search_epsilon"),
        search_is_certified=last.tags.get("search_epsilon_is") == "certified",
        public_data=last.tags.get("public_data") == "true",
        metrics=_means(metrics),
        accuracy_noise=last.metrics.get("accuracy_noise"),
        sites=_means([run.sites for run in group]),
        site_noise={s: last.metrics[k] for s in last.sites if (k := noise_key(s)) in last.metrics},
        estimates=estimates(group),
        parts={name: mean.value for name, mean in _means(parts).items()},
    )


def _worst(accuracies: Collection[float | None]) -> float | None:
    known = [accuracy for accuracy in accuracies if accuracy is not None]
    return min(known, default=None) if len(known) == len(accuracies) else None


def _means(runs: Sequence[Mapping[str, float | None]]) -> dict[str, Mean]:
    """Of what every run has."""
    columns = {key: [v for run in runs if (v := run.get(key)) is not None] for key in runs[0]}
    return {key: Mean.of(values) for key, values in columns.items() if len(values) == len(runs)}


def _with_deltas(row: ComparedRuns, base: ComparedRuns) -> ComparedRuns:
    unknown = {name for r in (row, base) for name, e in r.estimates.items() if not e.is_known}
    shared = [name for name in row.metrics if name in base.metrics.keys() - unknown]
    deltas = {name: row.metrics[name].minus(base.metrics[name]) for name in shared}
    if math.isfinite(row.epsilon - base.epsilon):
        deltas["epsilon"] = Mean(value=round(row.epsilon - base.epsilon, 4))
    return row.model_copy(update={"deltas": deltas})


def _mean(repeats: Sequence[Estimate]) -> Estimate:
    """With the interval of one typical repeat."""
    value, low, high = map(
        statistics.mean, zip(*((e.value, *e.interval) for e in repeats), strict=True)
    )
    return Estimate.of(value, (low, high), noise=max(e.noise for e in repeats))


def _write(comparison: Comparison, groups: Mapping[str, _Group], folder: Path) -> None:
    curves = {
        name: {
            round: _mean([run.curve[round] for run in group if round in run.curve])
            for round in sorted(group[0].curve)
        }
        for name, group in groups.items()
    }
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in comparison_files(comparison, curves).items():
            (folder / name).write_bytes(content)


def estimates(group: Sequence[Summary]) -> dict[str, Estimate]:
    """Repeats share their records, so their mean is taken to be no surer than one of them."""
    found = {}
    for key in (*score_titles(), *(f"site/{site}/accuracy" for site in group[0].sites)):
        if len(each := [e for run in group if (e := run.estimate(key))]) == len(group):
            values = [e.value for e in each]
            mean, spread = fmean(values), Z_95 * pstdev(values) / max(1, len(values) - 1) ** 0.5
            down, up = (max(fmean(e.errors[i] for e in each), spread) for i in (0, 1))
            found[key] = Estimate.of(
                mean, (max(0, mean - down), min(1, mean + up)), noise=max(e.noise for e in each)
            )
    return found


def notes(
    rows: Sequence[ComparedRuns], base: ComparedRuns, groups: Mapping[str, Sequence[Summary]]
) -> Iterator[str]:
    others = [row for row in rows if row is not base]
    for tag, key, what in (
        ("scored_on", "accuracy", "scored"),
        ("tested_on", "test_accuracy", "tested"),
    ):
        having = [row for row in rows if key in row.estimates]
        first = groups[base.name][0]
        apart = [r for r in having if not all(_alike(first, run, tag) for run in groups[r.name])]
        if apart and key in base.estimates:
            yield f"{_named(apart)}: {what} on other records than {base.name}."
    for key, title in score_titles().items():
        if (theirs := base.estimates.get(key)) and key.endswith(("accuracy", "macro_f1")):
            scored = ((row, own) for row in others if (own := row.estimates.get(key)))
            if level := [
                row for row, own in scored if not (own.beats(theirs) or theirs.beats(own))
            ]:
                yield (
                    f"{_named(level)}: {title} differs from that of {base.name} by less than their "
                    "noise and sampling error."
                )


def _alike(left: Summary, right: Summary, tag: str) -> bool:
    """A run from before 0.3.0 lacks the tags, and goes by its data's keys."""
    if "scored_on" in left.tags.keys() & right.tags.keys():
        return left.tags.get(tag) == right.tags.get(tag)
    keys = (key for key in left.params.keys() & right.params.keys() if key.startswith("data."))
    return all(left.params[key] == right.params[key] for key in keys)


def _named(rows: Sequence[ComparedRuns]) -> str:
    more = len(rows) - 4
    return "; ".join(row.name for row in rows[:4]) + (f"; and {more} more" if more > 0 else "")
