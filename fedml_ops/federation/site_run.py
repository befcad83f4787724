"""One run at one site: each release is charged, then computed, then noised."""

import time
from functools import cached_property

import numpy as np

from fedml_ops import process
from fedml_ops.data.records import SiteData
from fedml_ops.errors import FedmlOpsError, RefusedError
from fedml_ops.federation.compression import Compressor
from fedml_ops.privacy import scoring
from fedml_ops.privacy.ledger import Reservation
from fedml_ops.privacy.noise import Mechanism, Randomness
from fedml_ops.schema.messages import Arrays, Open, Weights
from fedml_ops.schema.release import SitePlan
from fedml_ops.schema.results import Counts
from fedml_ops.training import head, latency
from fedml_ops.training.adapter import adapter_digest, adapter_files
from fedml_ops.training.engines import Engine
from fedml_ops.training.learner import Learner
from fedml_ops.training.local import LocalTrainer


class SiteRun:
    def __init__(
        self, request: Open, data: SiteData, engine: Engine, reservation: Reservation
    ) -> None:
        self.request, self.reservation = request, reservation
        self.counts: dict[int, Counts] = {}
        self.histogram: Counts | None = None
        self.adapters: dict[int, str] = {}
        self._data, self._engine = data, engine
        self._recipe = request.recipe.for_site(reservation.plan.site)
        self._weights: Weights = {}
        self._phases: dict[int, tuple[LocalTrainer, Compressor]] = {}
        self._latency_ms: float | None = None

    @property
    def _plan(self) -> SitePlan:
        return self.reservation.plan

    @cached_property
    def _training(self) -> Learner:
        return Learner(self._engine, self._data.train)

    @cached_property
    def _validation(self) -> Learner:
        return Learner(self._engine, self._data.validation)

    def receive(self, arrays: Arrays) -> None:
        """Takes the weights that changed. The first message must bring them all."""
        weights = self._weights | {name: array.astype(np.float32) for name, array in arrays.items()}
        expected = {name: tuple(w.shape) for name, w in self._engine.classifier.weights.items()}
        if {name: weight.shape for name, weight in weights.items()} != expected:
            raise FedmlOpsError("The coordinator's weights do not have the model's shapes.")
        self._weights = weights

    def count_labels(self) -> Arrays:
        mechanism, records = self._charge("histogram", 0), self._data.train
        exact = scoring.label_counts(records, len(self._recipe.model.labels))
        counts = mechanism.step(records.units, lambda units, clip: exact)
        self.histogram = Counts(
            units=self._plan.size.train, values=tuple(counts), noise=mechanism.release.deviation
        )
        return {"counts": counts}

    def centre(self, step: int) -> Arrays:
        mechanism = self._charge("centre", 0, step)
        centre = self._engine.tensors(self._weights)[head.CENTRE]
        total = mechanism.step(
            self._data.train.units,
            lambda units, clip: self._training.centre_sum(units, centre, clip).cpu().numpy(),
        )
        return {"shift": (total / self._plan.size.train).astype(np.float32)}

    def train(self, round: int) -> Arrays:
        start = time.perf_counter()
        mechanism = self._charge("gradient", round)
        index = self._recipe.phase_index(round)
        if index not in self._phases:
            trainer = LocalTrainer(self._training, self._recipe.phase(round), self._plan.size.train)
            self._phases[index] = trainer, Compressor(self._recipe.compression)
        trainer, compressor = self._phases[index]
        update = compressor.compress(trainer.update(self._weights, mechanism))
        tenths = np.ceil(10 * (time.perf_counter() - start))
        return update | {"seconds": np.array([tenths / 10])}

    def evaluate(self, round: int) -> Arrays:
        arrays: Arrays = {}
        if self._plan.size.validation:
            mechanism, records = self._charge("metrics", round), self._data.validation
            predicted = self._validation.predict(self._engine.tensors(self._weights))
            # A unit's counts have a norm within the clip by construction.
            exact = scoring.count(records, predicted, len(self._recipe.model.labels))
            arrays["counts"] = counts = mechanism.step(records.units, lambda units, clip: exact)
            self.counts[round] = Counts(
                units=self._plan.size.validation,
                values=tuple(counts),
                noise=mechanism.release.deviation,
            )
        self.adapters[round] = adapter_digest(adapter_files(self._recipe.model, self._weights))
        if self._latency_ms is None:
            # The weights' values do not change the time, so one measurement serves every round.
            self._latency_ms = min(latency.latencies_ms(self._engine, self._weights, repeats=2))
        return arrays | {"costs": np.array([self._latency_ms, process.peak_memory_mb()]).round(1)}

    def _charge(self, kind: str, round: int, step: int = 0) -> Mechanism:
        positions = self._plan.find(kind, round)[step:]
        if not positions:
            raise RefusedError(
                f"Site {self._plan.site!r} has no budget for a {kind} release in round {round}: "
                "the plan that it reserved does not have one."
            )
        seed = self._recipe.guarantee.repeatable_seed
        randomness = (
            Randomness()
            if seed is None
            else Randomness.repeatable(seed, self._plan.site, positions[0])
        )
        return Mechanism(self.reservation.charge(positions[0]), randomness)
