"""One run at one site: each release is charged, then computed, then noised, then journalled."""

import hashlib
import time
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from fedml_ops import process
from fedml_ops.durable import Arrays
from fedml_ops.errors import RefusedError
from fedml_ops.model import head, latency
from fedml_ops.model.adapter import adapter_digest, adapter_files
from fedml_ops.model.continuation import starts_from
from fedml_ops.model.engines import Engine
from fedml_ops.privacy.noise import Mechanism, Randomness
from fedml_ops.protocol.compression import Compressor
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.release import SitePlan
from fedml_ops.protocol.scores import Counts
from fedml_ops.site.journal import RunJournal
from fedml_ops.site.ledger import Reservation
from fedml_ops.site.site_data import SiteData
from fedml_ops.site.trainer import LocalTrainer
from fedml_ops.tasks import count_layout, label_task
from fedml_ops.tasks.base import CountLayout, Floats, Labels
from fedml_ops.tasks.learner import Learner, invented_pace

KEPT_DIGITS = 16


class SiteRun:
    """Each release comes back empty if it was charged, and then lost in a crash."""

    def __init__(
        self, journal: RunJournal, data: SiteData, engine: Engine, reservation: Reservation
    ) -> None:
        self.journal, self.reservation = journal, reservation
        self._split, self._engine = data.split, engine
        self._is_private = not data.config.is_stand_in
        self._recipe = journal.request.recipe.for_site(reservation.plan.site)
        self._weights: Weights = {}
        self._charged = set(reservation.charged)
        self._phases: dict[int, tuple[LocalTrainer, Compressor]] = {}
        self._latency_ms: float | None = None

    @property
    def _plan(self) -> SitePlan:
        return self.reservation.plan

    @property
    def last_charged(self) -> int | None:
        return max(self._charged, default=None)

    @property
    def needs_keys(self) -> bool:
        return False

    @cached_property
    def _training(self) -> Learner:
        return Learner(self._engine, self._split.train)

    @cached_property
    def _validation(self) -> Learner:
        return Learner(self._engine, self._split.validation)

    def receive(self, arrays: Arrays) -> bool:
        """Takes the weights that changed, and says whether it now holds them all."""
        require_shapes(self._engine, arrays)
        self._weights |= {name: array.astype(np.float32) for name, array in arrays.items()}
        return len(self._weights) == len(self._engine.network.weights)

    def count_labels(self) -> Arrays:
        def release(mechanism: Mechanism) -> Arrays:
            scale = label_task(self._recipe.model.task).histogram_scale(
                len(self._recipe.model.labels)
            )
            counts, noise = self._label_sum(mechanism) / scale, mechanism.release.deviation / scale
            self.journal.histogram = Counts(
                units=self._plan.size.train, values=tuple(counts), noise=noise
            )
            return {"counts": counts, "noise": np.array([noise])}

        return self._once("histogram", 0, release)

    def centre(self, step: int) -> Arrays:
        def release(mechanism: Mechanism) -> Arrays:
            return {"shift": (self._centre_sum(mechanism) / self._plan.size.train).astype("f")}

        return self._once("centre", 0, release, step)

    def train(self, round: int, step: int) -> Arrays:
        def release(mechanism: Mechanism) -> Arrays:
            start, index = time.perf_counter(), self._recipe.phase_index(round)
            trainer, compressor = self._phase(index)
            rounds_done = self._recipe.rounds_of(index).index(round)
            update = compressor.compress(trainer.update(self._weights, mechanism, rounds_done))
            self.journal.drop("gradient")  # Only the last update is ever asked for again.
            self.journal.drop("state")
            self.journal.put(f"state/{index}/optimizer", trainer.optimizer.state())
            self.journal.put(f"state/{index}/compressor", compressor.state())
            return update | self._seconds(round, time.perf_counter() - start)

        if round == 1:
            self._require_parent()
        return self._once("gradient", round, release, step)

    def evaluate(self, round: int) -> Arrays:
        """All that takes time comes before the charge, so that an interrupt loses no score."""
        if round > self._recipe.rounds:
            raise RefusedError(f"Site {self._plan.site!r} has no round {round} in its plan.")
        records, weights = self._split.validation, self._engine.tensors(self._weights)
        adapter = adapter_digest(adapter_files(self._recipe.model, self._weights))
        logits = self._engine.probe_logits(weights).nan_to_num().double().round(decimals=4)
        if self._latency_ms is None:
            # The weights' values do not change the time, so one measurement serves every round.
            self._latency_ms = min(latency.latencies_ms(self._engine, self._weights, repeats=2))
        scoring = (p for kind in ("metrics", "metrics_sum") for p in self._plan.find(kind, round))
        is_due = records.units and any(map(self._is_due, scoring))
        predicted = self._validation.predict(weights) if is_due else records.labels[:0]
        arrays = self._scores(round, predicted)
        self.journal.adapters[round] = adapter
        self.journal.logits[round] = tuple(map(tuple, logits.tolist()))
        memory = {} if self._is_private else {"memory": np.array([process.peak_memory_mb()])}
        return arrays | memory | {"latency": np.array([self._latency_ms]).round(1)}

    def _seconds(self, round: int, elapsed: float) -> Arrays:
        """The time of a round. For private records, that of as many invented ones."""
        if self._is_private:
            releases = [self._plan.releases[at] for at in self._plan.find("gradient", round)]
            passes = sum(release.steps * release.sampling_rate for release in releases)
            reading, step = invented_pace(self._engine, lora=self._recipe.phase(round).lora)
            is_first = round == self._recipe.rounds_of(self._recipe.phase_index(round)).start
            elapsed = self._plan.size.train * (passes * step + (reading if is_first else 0))
        return {"seconds": np.ceil([10 * elapsed]) / 10}

    def _scores(self, round: int, predicted: Labels) -> Arrays:
        def release(mechanism: Mechanism) -> Arrays:
            layout = count_layout(self._recipe, round, own=True)
            counts = self._count_sum(mechanism, layout, predicted)
            noise = mechanism.release.deviation
            self.journal.counts[round] = layout.counts(self._plan.size.validation, counts, noise)
            return {"counts": counts}

        arrays = self._once("metrics", round, release) if self._plan.size.validation else {}
        if not arrays:
            self.journal.counts.pop(round, None)
        return arrays

    def _label_sum(self, mechanism: Mechanism) -> Floats:
        records, model = self._split.train, self._recipe.model
        tally = partial(label_task(model.task).histogram, records.labels, classes=len(model.labels))
        return mechanism.step(records.units, lambda units, _: tally(records.shares_of(units))[0])

    def _centre_sum(self, mechanism: Mechanism) -> Floats:
        centre = self._engine.tensors(self._weights)[head.CENTRE]
        return mechanism.step(
            self._split.train.units,
            lambda units, clip: self._training.centre_sum(units, centre, clip).cpu().numpy(),
        )

    def _count_sum(self, mechanism: Mechanism, layout: CountLayout, predicted: Labels) -> Floats:
        """A unit's counts have a norm within the clip by construction."""
        records, is_noised = self._split.validation, mechanism.release.deviation > 0
        count = partial(
            layout.task.counts, records.labels, predicted, layout=layout, bounded=is_noised
        )
        return mechanism.step(records.units, lambda units, _: count(records.shares_of(units)))

    def _is_due(self, position: int) -> bool:
        return position not in self._charged

    def _require_parent(self) -> None:
        """Later rounds' weights are a mean over sites, which no one site can check."""
        if parent := self.journal.parent:
            old = {name: w.astype(np.float32) for name, w in self.journal.get("parent").items()}
            if not starts_from(self._weights, self._recipe.model, old, parent):
                raise RefusedError(
                    f"Site {self._plan.site!r} refuses weights that are not those of the parent."
                )
            self.journal.parent = None
            self.journal.drop("parent")

    def _phase(self, index: int) -> tuple[LocalTrainer, Compressor]:
        if index not in self._phases:
            phase = self._recipe.phases[index]
            trainer = LocalTrainer(self._training, phase, self._plan.size.train)
            trainer.optimizer.restore(self.journal.get(f"state/{index}/optimizer"))
            compressor = Compressor(self._recipe.compression)
            compressor.restore(self.journal.get(f"state/{index}/compressor"))
            self._phases[index] = trainer, compressor
        return self._phases[index]

    def _once(
        self, kind: str, round: int, release: Callable[[Mechanism], Arrays], step: int = 0
    ) -> Arrays:
        """Charges a release and makes it, or repeats what it gave when it was charged."""
        position, journal = self._position(kind, round, step), self.journal
        source = self._source(kind)[:KEPT_DIGITS]
        if position not in self._charged or journal.answered.get(position, source) != source:
            charged = self.reservation.charge(position)  # Which refuses a second time.
            self._charged.update(range(position + 1))
            present = self.reservation.present.get(charged.side)
            arrays = release(Mechanism(charged, self._randomness(position), present))
            journal.put(f"{kind}/{position}", arrays)
            journal.answered[position] = source
        return journal.get(f"{kind}/{position}")

    def _position(self, kind: str, round: int, step: int) -> int:
        if not (positions := self._plan.find(kind, round)[step:]):
            raise RefusedError(
                f"Site {self._plan.site!r} has no budget for a {kind} release in round {round}: "
                "the plan that it reserved does not have one."
            )
        return positions[0]

    def _source(self, kind: str) -> str:
        """The hash of the weights that a release is made from."""
        return "" if kind == "histogram" else _digest(self._weights)

    def _randomness(self, position: int) -> Randomness:
        seed = self._recipe.guarantee.repeatable_seed
        if seed is None:
            return Randomness()
        return Randomness.repeatable(seed, self._plan.site, position)


def require_shapes(engine: Engine, arrays: Mapping[str, Any], *, whole: bool = False) -> None:
    expected = {name: tuple(w.shape) for name, w in engine.network.weights.items()}
    is_wrong = any(a.shape != expected.get(k) or a.dtype != np.float32 for k, a in arrays.items())
    if is_wrong or (whole and len(arrays) < len(expected)):
        raise RefusedError("The coordinator's weights do not have the model's shapes.")


def _digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].tobytes())
    return digest.hexdigest()
