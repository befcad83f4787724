"""What `personalize` returns. Its scores are exact, so it is as private as the records."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedml_ops.common.schema import Schema
from fedml_ops.model.adapter import NO_GUARANTEE
from fedml_ops.protocol.scores import Estimate
from fedml_ops.reporting import figures
from fedml_ops.reporting.report import Grid, Paragraph, Report, Result, as_notes, heading
from fedml_ops.runs.results import ScoredAndTested
from fedml_ops.tasks import task_named
from fedml_ops.tasks.paired import verdict
from fedml_ops.tasks.scores import score_text

MODELS = ("alone", "federated", "personal")
_READING = (
    "The scores have no privacy noise, and cost no ε. Each held-out unit weighs the same. [ , ] is "
    "a 95% interval from sampling; where few records leave it very wide, the score is unknown. "
    "Without a clear difference, either model will do."
)


class Personalization(Schema, Result):
    """A personal model, and the evidence for it. `to_frame` has a row for each of the three.

    Each has its scores as attributes, such as `personal.accuracy` and `alone.test_accuracy`.
    """

    site: str
    folder: Path
    model: str
    """The federated one."""
    task: str
    metric: str
    method: str
    """How the personal model was made."""
    training_units: int
    held_out_units: int
    alone: ScoredAndTested
    federated: ScoredAndTested
    personal: ScoredAndTested
    gain: Estimate | None
    """The personal model's `metric` less that of the site alone, on the held-out units."""
    test_gain: Estimate | None
    notes: tuple[str, ...]

    def report(self) -> Report:
        task, models = task_named(self.task), [getattr(self, name) for name in MODELS]
        places = (
            (f"on {figures.count(self.held_out_units, 'held-out unit')}", "scores", self.gain),
            ("on the public test file", "test_scores", self.test_gain),
        )
        yield from as_notes(self.notes)
        for where, key, _ in places:
            each = [getattr(model, key) for model in models]
            rows = [
                (metric.title, *(score_text(scores[metric.name], metric) for scores in each))
                for metric in task.metrics
                if metric.is_headline and each[0] and each[0].get(metric.name)
            ]
            yield Grid((where, *MODELS), rows)
        yield heading(f"Personal model of {self.site}, in {self.folder}")
        yield "Starts from", self.model
        yield "Training units", f"{self.training_units:,}"
        yield "Result", self.method
        metric = task.metric(self.metric)
        for where, _, gain in places:
            yield "Gain over alone", gain and f"{metric.title} {verdict(gain, metric)}, {where}"
        yield Paragraph(_READING, "aside")
        yield Paragraph(NO_GUARANTEE, "warning")

    def _rows(self) -> Iterator[dict[str, Any]]:
        for name in MODELS:
            model, row = getattr(self, name), dict[str, Any](model=name)
            for prefix, scores in (("", model.scores), ("test_", model.test_scores)):
                for metric in task_named(self.task).metrics:
                    estimate = scores and scores.get(metric.name)
                    row |= estimate.columns(prefix + metric.name) if estimate else {}
            yield row
