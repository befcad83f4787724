"""A run with shared noise. The coordinator learns only sums over all sites, and takes each step."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from fedml_ops import durable
from fedml_ops.coordinator import replies
from fedml_ops.coordinator.coordinator import Coordinator, Update
from fedml_ops.coordinator.events import SiteQuote
from fedml_ops.errors import FedmlOpsError, RefusedError
from fedml_ops.model.adapted import AdaptedModel
from fedml_ops.model.optimizer import PhaseOptimizer
from fedml_ops.privacy.noise import grid
from fedml_ops.protocol import messages
from fedml_ops.protocol.masking import CHECK_WORDS, unmasked
from fedml_ops.protocol.messages import Message
from fedml_ops.protocol.release import Release
from fedml_ops.protocol.scores import Counts, Scores
from fedml_ops.tasks import count_layout, label_task
from fedml_ops.tasks.intervals import Floats
from fedml_ops.tasks.scores import estimate_scores, label_shares


class MaskedCoordinator(Coordinator):
    """Every sum needs every site, so `min_sites` must be None: without one, the run waits."""

    def quote(self) -> dict[str, SiteQuote]:
        quotes = super().quote()
        shares = {n: [r for r in q.plan.releases if r.honest_sites > 1] for n, q in quotes.items()}
        for name, own in shares.items():
            if own != next(iter(shares.values())):
                raise replies.malformed(name, "a plan with other noise than the first site's")
        return quotes

    def _label_shares(self, answers: Mapping[str, Message]) -> Floats:
        model, release = self._recipe.model, self._release("histogram", 0)
        scale, units = (
            label_task(model.task).histogram_scale(len(model.labels)),
            sum(self._units.values()),
        )
        counts = self._sum(answers, release, len(model.labels)) / scale
        return label_shares(counts, self._noise(release) / scale, units)

    def _shift(self, answers: Mapping[str, Message], step: int, size: int) -> Update:
        total = self._sum(answers, self._release("centre", 0, step), size)
        return (total / sum(self._units.values())).astype(np.float32)

    def _update(
        self, round: int, network: AdaptedModel, size: int
    ) -> tuple[Update, dict[str, Message]]:
        state, index = self._state, self._recipe.phase_index(round)
        optimizer = PhaseOptimizer(network, self._recipe.phases[index])
        rounds_done = self._recipe.rounds_of(index).index(round)
        if rounds_done or state.steps_done:
            optimizer.restore(durable.under("optimizer", state.stepping))
        moved = durable.under("weights", state.stepping) if state.steps_done else {}
        weights = state.weights | {name: w.astype(np.float32) for name, w in moved.items()}
        steps = len(next(iter(self.plans.values())).find("gradient", round))
        for step in range(state.steps_done, steps):
            if step > state.steps_done:
                state.steps_done = step
                self._save()
            request = messages.Train(run_id=self._run_id, round=round, step=step)
            answers = self._ask(request, list(self.plans), None, weights)
            release = self._release("gradient", round, step)
            expected_batch = release.sampling_rate * sum(self._units.values())
            gradient = self._sum(answers, release, size) / expected_batch
            for name, weight in optimizer.trained.items():
                weight.copy_(torch.from_numpy(weights[name]))
            optimizer.step(gradient, rounds_done + step / steps)
            moved = {name: w.float().cpu().numpy().copy() for name, w in optimizer.trained.items()}
            weights = weights | {name: w.astype(np.float32) for name, w in moved.items()}
            state.stepping = durable.prefixed("optimizer", optimizer.state())
            state.stepping |= durable.prefixed("weights", moved) if step + 1 < steps else {}
        state.steps_done = 0
        changes = [(weights[name] - state.weights[name]).ravel() for name in optimizer.trained]
        return np.concatenate(changes), answers

    def _overall(
        self, round: int, answers: Mapping[str, Message], own: Mapping[str, Counts]
    ) -> tuple[Scores | None, tuple[str, ...]]:
        if not self._recipe.sums_scores:
            return super()._overall(round, answers, own)
        if lost := tuple(name for name, answer in answers.items() if "lost" in answer.arrays):
            return None, lost
        layout, release = count_layout(self._recipe, round), self._release("metrics_sum", round)
        counts = layout.counts(
            sum(plan.size.validation for plan in self.plans.values()),
            self._sum(answers, release, layout.size),
            self._noise(release),
        )
        return estimate_scores([counts]), ()

    def _release(self, kind: str, round: int, step: int = 0) -> Release:
        plan = next(iter(self.plans.values()))
        return plan.releases[plan.find(kind, round)[step]]

    def _noise(self, release: Release) -> float:
        return release.deviation * math.sqrt(len(self.plans))

    def _sum(self, answers: Mapping[str, Message], release: Release, size: int) -> Floats:
        shares = replies.words(answers, size + CHECK_WORDS)
        try:
            return unmasked(shares, grid(release.deviation))
        except RefusedError as error:
            raise FedmlOpsError(f"A sum is lost: {error}.", resumable=False) from None
