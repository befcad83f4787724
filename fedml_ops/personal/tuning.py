"""Trains a site's two models: one alone, and one from the federated weights.

Every choice is made on parts of the training units, so the held-out ones stay a fair test.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from fedml_ops.config.pipeline import Pipeline, TrainingConfig
from fedml_ops.model import head
from fedml_ops.model.corpus import Rows
from fedml_ops.model.engines import Engine
from fedml_ops.personal.linear import LinearProblem
from fedml_ops.planning import recipes
from fedml_ops.privacy.noise import Mechanism, Randomness
from fedml_ops.privacy.releases import gradient_release
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.release import SiteSize
from fedml_ops.site.training import LocalTrainer
from fedml_ops.tables.records import Records
from fedml_ops.tasks import label_task, task_of
from fedml_ops.tasks.base import Floats, Labels
from fedml_ops.tasks.learner import Learner, keeps_features, starting_weights
from fedml_ops.tasks.scores import label_shares

FOLDS = 5
_ENOUGH_TO_CHOOSE = 1000
"""Held-out units. A large site needs fewer than all folds."""
_CHECKS, _BATCH, _MOST_CHECKED = 10, 16, 256
_UNCHANGED = "the federated model, which tuning did not improve"
_GENTLER = 0.4
"""The learning rate from federated weights, relative to that from the start."""


@dataclass(frozen=True)
class Tuned:
    weights: Weights
    method: str
    """In words."""
    merit: float
    """On training units that it did not see. It only ranks the results of one way of tuning."""


def tuner_for(pipeline: Pipeline, engine: Engine, records: Records) -> "Tuner":
    return (_HeadTuner if keeps_features(engine) else _StepTuner)(pipeline, engine, records)


def _centred(weights: Weights, learner: Learner) -> Weights:
    if head.CENTRE not in weights:
        return weights
    origin, units = learner.engine.tensors(weights)[head.CENTRE], learner.records.units
    centre = origin + learner.centre_sum(np.arange(units), origin, None) / units
    return weights | {head.CENTRE: centre.float().cpu().numpy()}


class Tuner(ABC):
    def __init__(self, pipeline: Pipeline, engine: Engine, records: Records) -> None:
        self._pipeline, self._engine, self._records = pipeline, engine, records
        self._task = task_of(pipeline)
        self._metric = self._task.metric(recipes.metric_of(pipeline))
        self._order = np.random.default_rng(pipeline.seed).permutation(records.units)

    @cached_property
    def alone(self) -> Tuned:
        return self._from_scratch(starting_weights(self._engine, self._pipeline.seed, None))

    def personal(self, federated: Weights) -> Tuned:
        """It is the site's own model, if the federated weights do not help."""
        tuned = self._from_federated(federated)
        own = replace(self.alone, method="the site's own model, which did better")
        return max(tuned, own, key=lambda one: one.merit)

    @abstractmethod
    def _from_scratch(self, start: Weights) -> Tuned: ...

    @abstractmethod
    def _from_federated(self, federated: Weights) -> Tuned: ...

    def _merit(self, labels: Labels, predicted: Labels) -> float:
        scores = self._task.exact_scores(labels, predicted, len(self._engine.spec.labels))
        return self._metric.merit(scores[self._metric.name]).value


class _HeadTuner(Tuner):
    """For a centred head. Any LoRA weights below it stay as they are."""

    def __init__(self, pipeline: Pipeline, engine: Engine, records: Records) -> None:
        super().__init__(pipeline, engine, records)
        self._learner = Learner(engine, records)
        needed = math.ceil(FOLDS * _ENOUGH_TO_CHOOSE / records.units)
        parts = np.array_split(self._order, FOLDS)[:needed]
        held_out = [records.rows_of(np.sort(units)) for units in parts]
        self._folds = [(np.setdiff1d(np.arange(len(records)), rows), rows) for rows in held_out]
        self._checked: Rows = np.concatenate(held_out)

    def _from_scratch(self, start: Weights) -> Tuned:
        return self._tuned(_centred(start, self._learner))[0]

    def _from_federated(self, federated: Weights) -> Tuned:
        tuned, score = self._tuned(federated)
        predicted = self._learner.predict(self._engine.tensors(federated))[self._checked]
        if self._merit(self._records.labels[self._checked], predicted) > score:
            return Tuned(federated, _UNCHANGED, tuned.merit)
        return tuned

    def _tuned(self, start: Weights) -> tuple[Tuned, float]:
        """Also its cross-validated score."""
        records, tensors = self._records, self._engine.tensors(start)
        inputs, task = self._learner.head_inputs(tensors), label_task(self._task.name)
        labels = torch.from_numpy(records.labels).to(inputs.device)
        shares = inputs.new_tensor(records.shares)
        problem = LinearProblem(inputs, labels, shares, tensors[head.WEIGHT], task.loss)
        best = problem.cross_validated(self._folds)
        fit = problem.fit(np.arange(len(records)), best.penalty, best.fit)
        logits, truth = best.logits.cpu().numpy(), records.labels[self._checked]
        shifts = self._shifts()
        scores = [self._merit(truth, task.answers.decide(logits + shift)) for shift in shifts]
        weights = start | {head.WEIGHT: problem.weight(fit).float().cpu().numpy()}
        method = f"the head, tuned with a penalty of {best.penalty:.2g} on its change"
        shifted = head.with_bias(weights, shifts[np.argmax(scores)])
        return Tuned(shifted, method, -best.loss), max(scores)

    def _shifts(self) -> list[Floats]:
        """Of the logits. F1 gains from lower thresholds, for rare labels or for all."""
        task, records = label_task(self._task.name), self._records
        classes = len(self._engine.spec.labels)
        if self._metric.name == "accuracy":
            return [np.zeros(classes)]
        counts = task.tally(records.labels, records.shares, classes)
        prior = task.log_prior(label_shares(counts, 0, records.units))
        steps = np.arange(8)
        return [*np.outer(-0.1 * steps, prior), *np.outer(0.25 * steps, np.ones(classes))]


class _StepTuner(Tuner):
    """Takes the task's usual steps, checks the model ten times, and keeps the best."""

    def __init__(self, pipeline: Pipeline, engine: Engine, records: Records) -> None:
        super().__init__(pipeline, engine, records)
        checked, trained = np.split(self._order, [min(records.units // FOLDS, _MOST_CHECKED)])
        self._checked = Learner(engine, records.select(checked))
        self._trained = Learner(engine, records.select(trained))

    def _from_scratch(self, start: Weights) -> Tuned:
        return self._tuned(_centred(start, self._trained), 1)

    def _from_federated(self, federated: Weights) -> Tuned:
        return self._tuned(federated, _GENTLER)

    def _tuned(self, weights: Weights, rate: float) -> Tuned:
        stated = self._pipeline.training.model_dump(include={"epochs", "device"})
        training = TrainingConfig(rounds=_CHECKS, batch_size=_BATCH, **stated)
        plain = Pipeline(
            task=self._task.name, data=self._pipeline.data, training=training, privacy="off"
        )
        size = SiteSize(train=self._trained.records.units, validation=0)
        scale = recipes.scale_of(plain, {"site": size})
        spec = self._engine.spec
        trained = spec.model_copy(update={"rank": 0}) if spec.head == "centred" else spec
        phase = self._task.phases(plain, trained, scale, 1)[-1]
        rates = {key: rate * getattr(phase, key) for key in ("learning_rate", "lora_learning_rate")}
        trainer = LocalTrainer(self._trained, phase.model_copy(update=rates), size.train)
        steps = gradient_release(phase, size, scale.guarantee).model_copy(update={"clip": None})
        randomness = Randomness.repeatable(self._pipeline.seed)
        best = Tuned(weights, _UNCHANGED, self._check(weights))
        for done in range(phase.rounds):
            trainer.update(weights, Mechanism(steps, randomness), done)
            moved = trainer.optimizer.trained.items()
            weights = weights | {name: w.float().cpu().numpy().copy() for name, w in moved}
            if (merit := self._check(weights)) > best.merit:
                best = Tuned(weights, f"tuned for {(done + 1) * steps.steps:,} steps", merit)
        return best

    def _check(self, weights: Weights) -> float:
        predicted = self._checked.predict(self._engine.tensors(weights))
        return self._merit(self._checked.records.labels, predicted)
