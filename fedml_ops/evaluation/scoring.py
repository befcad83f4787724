"""From what the sites released, and from public records, to each model's by_place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import NormalDist

from fedml_ops.evaluation.results import EvaluatedModel, ModelScores
from fedml_ops.model.adapter import adapter_weights
from fedml_ops.model.engines import Engine
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.protocol.scores import PairedCounts
from fedml_ops.registry.trained import TrainedModel
from fedml_ops.tables.records import Records
from fedml_ops.tasks import ranking_metrics, task_named
from fedml_ops.tasks.learner import Learner
from fedml_ops.tasks.paired import PairedScores, exact_pair


def on_public_records(
    models: Sequence[TrainedModel],
    engine_for: Callable[[ModelSpec], Engine],
    records: Records,
    labels: Sequence[str],
    metric: str,
) -> PairedScores:
    given = [
        Learner(engine_for(model.spec), records).answers(adapter_weights(model.adapter), labels)
        for model in models
    ]
    return exact_pair(task_named(models[0].spec.task), records.labels, given, metric, len(labels))


def by_place(
    models: Sequence[EvaluatedModel],
    counts: Mapping[str, PairedCounts],
    together: Sequence[PairedCounts],
    public: PairedScores | None,
) -> Iterator[EvaluatedModel]:
    overall = PairedScores(together) if together else None
    by_site = {site: PairedScores([own]) for site, own in counts.items()}
    for position, model in enumerate(models):
        scored = {
            "overall": overall and _model_scores(overall, position),
            "sites": {site: _model_scores(own, position) for site, own in by_site.items()},
            "public": public and _model_scores(public, position),
        }
        yield model.model_copy(update=scored)


def outliers(models: Sequence[EvaluatedModel], counts: Mapping[str, PairedCounts]) -> Iterator[str]:
    """Where a model does worse than at the other sites. Chance names one in twenty times."""
    for site, own in counts.items() if len(counts) > 1 else ():
        z = NormalDist().inv_cdf(1 - 0.05 / len(counts) / len(models))
        pair = PairedScores([own]), PairedScores([c for s, c in counts.items() if s != site])
        for position, model in enumerate(models):
            here, rest = (scores.scores(position).get(own.metric) for scores in pair)
            if here and rest and rest.beats(here, z):
                yield (
                    f"{model.name} does worse at {site}: {ranking_metrics()[own.metric]} {here}, "
                    f"against {rest} at the other sites"
                )


def _model_scores(paired: PairedScores, position: int) -> ModelScores:
    difference = paired.difference(position) if position else None
    return ModelScores(scores=paired.scores(position), difference=difference)
