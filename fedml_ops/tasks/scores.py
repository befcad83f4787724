"""From counts to scores, and from scores to words. Every score that is shown comes from here."""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist

import numpy as np

from fedml_ops.protocol.scores import MOST_LOSS, Z_95, Counts, Estimate, Scores
from fedml_ops.reporting.report import Fact, Paragraph
from fedml_ops.tasks import intervals
from fedml_ops.tasks.base import Metric, Task
from fedml_ops.tasks.entities.counts import span_scores
from fedml_ops.tasks.intervals import class_scores
from fedml_ops.tasks.old_scores import estimate_old_scores

INTERVALS = Paragraph("[ , ] is a 95% interval, from privacy noise and sampling together.", "aside")
_WEAKEST, _MOST_NAMED = 3, 6
_HARDLY_EVER, _AT_BEST = 0.2, 0.5
"""A recall below the first, whose interval ends below the second."""


def estimate_scores(counts: Sequence[Counts]) -> Scores:
    """The scores of several sites' units together, over those units that took part."""
    if not counts[0].attendance.startswith("counted"):
        return estimate_old_scores(counts)
    scales, noise = counts[0].scales, math.hypot(*(part.noise for part in counts))
    values, noises = np.sum([part.values for part in counts], axis=0), noise / np.array(scales)
    right, wrong = ([(value / scales[0], noises[0])] for value in values[:2])
    if len(rest := values[2:]) and not counts[0].of_tokens:
        hits, misses, alarms = rest.reshape(3, -1) / np.c_[[*scales[1:], scales[2]]]
        if counts[0].attendance == "counted_by_class":
            right.append((hits.sum(), math.sqrt(len(hits)) * noises[1]))
            wrong += [(x.sum(), math.sqrt(len(hits)) * noises[2]) for x in (misses, alarms)]
    (right_count, right_noise), (wrong_count, wrong_noise) = _pooled(right), _pooled(wrong)
    accuracy = intervals.noised_ratio(right_count, wrong_count, (right_noise, wrong_noise))
    if counts[0].of_tokens:
        loss, lack = rest / scales[1]
        share = intervals.noised_ratio(loss, lack, (noises[1], noises[1]))
        return Scores(metrics={"accuracy": accuracy, "loss": intervals.scaled(share, MOST_LOSS)})
    if not len(rest):
        return Scores(metrics={"accuracy": accuracy})
    units = max(right_count + wrong_count, 1)
    scores_of = span_scores if counts[0].of_spans else class_scores
    return scores_of(accuracy, hits, misses, alarms, noises[1], noises[2], units)


def _pooled(measures: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """One count and its noise, from independently noised copies of it."""
    values, noises = np.transpose(measures)
    if not noises.all():
        return measures[0]
    return float(np.average(values, weights=noises**-2)), float((noises**-2).sum() ** -0.5)


def best_position(rounds: Sequence[Scores], metric: Metric) -> int:
    """That of the last scores, unless earlier ones beat them by more than the noise.

    The bar rises with the number of rounds, so that noise alone clears it in one run of twenty.
    Sampling is left out, since all are of the same units. A round without `metric` cannot win.
    """
    *earlier, last = rounds
    z = NormalDist().inv_cdf(1 - 0.05 / max(1, len(earlier)))
    best, best_lead = len(earlier), 0.0
    for position, scores in reversed(list(enumerate(earlier))):
        if (own := scores.get(metric.name)) and (final := last.get(metric.name)):
            own, final = metric.merit(own), metric.merit(final)
            noise = math.hypot(scores.noise(metric.name), last.noise(metric.name))
            if (lead := own.value - final.value - z * noise) > best_lead and own.low > 0:
                best, best_lead = position, lead
    return best


def least(scores: Scores, estimate: Estimate, z: float) -> float:
    """What a score is at least: the end of its interval, with `z` deviations of the noise."""
    accuracy = scores["accuracy"]
    in_interval = Z_95 if accuracy.low < accuracy.high else 0
    return estimate.low - (z - in_interval) * (estimate.noise or accuracy.noise)


def label_shares(counts: intervals.Floats, noise: float, units: int) -> intervals.Floats:
    """Of the units, from noised counts. None is nearer to 0 or 1 than the noise can tell."""
    floor = min(max(noise, 1) / units, 0.5)
    return (counts / units).clip(floor, 1 - floor)


def score_text(estimate: Estimate, metric: Metric) -> str:
    return f"{estimate.value:.1f}" if metric.public_only else str(estimate)


def score_facts(title: str, scores: Scores | None, task: Task) -> Iterator[Fact]:
    for metric in task.metrics:
        if not (metric.is_headline and scores and (estimate := scores.get(metric.name))):
            continue
        text = score_text(estimate, metric)
        if metric.name == "accuracy" and (majority := task.majority_accuracy(scores)):
            text += f", against {majority:.3f} for the commonest label"
        yield f"{title} {metric.title}", text


def weakest_classes(scores: Scores | None, labels: Sequence[str]) -> str:
    """The classes whose recall is not known, and then the lowest recalls that are."""
    recalls = scores.of_classes("recall", labels) if scores else {}
    known = sorted((k for k in recalls if recalls[k].is_known), key=lambda k: recalls[k].value)
    unknown = [label for label in recalls if not recalls[label].is_known]
    parts = [f"unknown for {_listed(unknown)} (too few units)"] if unknown else []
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
    return ", ".join(labels[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
