"""A membership attack by the coordinator, who knows every record and is not told the coins.

An update is close to a multiple of the known records' gradient, plus the gradients of the planted
canaries, plus noise. The attack removes the first and solves for the coins by ridge regression
over all rounds. Any attack gives a valid bound; a better one only gives a higher bound.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedml_ops.common.durable import Arrays
from fedml_ops.coordinator.replies import words
from fedml_ops.model.engines import Engine
from fedml_ops.protocol import messages
from fedml_ops.protocol.compression import decompress
from fedml_ops.protocol.masking import CHECK_WORDS, unmasked
from fedml_ops.protocol.messages import Message, Transport, Weights
from fedml_ops.protocol.recipe import Compression, ModelSpec, Phase, Recipe
from fedml_ops.protocol.release import SiteSize
from fedml_ops.site.data.units import record_units
from fedml_ops.site.declaring import SiteData
from fedml_ops.tables.records import Records, Split
from fedml_ops.tasks import task_named
from fedml_ops.tasks.learner import Learner

_TOKENS = 6
"""Few enough that the canaries' features, which are means over tokens, stay far apart."""
Vector = NDArray[np.float64]

_CLIP_SCALE, _STEP_LENGTH = 0.01, 1e-3
_PARTIAL_SUMS = 32
_SKETCH_SIZE = 8192
"""Longer gradients are hashed to this length to estimate their overlaps, which bounds memory."""


@dataclass(frozen=True)
class Canaries:
    """Heads plants record `i` of `candidates`. Tails plants nothing, or record `count + i`."""

    candidates: Records
    count: int

    @classmethod
    def invent(
        cls, count: int, spec: ModelSpec, tokenizer: Any, random: np.random.Generator, *, swap: bool
    ) -> "Canaries":
        """Random words with random labels. With `swap`, tails plants them with another label."""
        words = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
        drawn = random.choice(words, (count, 1 + spec.pairs, _TOKENS)).tolist()
        texts = [tuple(tokenizer.decode(ids) for ids in record) for record in drawn]
        labels, others = task_named(spec.task).random_labels(texts, len(spec.labels), random)
        if swap:
            texts, labels = texts * 2, np.concatenate([labels, others])
        return cls(record_units(texts, labels), count)

    @property
    def swaps(self) -> bool:
        return len(self.candidates) > self.count

    def part(self, canaries: NDArray[np.int64]) -> "Canaries":
        rows = np.append(canaries, self.count + canaries) if self.swaps else canaries
        return Canaries(self.candidates.select(rows), len(canaries))

    def plant(self, data: SiteData, coins: NDArray[np.bool_]) -> SiteData:
        """The site's training units with the canaries that `coins` choose."""
        added = self.candidates.select(np.flatnonzero([*coins, *~coins][: len(self.candidates)]))
        return with_units(data, added, self.count if self.swaps else self.count // 2)


def with_units(data: SiteData, added: Records, declared: int) -> SiteData:
    """It declares `declared` more training units than before, and no validation."""
    known = data.split.train
    split = Split(Records.together([known, added]), known.select(np.empty(0, np.int64)))
    size = known.units + declared
    return _Planted(data.name, split, data.config, data.identity, declared=size)


@dataclass(frozen=True, kw_only=True)
class _Planted(SiteData):
    """Its declared size sets σ and the divisor, so it must not depend on the coins."""

    declared: int

    @property
    def size(self) -> SiteSize:
        return SiteSize(train=self.declared, validation=0)


def revealing(recipe: Recipe) -> Recipe:
    """The recipe that an attacking coordinator would send. It gets the same σ, batches and ε.

    Small steps of plain SGD, uncompressed, show the noised gradients as they are. No text has an
    unbounded gradient, so the clipping norm is lowered until every canary's is far above it.
    """

    def changed(phase: Phase) -> Phase:
        clip = phase.clip * _CLIP_SCALE
        rates = dict.fromkeys(("learning_rate", "lora_learning_rate"), _STEP_LENGTH / clip)
        return phase.model_copy(update={"clip": clip, "optimizer": "sgd", **rates})

    phases = tuple(map(changed, recipe.phases))
    return recipe.model_copy(update={"phases": phases, "compression": Compression()})


class MembershipAttack:
    """Against one site, or a masked sum. `recipe` is theirs, and `revealing`."""

    def __init__(self, engine: Engine, recipe: Recipe, known: Records, canaries: Canaries) -> None:
        self._engine, self._recipe, self._canaries = engine, recipe, canaries
        self._known = Learner(engine, known)
        self._candidates = Learner(engine, canaries.candidates)
        self._matches = np.zeros(canaries.count)
        self._overlaps = np.zeros((canaries.count, canaries.count))

    def observe(self, round: int, start: Weights, decode: Callable[[int], Vector]) -> None:
        """Takes in the update that came back for the weights `start`. `decode` gets its size."""
        phase, count = self._recipe.phase(round), self._canaries.count
        trained = self._engine.network.trained_names(lora=phase.lora)
        update = decode(sum(start[name].size for name in trained))
        weights = self._engine.tensors(start)

        def gradient(learner: Learner, units: ArrayLike, clip: float | None = phase.clip) -> Vector:
            return (
                learner.gradient_sum(np.asarray(units), weights, trained, clip)
                .double()
                .cpu()
                .numpy()
            )

        def signature(canary: int) -> Vector:
            heads = _unit(gradient(self._candidates, [canary], clip=None))
            if not self._canaries.swaps:
                return heads
            return heads - _unit(gradient(self._candidates, [count + canary], clip=None))

        # Sampling makes the known records' part vary, mostly within the span of a few partial sums.
        units = np.arange(self._known.records.units)
        parts = min(len(units), _PARTIAL_SUMS) if phase.batch_size else 1
        sums = [gradient(self._known, part) for part in np.array_split(units, parts)]
        sums[0] += gradient(self._candidates, np.arange(len(self._canaries.candidates))) / 2
        expected = np.linalg.qr(np.array(sums).T).Q
        surprise = _unit(_without(-update, expected)) * np.sqrt(update.size)
        sketch, sketches = _Sketch(update.size), []
        for canary in range(count):
            direction = _without(signature(canary), expected)
            self._matches[canary] += direction @ surprise
            sketches.append(sketch(direction))
        self._overlaps += np.array(sketches) @ np.array(sketches).T

    def scores(self) -> Vector:
        """Higher for heads. They are standardised, so that sites and runs can be pooled."""
        strengths, axes = np.linalg.eigh(self._overlaps)
        strengths, matches = strengths.clip(min=0), axes.T @ self._matches
        # Noise alone gives a match the variance `strength`. What exceeds that is signal.
        signal = max(0.0, (matches**2 - strengths).sum()) / max((strengths**2).sum(), 1e-30)
        scores = axes @ (matches / (1 + signal * strengths))
        return (scores - scores.mean()) / (scores.std() or 1)


class Eavesdropper:
    """A transport that shows each site's updates to the attack on it."""

    def __init__(self, transport: Transport, attacks: Mapping[str, MembershipAttack]) -> None:
        self._transport, self._attacks = transport, attacks
        self._weights: dict[str, Weights] = {name: {} for name in attacks}

    def exchange(
        self, requests: Mapping[str, bytes], needed: int | None = None
    ) -> dict[str, bytes]:
        replies = self._transport.exchange(requests, needed)
        for name, raw in requests.items():
            request = Message.decode(raw)
            self._weights[name] |= {k: w.astype(np.float32) for k, w in request.arrays.items()}
            if isinstance(request.header, messages.Train):
                update = partial(_decompressed, Message.decode(replies[name]).arrays)
                self._attacks[name].observe(request.header.round, self._weights[name], update)
        return replies


class SumEavesdropper:
    """The same for masked sums. There is one attack, on all the sites' canaries together."""

    def __init__(self, transport: Transport, attack: MembershipAttack) -> None:
        self._transport, self._attack = transport, attack
        self._weights: Weights = {}

    def exchange(
        self, requests: Mapping[str, bytes], needed: int | None = None
    ) -> dict[str, bytes]:
        answers = self._transport.exchange(requests, needed)
        request = Message.decode(next(iter(requests.values())))
        self._weights |= {k: w.astype(np.float32) for k, w in request.arrays.items()}
        if isinstance(request.header, messages.Train):
            shares = {name: Message.decode(answer) for name, answer in answers.items()}
            self._attack.observe(
                request.header.round,
                self._weights,
                lambda size: unmasked(words(shares, size + CHECK_WORDS), spacing=-1),
            )
        return answers


def _decompressed(update: Arrays, size: int) -> Vector:
    return decompress(update, size).astype(np.float64)


class _Sketch:
    """A count sketch, which keeps inner products on average."""

    def __init__(self, size: int) -> None:
        self._signs = np.random.default_rng(0).choice([-1.0, 1.0], size)
        self._buckets = np.arange(size) % _SKETCH_SIZE

    def __call__(self, vector: Vector) -> Vector:
        return np.bincount(self._buckets, self._signs * vector).astype(np.float64)


def _unit(vector: Vector) -> Vector:
    return vector / (np.linalg.norm(vector) or 1)


def _without(vector: Vector, orthonormal_columns: Vector) -> Vector:
    return vector - orthonormal_columns @ (vector @ orthonormal_columns)
