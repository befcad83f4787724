"""What `evaluate` returns. All of it is public or was released by a charged mechanism."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from fedml_ops.display import Facts, Tabular
from fedml_ops.protocol.charges import Guarantee, Spending
from fedml_ops.protocol.scores import Estimate, Scores
from fedml_ops.runs.results import ALL_SITES
from fedml_ops.schema import Schema
from fedml_ops.tasks import ranking_metrics
from fedml_ops.tasks.paired import is_gain, signed

PUBLIC_FILE = "public file"


class Standing(Schema):
    """One model on one set of units."""

    scores: Scores
    difference: Estimate | None
    """Its score less the first model's on the same units, in the evaluation's metric."""


class EvaluatedModel(Schema):
    name: str
    run_id: str
    overall: Standing | None = None
    """At all sites together."""
    sites: dict[str, Standing] = Field(default_factory=dict)
    public: Standing | None = None
    """On `data.public_validation`, or else on the public test set."""

    @property
    def standings(self) -> list[tuple[str, Standing]]:
        every = ((ALL_SITES, self.overall), *self.sites.items(), (PUBLIC_FILE, self.public))
        return [(where, standing) for where, standing in every if standing]

    @property
    def verdict(self) -> str | None:
        """Against the first model."""
        standing = self.overall or self.public
        if standing is None or (difference := standing.difference) is None:
            return None
        word = "better" if is_gain(difference) else "worse" if difference.high < 0 else None
        return f"{signed(difference)}: {word or 'no clear difference'}"


class Evaluation(Guarantee, Tabular):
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

    def _facts(self) -> Facts:
        yield from summary(self)
        yield from (("Warning", warning) for warning in self.warnings)

    def _rows(self) -> Iterator[dict[str, Any]]:
        for model in self.models:
            for where, standing in model.standings:
                row: dict[str, Any] = {"model": model.name, "site": where}
                named = {m: standing.scores.get(m) for m in ("accuracy", self.metric, "loss")}
                for name, estimate in (named | {"difference": standing.difference}).items():
                    row |= estimate.columns(name) if estimate else {}
                yield row


def rows(evaluation: Evaluation) -> list[dict[str, Any]]:
    return list(evaluation._rows())


def summary(evaluation: Evaluation) -> Facts:
    """What the terminal, MLflow and a notebook all say of an evaluation."""
    first, *others = evaluation.models
    title = ranking_metrics()[evaluation.metric]
    for model in others:
        yield (
            "Difference",
            model.verdict and f"{model.name} less {first.name}, {title} {model.verdict}",
        )
    yield from (("Stands out", note) for note in evaluation.notes)
    cost = evaluation.in_words()
    yield "This evaluation", cost if evaluation.epsilon else "exact and free, on public data"
    yield "All runs on the data", evaluation.total.epsilon and evaluation.total
