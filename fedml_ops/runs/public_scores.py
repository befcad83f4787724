"""Exact scores on a run's public files, and what is logged beside them."""

from collections.abc import Callable

from fedml_ops.model.engines import Engine
from fedml_ops.model.engines.decoder import DecoderEngine
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.scores import Estimate, Scores
from fedml_ops.runs.log import RunLog
from fedml_ops.tables.records import Dataset, Records
from fedml_ops.tasks import LABEL_TASKS, TASKS
from fedml_ops.tasks.learner import Learner
from fedml_ops.tasks.references import MOST_PROMPTS, Writings


def scorer(engine: Engine, public: Records) -> Callable[[Weights], Scores]:
    public = _scored(engine, public)
    learner = Learner(engine, public)
    task, classes = TASKS[engine.spec.task], len(engine.spec.labels)
    return lambda w: task.exact_scores(public.labels, learner.predict(engine.tensors(w)), classes)


def final_scores(engine: Engine, weights: Weights, dataset: Dataset, log: RunLog) -> Scores | None:
    """Those on the public test set. Without one, the logs are of the public validation set."""
    if not (public := dataset.public_test or dataset.public_validation):
        return None
    tensors, labels = engine.tensors(weights), dataset.labels
    scored = _scored(engine, public)
    predicted = Learner(engine, scored).predict(tensors)
    scores = TASKS[engine.spec.task].exact_scores(scored.labels, predicted, len(labels))
    if isinstance(engine, DecoderEngine):
        written = Writings.of(engine, tensors, public)
        exact = {"bleu": Estimate.of(written.bleu), "rouge_l": Estimate.of(written.rouge_l)}
        scores = Scores(metrics=scores.metrics | exact)
        log.writings(written, None if dataset.public_test else scores)
    else:
        confusion = LABEL_TASKS[engine.spec.task].confusion(public.labels, predicted, labels)
        log.confusion(
            confusion, f"the public {'test' if dataset.public_test else 'validation'} set"
        )
    return scores if dataset.public_test else None


def _scored(engine: Engine, public: Records) -> Records:
    """Scoring a generative model takes about as long as training it on as many records."""
    return public.spaced(MOST_PROMPTS) if isinstance(engine, DecoderEngine) else public
