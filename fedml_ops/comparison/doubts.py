"""How sure a row's scores are, and when a difference between rows shows nothing."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, pstdev

from fedml_ops.comparison.results import ComparedRuns
from fedml_ops.comparison.summaries import Summary
from fedml_ops.protocol.scores import Z_95, Estimate
from fedml_ops.tasks import ranking_metrics


def score_titles() -> dict[str, str]:
    """By the scores' names in MLflow."""
    titles = ranking_metrics()
    return titles | {f"test_{name}": f"test {title}" for name, title in titles.items()}


def estimates(group: Sequence[Summary]) -> dict[str, Estimate]:
    """Repeats share their records, so their mean is taken to be no surer than one of them."""
    found = {}
    for key in (*score_titles(), *(f"site/{site}/accuracy" for site in group[0].sites)):
        if len(each := [e for run in group if (e := run.estimate(key))]) == len(group):
            values = [e.value for e in each]
            mean, spread = fmean(values), Z_95 * pstdev(values) / max(1, len(values) - 1) ** 0.5
            down, up = (max(fmean(e.errors[i] for e in each), spread) for i in (0, 1))
            found[key] = Estimate(value=mean, low=max(0, mean - down), high=min(1, mean + up))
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
    return "; ".join(row.name for row in rows[:4]) + f"; and {more} more" * (more > 0)
