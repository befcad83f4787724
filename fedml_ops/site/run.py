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
from fedml_ops.site.trainer import LocalTrainer
from fedml_ops.tables.records import Split
from fedml_ops.tasks import TASKS
from fedml_ops.tasks.layout import CountLayout
from fedml_ops.tasks.learner import Learner


class SiteRun:
    """Each release comes back empty if it was charged, and then lost in a crash."""

    def __init__(
        self, journal: RunJournal, split: Split, engine: Engine, reservation: Reservation
    ) -> None:
        self.journal, self.reservation = journal, reservation
        self._split, self._engine = split, engine
        self._recipe = journal.request.recipe.for_site(reservation.plan.site)
        self._weights: Weights = {}
        self._charged = set(reservation.charged)
        self._phases: dict[int, tuple[LocalTrainer, Compressor]] = {}
        self._latency_ms: float | None = None

    @property
    def _plan(self) -> SitePlan:
        return self.reservation.plan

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
        return len(self._weights) == len(self._engine.classifier.weights)

    def count_labels(self) -> Arrays:
        def release(mechanism: Mechanism) -> Arrays:
            records, model = self._split.train, self._recipe.model
            tally = partial(TASKS[model.task].histogram, records.labels, classes=len(model.labels))
            scale = tally(records.shares)[1]
            counts = mechanism.step(records.units, lambda at, _: tally(records.shares_of(at))[0])
            counts /= scale
            noise = mechanism.release.deviation / scale
            self.journal.histogram = Counts(
                units=self._plan.size.train, values=tuple(counts), noise=noise
            )
            return {"counts": counts, "noise": np.array([noise])}

        return self._once("histogram", 0, release)

    def centre(self, step: int) -> Arrays:
        def release(mechanism: Mechanism) -> Arrays:
            centre = self._engine.tensors(self._weights)[head.CENTRE]
            total = mechanism.step(
                self._split.train.units,
                lambda units, clip: self._training.centre_sum(units, centre, clip).cpu().numpy(),
            )
            return {"shift": (total / self._plan.size.train).astype(np.float32)}

        return self._once("centre", 0, release, step)

    def train(self, round: int) -> Arrays:
        def release(mechanism: Mechanism) -> Arrays:
            start, index = time.perf_counter(), self._recipe.phase_index(round)
            trainer, compressor = self._phase(index)
            rounds_done = self._recipe.rounds_of(index).index(round)
            update = compressor.compress(trainer.update(self._weights, mechanism, rounds_done))
            self.journal.drop("gradient")  # Only the last update is ever asked for again.
            self.journal.drop("state")
            self.journal.put(f"state/{index}/optimizer", trainer.state())
            self.journal.put(f"state/{index}/compressor", compressor.state())
            tenths = np.ceil(10 * (time.perf_counter() - start))
            return update | {"seconds": np.array([tenths / 10])}

        if round == 1:
            self._require_parent()
        return self._once("gradient", round, release)

    def evaluate(self, round: int) -> Arrays:
        """All that takes time comes before the charge, so that an interrupt loses no score."""
        if round > self._recipe.rounds:
            raise RefusedError(f"Site {self._plan.site!r} has no round {round} in its plan.")
        records, weights = self._split.validation, self._engine.tensors(self._weights)
        adapter = adapter_digest(adapter_files(self._recipe.model, self._weights))
        logits = self._engine.probe.logits(weights).nan_to_num().double().round(decimals=4)
        if self._latency_ms is None:
            # The weights' values do not change the time, so one measurement serves every round.
            self._latency_ms = min(latency.latencies_ms(self._engine, self._weights, repeats=2))
        is_due = not self._charged.issuperset(self._plan.find("metrics", round))
        predicted = self._validation.predict(weights) if is_due else np.empty(0, np.int64)

        def release(mechanism: Mechanism) -> Arrays:
            # A unit's counts have a norm within the clip by construction.
            layout, noise = CountLayout.of(self._recipe, round), mechanism.release.deviation
            count = partial(layout.count, records.labels, predicted, bounded=noise > 0)
            counts = mechanism.step(records.units, lambda units, _: count(records.shares_of(units)))
            units, leaves_out = self._plan.size.validation, self._plan.leaves_out
            self.journal.counts[round] = layout.counts(units, counts, noise, leaves_out)
            return {"counts": counts}

        arrays = self._once("metrics", round, release) if self._plan.size.validation else {}
        self.journal.adapters[round] = adapter
        self.journal.logits[round] = tuple(map(tuple, logits.tolist()))
        return arrays | {"costs": np.array([self._latency_ms, process.peak_memory_mb()]).round(1)}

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
            trainer.restore(self.journal.get(f"state/{index}/optimizer"))
            compressor = Compressor(self._recipe.compression)
            compressor.restore(self.journal.get(f"state/{index}/compressor"))
            self._phases[index] = trainer, compressor
        return self._phases[index]

    def _once(
        self, kind: str, round: int, release: Callable[[Mechanism], Arrays], step: int = 0
    ) -> Arrays:
        """Charges a release and makes it, or repeats what it gave when it was charged."""
        positions = self._plan.find(kind, round)[step:]
        if not positions:
            raise RefusedError(
                f"Site {self._plan.site!r} has no budget for a {kind} release in round {round}: "
                "the plan that it reserved does not have one."
            )
        position, journal = positions[0], self.journal
        source = "" if kind == "histogram" else _digest(self._weights)
        if position not in self._charged or journal.answered.get(position, source) != source:
            charged = self.reservation.charge(position)  # Which refuses a second time.
            self._charged.add(position)
            present = self.reservation.present.get(charged.side)
            arrays = release(Mechanism(charged, self._randomness(position), present))
            journal.put(f"{kind}/{position}", arrays)
            journal.answered[position] = source
        return journal.get(f"{kind}/{position}")

    def _randomness(self, position: int) -> Randomness:
        seed = self._recipe.guarantee.repeatable_seed
        if seed is None:
            return Randomness()
        return Randomness.repeatable(seed, self._plan.site, position)


def require_shapes(engine: Engine, arrays: Mapping[str, Any], *, whole: bool = False) -> None:
    expected = {name: tuple(w.shape) for name, w in engine.classifier.weights.items()}
    is_wrong = any(a.shape != expected.get(k) or a.dtype != np.float32 for k, a in arrays.items())
    if is_wrong or (whole and len(arrays) < len(expected)):
        raise RefusedError("The coordinator's weights do not have the model's shapes.")


def _digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].tobytes())
    return digest.hexdigest()[:16]
