"""Scores in words, alike at the terminal, in MLflow and in a notebook."""

from collections.abc import Iterator, Sequence

from fedml_ops.protocol.scores import Scores
from fedml_ops.reporting.report import Fact, Paragraph
from fedml_ops.tasks.base import Task

INTERVALS = Paragraph("[ , ] is a 95% interval, from privacy noise and sampling together.", "aside")
_WEAKEST, _MOST_NAMED = 3, 6
_HARDLY_EVER, _AT_BEST = 0.2, 0.5
"""A recall below the first, whose interval ends below the second."""


def score_facts(title: str, scores: Scores | None, task: Task) -> Iterator[Fact]:
    for metric in task.metrics:
        if not (metric.is_headline and scores and (estimate := scores.get(metric.name))):
            continue
        text = f"{estimate.value:.1f}" if metric.public_only else str(estimate)
        if metric.name == "accuracy" and (majority := task.majority_accuracy(scores)):
            text += f", against {majority:.3f} for the commonest label"
        yield f"{title} {metric.title}", text


def weakest_classes(scores: Scores | None, labels: Sequence[str]) -> str:
    """The classes whose recall is not known, and then the lowest recalls that are."""
    recalls = scores.of_classes("recall", labels) if scores else {}
    known = sorted((k for k in recalls if recalls[k].is_known), key=lambda k: recalls[k].value)
    unknown = [label for label in recalls if not recalls[label].is_known]
    parts = [f"unknown for {_listed(unknown)} (too few validation units)"] * bool(unknown)
    return "; ".join([*parts, *(f"{label} {recalls[label]}" for label in known[:_WEAKEST])])


def missed_classes(scores: Scores | None, labels: Sequence[str]) -> str | None:
    """A warning, if any class is hardly ever found."""
    recalls = scores.of_classes("recall", labels).items() if scores else ()
    missed = [label for label, r in recalls if r.value < _HARDLY_EVER and r.high < _AT_BEST]
    if not missed:
        return None
    return (
        f"The model hardly ever finds {_listed(missed)}. `training.metric: macro_f1` favours rare "
        "classes, and more records or a larger ε help them most."
    )


def _listed(labels: Sequence[str]) -> str:
    more = len(labels) - _MOST_NAMED
    return ", ".join(labels[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
