"""How the sites' releases become one: FedAvg of plain ones, or the sum of masked ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from fedml_ops.common import durable
from fedml_ops.common.errors import FedmlOpsError, RefusedError
from fedml_ops.coordinator import replies
from fedml_ops.coordinator.events import Progress
from fedml_ops.coordinator.session import FederatedSession
from fedml_ops.model.networks import AdaptedModel
from fedml_ops.model.optimizer import PhaseOptimizer
from fedml_ops.privacy.noise import grid
from fedml_ops.protocol import messages
from fedml_ops.protocol.masking import CHECK_WORDS, unmasked
from fedml_ops.protocol.messages import Message, Weights
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import Release
from fedml_ops.protocol.scores import Counts, Scores
from fedml_ops.tasks import count_layout, label_task
from fedml_ops.tasks.base import Floats
from fedml_ops.tasks.scores import estimate_scores, label_shares

Update = NDArray[np.float32]


def weighted_mean(
    vectors: Mapping[str, NDArray[np.floating]], units: Mapping[str, int]
) -> NDArray[np.float32]:
    """Sums in the order of the names, so that the order of replies cannot change the result."""
    total = sum(units[name] for name in vectors)
    mean = np.zeros(len(next(iter(vectors.values()))))
    for name in sorted(vectors):
        mean += vectors[name] * (units[name] / total)
    return mean.astype(np.float32)


class ServerOptimizer:
    """Applies one phase's averaged updates to the weights that it trains."""

    def __init__(self, weights: Weights, trained: Sequence[str], momentum: float) -> None:
        self._sizes = {name: weights[name].size for name in trained}
        self._momentum = np.float32(momentum)
        self.velocity = np.zeros(sum(self._sizes.values()), np.float32)

    def step(self, weights: Weights, update: NDArray[np.float32]) -> Weights:
        """New weights. Those that are not trained stay the same objects."""
        self.velocity = self._momentum * self.velocity + update
        parts = np.split(self.velocity, np.cumsum(list(self._sizes.values()))[:-1])
        return weights | {
            name: weights[name] + part.reshape(weights[name].shape)
            for name, part in zip(self._sizes, parts, strict=True)
        }


class Aggregator:
    """Each site adds all of its own noise, and its release is weighted by its units."""

    def __init__(self, session: FederatedSession, recipe: Recipe, save: Callable[[], None]) -> None:
        self._session, self._recipe, self._save = session, recipe, save

    @property
    def _units(self) -> dict[str, int]:
        return {name: plan.size.train for name, plan in self._session.plans.items()}

    def label_shares(self, answers: Mapping[str, Message]) -> Floats | None:
        if not (counts := replies.vectors(answers, "counts", len(self._recipe.model.labels))):
            return None
        noise = math.hypot(*replies.numbers(answers, "noise").values())
        units = sum(self._units[name] for name in counts)
        return label_shares(np.sum(list(counts.values()), 0), noise, units)

    def shift(self, answers: Mapping[str, Message], step: int, size: int) -> Update | None:
        shifts = replies.vectors(answers, "shift", size)
        return weighted_mean(shifts, self._units) if shifts else None

    def update(
        self, state: Progress, round: int, network: AdaptedModel, size: int
    ) -> tuple[Update | None, dict[str, Message]]:
        """The change of the trained weights in the next aggregation, and the sites' answers."""
        step = state.aggregations_done
        request = messages.Train(run_id=self._session.run_id, round=round, step=step)
        answers = self._session.ask(request, state.participants(round), state.weights)
        changes = replies.updates(answers, size)
        return weighted_mean(changes, self._units) if changes else None, answers

    def overall(
        self, round: int, answers: Mapping[str, Message], own: Mapping[str, Counts]
    ) -> tuple[Scores | None, tuple[str, ...]]:
        """The scores of all sites together, and the sites that lost their part in a crash."""
        lost = tuple(n for n in answers if self._session.plans[n].size.validation and n not in own)
        return estimate_scores(list(own.values())) if own and not lost else None, lost


class MaskedAggregator(Aggregator):
    """With shared noise, the coordinator learns only sums over all sites, and takes each step.

    A sum that a lost site left unfinished is skipped.
    """

    @property
    def _units(self) -> dict[str, int]:
        return {name: self._session.plans[name].size.train for name in self._session.members}

    def label_shares(self, answers: Mapping[str, Message]) -> Floats | None:
        model, release = self._recipe.model, self._release("histogram", 0)
        if (counts := self._sum(answers, release, len(model.labels))) is None:
            return None
        scale, units = label_task(model.task).histogram_scale(len(counts)), self._units.values()
        return label_shares(counts / scale, self._noise(release) / scale, sum(units))

    def shift(self, answers: Mapping[str, Message], step: int, size: int) -> Update | None:
        total = self._sum(answers, self._release("centre", 0, step), size)
        return None if total is None else (total / sum(self._units.values())).astype(np.float32)

    def update(
        self, state: Progress, round: int, network: AdaptedModel, size: int
    ) -> tuple[Update | None, dict[str, Message]]:
        phase = self._recipe.phase(round)
        optimizer = PhaseOptimizer(network, phase)
        done = self._recipe.aggregations_before(round) + state.aggregations_done
        if done or state.steps_done:
            optimizer.restore(durable.under("optimizer", state.stepping))
        moved = durable.under("weights", state.stepping) if state.steps_done else {}
        weights = state.weights | {name: w.astype(np.float32) for name, w in moved.items()}
        steps = len(next(iter(self._session.plans.values())).find("gradient", round))
        steps //= phase.aggregations
        for step in range(state.steps_done, steps):
            if step > state.steps_done:
                state.steps_done = step
                self._save()
            in_round = state.aggregations_done * steps + step
            request = messages.Train(run_id=self._session.run_id, round=round, step=in_round)
            answers = self._session.ask(request, weights=weights)
            release = self._release("gradient", round, in_round)
            expected_batch = release.sampling_rate * sum(self._units.values())
            for name, weight in optimizer.trained.items():
                weight.copy_(torch.from_numpy(weights[name]))
            if (total := self._sum(answers, release, size)) is not None:
                optimizer.step(total / expected_batch, done + step / steps)
            moved = {name: w.float().cpu().numpy().copy() for name, w in optimizer.trained.items()}
            weights = weights | {name: w.astype(np.float32) for name, w in moved.items()}
            state.stepping = durable.prefixed("optimizer", optimizer.state())
            state.stepping |= durable.prefixed("weights", moved) if step + 1 < steps else {}
        state.steps_done = 0
        changes = [(weights[name] - state.weights[name]).ravel() for name in optimizer.trained]
        return np.concatenate(changes) if total is not None or steps > 1 else None, answers

    def overall(
        self, round: int, answers: Mapping[str, Message], own: Mapping[str, Counts]
    ) -> tuple[Scores | None, tuple[str, ...]]:
        if not self._recipe.sums_scores:
            return super().overall(round, answers, own)
        if lost := tuple(name for name, answer in answers.items() if "lost" in answer.arrays):
            return None, lost
        layout, release = count_layout(self._recipe, round), self._release("metrics_sum", round)
        units = sum(self._session.plans[name].size.validation for name in answers)
        values = cast(Floats, self._sum(answers, release, layout.size))
        return estimate_scores([layout.counts(units, values, self._noise(release))]), ()

    def _release(self, kind: str, round: int, step: int = 0) -> Release:
        """As the present members make it."""
        plans, members = self._session.plans, self._session.members
        plan = next(iter(plans.values()))
        return plan.releases[plan.find(kind, round)[step]].without(len(plans) - len(members))

    def _noise(self, release: Release) -> float:
        return release.deviation * math.sqrt(len(self._session.members))

    def _sum(self, answers: Mapping[str, Message], release: Release, size: int) -> Floats | None:
        if any("lost" in a.arrays and "masked" not in a.arrays for a in answers.values()):
            return None
        shares = replies.words(answers, size + CHECK_WORDS)
        try:
            return unmasked(shares, grid(release.deviation))
        except RefusedError as error:
            raise FedmlOpsError(f"A sum is lost: {error}.", resumable=False) from None
