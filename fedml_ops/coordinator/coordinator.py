"""Runs the rounds. The coordinator never sees a record."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedml_ops.common import process
from fedml_ops.coordinator import replies, selection
from fedml_ops.coordinator.aggregation import (
    Aggregator,
    MaskedAggregator,
    ServerOptimizer,
)
from fedml_ops.coordinator.events import Progress, RoundRecord, SiteRound
from fedml_ops.coordinator.session import FederatedSession
from fedml_ops.model import head
from fedml_ops.model.adapter import adapter_digest
from fedml_ops.model.networks import AdaptedModel
from fedml_ops.privacy.totals import model_guarantee
from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import Message, Transport, Weights
from fedml_ops.protocol.receipts import Receipts
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import Release
from fedml_ops.protocol.reports import Lineage
from fedml_ops.protocol.scores import Counts, Scores
from fedml_ops.tasks import count_layout, label_task
from fedml_ops.tasks.scores import estimate_scores

_COSTS = {"latency_ms": "latency", "peak_memory_mb": "memory", "gpu_memory_mb": "gpu_memory"}
"""The fields of a `SiteRound`, and the arrays in which a site sends them."""


@dataclass(frozen=True)
class Round:
    """A finished round, and the weights that it left."""

    record: RoundRecord
    weights: Weights
    adapter: dict[str, bytes]
    ended_at: float


class Coordinator:
    """One run: `open`, then `rounds` for as long as wanted, then always `session.close`.

    `schedule` gives the rounds in which each site trains, and `reused` the releases of an earlier
    run that the starting weights came from. `lineage` and the adapter `parent` are those of a model
    that it continues. A round goes on without the sites that do not answer, as long as `min_sites`
    do. With shared noise, the recipe says how many may be lost.

    Real time and memory would show whose records are long, and when they were drawn. For private
    records it therefore reports its `planned_memory` in MB, and the sites' planned figures.
    """

    def __init__(
        self,
        transport: Transport,
        recipe: Recipe,
        schedule: Mapping[str, tuple[int, ...]],
        *,
        name: str,
        scope: str = "",
        reused: Mapping[str, tuple[Release, ...]] | None = None,
        min_sites: int | None = None,
        receipts: Receipts | None = None,
        lineage: Lineage = (),
        parent: Mapping[str, bytes] | None = None,
        planned_memory: float | None = None,
    ) -> None:
        self.lineage, self.planned_memory = lineage, planned_memory
        self._takes_turns = not (receipts and receipts.real)
        self._recipe, self._name, self._state = recipe, name, Progress(schedule=dict(schedule))
        self._path: Path | None = None
        adapter, requests = messages.adapters_as_arrays([parent] if parent else []), {}
        for site, rounds in schedule.items():
            own = (reused or {}).get(site, ())
            header = messages.Open(recipe=recipe, rounds=rounds, reused=own, lineage=lineage)
            requests[site] = Message(header, adapter)
        needed = len(requests) - recipe.sharing.may_lose if recipe.sharing else min_sites
        self.session = FederatedSession(transport, requests, receipts, scope, needed)
        self._channel = self.session.channel
        kind = MaskedAggregator if recipe.sharing else Aggregator
        self._aggregator = kind(self.session, recipe, self._save)

    def open(self, run_id: str, progress: Path | None = None, title: str = "") -> None:
        """Has every site reserve its plan. The run is saved in `progress`, and resumed from it."""
        self._path = progress
        if progress and progress.exists():
            self._state = Progress.read(progress)
            self._channel.bytes_up = self._state.bytes_up
            self._channel.bytes_down = self._state.bytes_down
        self._clock = max(time.time(), self._state.ended_at)
        self.session.plans, self.session.pledges = self._state.plans, self._state.pledges
        self.session.open(run_id, ": ".join(filter(None, (self._name, title))), self._save)

    def rounds(
        self,
        weights: Weights,
        network: AdaptedModel,
        score_publicly: Callable[[Weights], Scores] | None = None,
    ) -> Iterator[Round]:
        """Trains from `weights`, yielding each round as it ends.

        A resumed run may first yield its last finished round again. `score_publicly`, if given,
        scores a round in place of the sites' validation counts.
        """
        start, state, last = time.perf_counter(), self._state, self._recipe.rounds
        state.weights = state.weights or weights
        if self._recipe.histogram_share and not state.has_counted:
            self._count_labels()
        self._centre()
        if state.record and state.record.round == last and state.record.absent:
            state.record, state.silent = None, ()  # They have yet to vouch for the result.
        for round in range(max(1, state.trained + bool(state.aggregations_done)), last + 1):
            while state.trained < round:
                self._aggregate(round, network)
            adapter = network.adapter(state.weights)
            if state.record is None:
                state.record = self._score(round, adapter_digest(adapter), score_publicly, start)
                self._clock += state.record.seconds
                state.ended_at = self._clock if self.planned_memory else time.time()
                self._save()
            yield Round(state.record, state.weights, adapter, state.ended_at)
            start = time.perf_counter()

    def _save(self) -> None:
        self.session.receipts.save()
        if self._path:
            self._state.bytes_up = self._channel.bytes_up
            self._state.bytes_down = self._channel.bytes_down
            self._state.save(self._path)

    def _count_labels(self) -> None:
        """Has each site release its histogram, and trades turns if the selection is by labels."""
        state, run_id, labels = self._state, self.session.run_id, len(self._recipe.model.labels)
        answers = self.session.ask(
            messages.Histogram(run_id=run_id),
            None,
            state.weights,
            all_needed=not self._recipe.sharing,
        )
        counts = replies.vectors(answers, "counts", labels)
        if (prior := self._recipe.prior) and (
            shares := self._aggregator.label_shares(answers)
        ) is not None:
            state.log_prior = tuple(label_task(self._recipe.model.task).log_prior(shares))
            shift = np.multiply(prior.at_starts(labels), state.log_prior)
            state.weights = head.with_bias(state.weights, shift)
        if self._recipe.selection.kind == "labels":
            histograms = {n: counts.get(n, np.zeros(labels)).tolist() for n in state.schedule}
            moved = selection.by_labels(self._recipe, state.schedule, histograms)
            moves = {n: Message(messages.Reschedule(run_id=run_id, rounds=moved[n])) for n in moved}
            opened = replies.headers_of(self._channel.ask(moves), messages.Opened)
            state.schedule = moved
            state.plans.update({name: reply.plan for name, reply in opened.items()})
        state.has_counted = True
        self._save()

    def _centre(self) -> None:
        """Walks to the features' mean. Each step lands closer, so the next can clip tighter."""
        state = self._state
        for step in range(state.centre_steps, len(self._recipe.centre_radii)):
            request = messages.Centre(run_id=self.session.run_id, step=step)
            centre = state.weights[head.CENTRE]
            answers = self.session.ask(request, weights=state.weights)
            if (shift := self._aggregator.shift(answers, step, len(centre))) is not None:
                centre = centre + shift
            state.weights, state.centre_steps = state.weights | {head.CENTRE: centre}, step + 1
            self._save()

    def _aggregate(self, round: int, network: AdaptedModel) -> None:
        """Makes the round's next aggregation."""
        state, phase = self._state, self._recipe.phase(round)
        if round > 1 and not (state.aggregations_done or state.steps_done):
            self._channel.bytes_up.clear()
            self._channel.bytes_down.clear()
            state.missed = ()
            self.session.ask_back()
        trained = network.trained_names(lora=phase.lora)
        server = ServerOptimizer(state.weights, trained, phase.server_momentum)
        if self._recipe.aggregations_before(round) + state.aggregations_done:
            server.velocity = state.velocity
        update, answers = self._aggregator.update(state, round, network, server.velocity.size)
        if update is not None:
            state.weights = server.step(state.weights, update)
        state.velocity = server.velocity
        state.aggregations_done = (state.aggregations_done + 1) % phase.aggregations
        if state.aggregations_done:
            sent = {name for name, answer in answers.items() if answer.arrays}
            state.missed = tuple(sorted({*state.missed} | {*state.participants(round)} - sent))
        else:
            self._end_training(round, answers)
        self._save()

    def _end_training(self, round: int, answers: Mapping[str, Message]) -> None:
        state = self._state
        if round == self._recipe.rounds and (prior := self._recipe.prior) and state.log_prior:
            state.weights = head.with_bias(state.weights, prior.at_end * np.array(state.log_prior))
        state.train_seconds = replies.numbers(answers, "seconds")
        state.silent = tuple(name for name in state.participants(round) if name not in answers)
        state.trained, state.record = round, None

    def _evaluators(self, round: int) -> list[str]:
        """The sites that are shown the round's weights, and score them if they have the units."""
        invited = [
            name for name in self._state.participants(round) if name not in self._state.silent
        ]
        plans = (
            self.session.plans
            if round == self._recipe.rounds
            else {n: self.session.plans[n] for n in invited}
        )
        return [n for n, p in plans.items() if not p.size.validation or p.find("metrics", round)]

    def _score(
        self,
        round: int,
        adapter_sha256: str,
        score_publicly: Callable[[Weights], Scores] | None,
        start: float,
    ) -> RoundRecord:
        state, evaluators = self._state, self._evaluators(round)
        request = messages.Evaluate(run_id=self.session.run_id, round=round)
        answers = self.session.ask(request, evaluators, state.weights)
        counts, planned = self._counts(round, answers), self.planned_memory
        costs = {key: replies.numbers(answers, array) for key, array in _COSTS.items()}
        seconds = time.perf_counter() - start
        if planned:
            by_site = state.train_seconds.values()
            seconds = sum(by_site) if self._takes_turns else max(by_site, default=0)
        scores, lost = self._aggregator.overall(round, answers, counts)
        untrained = {*state.participants(round)} - {*state.train_seconds}
        absent = {*evaluators} - {*answers} | untrained | {*state.missed}
        return RoundRecord(
            round=round,
            trained_lora=self._recipe.phase(round).lora,
            scores=score_publicly(state.weights) if score_publicly else scores,
            sites={
                name: self._site_round(
                    name, round, counts.get(name), {key: costs[key].get(name) for key in costs}
                )
                for name in state.schedule
            },
            seconds=math.ceil(10 * seconds - 1e-6) / 10,
            peak_memory_mb=planned or process.peak_memory_mb(),
            adapter_sha256=adapter_sha256,
            absent=tuple(name for name in state.schedule if name in absent),
            lost_scores=lost,
        )

    def _counts(self, round: int, answers: Mapping[str, Message]) -> dict[str, Counts]:
        layout = count_layout(self._recipe, round, own=True)
        values = replies.vectors(answers, "counts", layout.size)
        return {
            name: layout.counts(
                plan.size.validation, values[name], plan.releases[position].deviation
            )
            for name, plan in self.session.plans.items()
            if name in values
            for position in plan.find("metrics", round)
        }

    def _site_round(
        self,
        name: str,
        round: int,
        counts: Counts | None,
        costs: Mapping[str, float | None],
    ) -> SiteRound:
        """An absent site may have paid all the same, so ε is that of its plan."""
        plan = self.session.plans[name]
        so_far = model_guarantee(plan, round)
        return SiteRound(
            **dict(so_far) | {"epsilon_alone": so_far.shared_epsilon_alone},
            releases=tuple(r for r in plan.releases if max(r.round, 1) == round),
            scores=estimate_scores([counts]) if counts else None,
            bytes_up=self._channel.bytes_up[name],
            bytes_down=self._channel.bytes_down[name],
            train_seconds=self._state.train_seconds.get(name),
            **costs,
        )
