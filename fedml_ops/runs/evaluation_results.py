"""What `evaluate` returns. All of it is public or was released by a charged mechanism."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import Field

from fedml_ops.common.schema import Schema
from fedml_ops.planning.widths import Widths
from fedml_ops.protocol.charges import Guarantee, Spending
from fedml_ops.protocol.scores import Estimate, Scores
from fedml_ops.reporting.charts import Plot, by_row
from fedml_ops.reporting.report import Grid, Paragraph, Report, Result, as_warnings, heading
from fedml_ops.runs.results import ALL_SITES
from fedml_ops.tasks import all_metrics
from fedml_ops.tasks.paired import signed, verdict
from fedml_ops.tasks.scores import INTERVALS

PUBLIC_FILE = "public file"


class ModelScores(Schema):
    """Those of one model on one set of units."""

    scores: Scores
    difference: Estimate | None
    """Its score less the first model's on the same units, in the evaluation's metric."""


class EvaluatedModel(Schema):
    name: str
    run_id: str | None
    """None for the base model."""
    metric: str = "accuracy"
    overall: ModelScores | None = None
    """At all sites together."""
    sites: dict[str, ModelScores] = Field(default_factory=dict)
    public: ModelScores | None = None
    """On `data.public_validation`, or else on the public test set."""

    @property
    def by_place(self) -> list[tuple[str, ModelScores]]:
        every = ((ALL_SITES, self.overall), *self.sites.items(), (PUBLIC_FILE, self.public))
        return [(where, scored) for where, scored in every if scored]

    @property
    def verdict(self) -> str | None:
        """Against the first model."""
        scored = self.overall or self.public
        if scored is None or (difference := scored.difference) is None:
            return None
        return verdict(difference, all_metrics()[self.metric])


class Evaluation(Guarantee, Result):
    """Its ε is that of this release, for each unit that it scores, and 0 on public data.

    `to_frame` has a row for each model, at all sites together and at each.
    """

    run_id: str | None
    """None on a dry run, which has no scores."""
    metric: str
    total: Spending
    """What all runs on the data have cost, with this one."""
    models: tuple[EvaluatedModel, ...]
    notes: tuple[str, ...] = ()
    """The sites that stand out."""
    warnings: tuple[str, ...] = ()
    """For the data's owner. They may count private rows, so they are never logged."""
    url: str | None = None
    widths: Widths | None = None
    """Of its intervals, as they were forecast."""

    def report(self) -> Report:
        (first, *others), title = self.models, all_metrics()[self.metric].title
        yield from as_warnings(self.warnings)
        if self.run_id is None:
            yield heading(f"Would score {', '.join(model.name for model in self.models)}")
            yield from self.widths.report() if self.widths else ()
        else:
            yield self._table(title)
            yield heading(f"Evaluation {self.run_id}")
        for model in others:
            found = model.verdict
            yield "Difference", found and f"{model.name} less {first.name}, {title} {found}"
        yield from (("Stands out", note) for note in self.notes)
        yield (
            "This evaluation",
            self.in_words() if self.epsilon else "exact and free, on public data",
        )
        total = "All runs on the data" if self.run_id else "All runs would cost"
        yield total, self.total.epsilon and self.total
        if self.run_id:
            yield INTERVALS
        if self.run_id and self.epsilon and others:
            apart = (
                "A difference is estimated by itself, so it may not equal the gap between scores."
            )
            yield Paragraph(apart, "aside")

    def charts(self) -> list[Plot]:
        places, title = (
            [place for place, _ in self.models[0].by_place],
            all_metrics()[self.metric].title,
        )
        each = {model.name: [scored for _, scored in model.by_place] for model in self.models}
        scores = {name: [one.scores.get(self.metric) for one in own] for name, own in each.items()}
        gains = {name: [one.difference for one in own] for name, own in each.items()}
        charts = [by_row(f"{title}, with 95% intervals", places, scores)]
        if len(each) > 1:
            charts.append(by_row("less the first model's, on the same units", places, gains))
        return charts

    def _table(self, title: str) -> Grid:
        (first, *others), rows = self.models, list[Sequence[object]]()
        for same in zip(*(model.by_place for model in self.models), strict=True):
            scores = (scored.scores.get(self.metric) for _, scored in same)
            gains = (one.difference and signed(one.difference) for _, one in same[1:])
            rows.append((same[0][0], *scores, *gains))
        if "loss" in first.by_place[0][1].scores.metrics:
            other = "accuracy" if self.metric == "loss" else "loss"
            scores = (model.by_place[0][1].scores.get(other) for model in self.models)
            rows.append((f"{other}, {first.by_place[0][0]}", *scores, *[None] * len(others)))
        gaps = [f"{m.name} less {first.name}" if others[1:] else "difference" for m in others]
        return Grid((title, *(model.name for model in self.models), *gaps), rows)

    def _rows(self) -> Iterator[dict[str, Any]]:
        for model in self.models:
            for where, scored in model.by_place:
                row: dict[str, Any] = {"model": model.name, "site": where}
                named = {m: scored.scores.get(m) for m in ("accuracy", self.metric, "loss")}
                for name, estimate in (named | {"difference": scored.difference}).items():
                    row |= estimate.columns(name) if estimate else {}
                yield row
