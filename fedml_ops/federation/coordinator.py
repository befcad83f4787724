"""Runs the rounds. The coordinator never sees a record."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fedml_ops import process
from fedml_ops.errors import FedmlOpsError
from fedml_ops.federation import selection
from fedml_ops.federation.aggregation import ServerOptimizer, weighted_mean
from fedml_ops.federation.channel import Channel
from fedml_ops.federation.compression import decompress
from fedml_ops.federation.transport import Transport
from fedml_ops.privacy import accounting, scoring
from fedml_ops.schema import messages
from fedml_ops.schema.messages import Message, Weights
from fedml_ops.schema.recipe import Recipe
from fedml_ops.schema.release import Release, SitePlan
from fedml_ops.schema.results import (
    Counts,
    RoundRecord,
    Scores,
    SignedReport,
    SiteQuote,
    SiteRound,
)
from fedml_ops.training import head
from fedml_ops.training.adapter import adapter_digest, adapter_files
from fedml_ops.training.classifier import Classifier


@dataclass(frozen=True)
class Round:
    """A finished round, and the weights that it left."""

    record: RoundRecord
    weights: Weights
    adapter: dict[str, bytes]


class Coordinator:
    """One run: `open`, then `rounds` for as long as wanted, then always `close`.

    `schedule` gives the rounds in which each site trains, and `reused` the releases of an earlier
    run that the starting weights came from.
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
    ) -> None:
        self._channel, self._recipe, self._schedule = Channel(transport), recipe, schedule
        self._name, self._scope, self._reused = name, scope, reused or {}
        self._plans: dict[str, SitePlan] = {}

    def quote(self) -> dict[str, SiteQuote]:
        """Has every site price its plan. Nothing is reserved."""
        quotes = {}
        for name, opened in self._open("quote", dry_run=True).items():
            if opened.cost is None:
                raise FedmlOpsError(f"Site {name!r} did not say what its plan costs.")
            before, after = opened.cost
            epsilon = accounting.plan_epsilon(opened.plan)
            quotes[name] = SiteQuote(plan=opened.plan, epsilon=epsilon, before=before, after=after)
        return quotes

    def open(self, run_id: str) -> None:
        """Has every site reserve its plan."""
        replies = self._open(run_id, dry_run=False)
        self._plans = {name: opened.plan for name, opened in replies.items()}

    def rounds(
        self,
        weights: Weights,
        classifier: Classifier,
        score_publicly: Callable[[Weights], Scores] | None = None,
    ) -> Iterator[Round]:
        """Trains from `weights`, yielding each round as it ends.

        `score_publicly`, if given, scores a round in place of the sites' validation counts.
        """
        start = time.perf_counter()
        if self._recipe.histogram_share:
            self._count_labels()
        weights = self._centred(weights)
        for index, phase in enumerate(self._recipe.phases):
            trained = classifier.trained_names(lora=phase.lora)
            server = ServerOptimizer(weights, trained, phase.server_momentum)
            for round in self._recipe.rounds_of(index):
                sites = [name for name, rounds in self._schedule.items() if round in rounds]
                updates = self._channel.ask_about(weights, messages.Train(round=round), sites)
                size = server.velocity.size
                changes = {name: decompress(reply.arrays, size) for name, reply in updates.items()}
                weights = server.step(weights, weighted_mean(changes, self._units))

                judges = self._judges(round, sites)
                replies = self._channel.ask_about(weights, messages.Evaluate(round=round), judges)
                counts = self._counts(round, replies)
                scores = scoring.scores(list(counts.values())) if counts else None
                adapter = adapter_files(self._recipe.model, weights)
                record = RoundRecord(
                    round=round,
                    trained_lora=phase.lora,
                    scores=score_publicly(weights) if score_publicly else scores,
                    sites={
                        name: self._site_round(
                            name, round, updates.get(name), replies.get(name), counts.get(name)
                        )
                        for name in self._schedule
                    },
                    seconds=np.ceil(10 * (time.perf_counter() - start)) / 10,
                    peak_memory_mb=process.peak_memory_mb(),
                    adapter_sha256=adapter_digest(adapter),
                )
                yield Round(record, weights, adapter)
                start = time.perf_counter()

    def close(self) -> dict[str, SignedReport]:
        """Frees what the sites did not spend, and returns their signed reports."""
        replies = self._channel.ask(dict.fromkeys(self._schedule, Message(messages.Close())))
        return {
            name: reply.header.signed
            for name, reply in replies.items()
            if isinstance(reply.header, messages.Closed) and reply.header.signed
        }

    @property
    def _units(self) -> dict[str, int]:
        return {name: plan.size.train for name, plan in self._plans.items()}

    def _open(self, run_id: str, *, dry_run: bool) -> dict[str, messages.Opened]:
        def request(name: str) -> messages.Open:
            return messages.Open(
                run_id=run_id,
                run_name=self._name,
                recipe=self._recipe,
                rounds=self._schedule[name],
                scope=self._scope,
                reused=self._reused.get(name, ()),
                roster=tuple(self._schedule),
                dry_run=dry_run,
            )

        return self._ask_for_plans({name: Message(request(name)) for name in self._schedule})

    def _ask_for_plans(self, requests: Mapping[str, Message]) -> dict[str, messages.Opened]:
        replies = self._channel.ask(requests)
        opened = {}
        for name, reply in replies.items():
            if not isinstance(reply.header, messages.Opened):
                raise FedmlOpsError(f"Site {name!r} did not answer with a plan.")
            opened[name] = reply.header
        return opened

    def _count_labels(self) -> None:
        """Has each site release its histogram, and trades turns if the selection is by labels."""
        replies = self._channel.ask(dict.fromkeys(self._schedule, Message(messages.Histogram())))
        if self._recipe.selection.kind == "labels":
            histograms = {name: reply.arrays["counts"].tolist() for name, reply in replies.items()}
            self._schedule = selection.by_labels(self._recipe, self._schedule, histograms)
            moves = {n: Message(messages.Reschedule(rounds=r)) for n, r in self._schedule.items()}
            self._plans = {name: opened.plan for name, opened in self._ask_for_plans(moves).items()}

    def _judges(self, round: int, trained: list[str]) -> list[str]:
        """The sites that are shown the round's weights, and score them if they have the units."""
        invited = self._schedule if round == self._recipe.rounds else trained
        plans = ((name, self._plans[name]) for name in invited)
        return [name for name, p in plans if not p.size.validation or p.find("metrics", round)]

    def _centred(self, weights: Weights) -> Weights:
        """Walks to the features' mean. Each step lands closer, so the next can clip tighter."""
        for step in range(len(self._recipe.centre_radii)):
            replies = self._channel.ask_about(weights, messages.Centre(step=step), self._schedule)
            shifts = {name: r.arrays["shift"].astype(np.float32) for name, r in replies.items()}
            centre = weights[head.CENTRE] + weighted_mean(shifts, self._units)
            weights = weights | {head.CENTRE: centre}
        return weights

    def _counts(self, round: int, replies: Mapping[str, Message]) -> dict[str, Counts]:
        return {
            name: Counts(
                units=plan.size.validation,
                values=tuple(replies[name].arrays["counts"].tolist()),
                noise=plan.releases[position].deviation,
            )
            for name, plan in self._plans.items()
            if name in replies
            for position in plan.find("metrics", round)
        }

    def _site_round(
        self,
        name: str,
        round: int,
        update: Message | None,
        evaluation: Message | None,
        counts: Counts | None,
    ) -> SiteRound:
        plan = self._plans[name]
        latency, memory = evaluation.arrays["costs"].tolist() if evaluation else (None, None)
        return SiteRound(
            epsilon=accounting.plan_epsilon(plan, through_round=round),
            delta=plan.delta,
            releases=tuple(r for r in plan.releases if max(r.round, 1) == round),
            scores=scoring.scores([counts]) if counts else None,
            bytes_up=self._channel.bytes_up.pop(name, 0),
            bytes_down=self._channel.bytes_down.pop(name, 0),
            train_seconds=update.arrays["seconds"].item() if update else None,
            latency_ms=latency,
            peak_memory_mb=memory,
        )
