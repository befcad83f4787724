"""Records that a coin puts into a site, or keeps out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.protocol.release import SiteSize
from fedml_ops.site.data.units import record_units
from fedml_ops.site.site_data import SiteData
from fedml_ops.tables.records import Records, Split
from fedml_ops.tasks import label_task

_TOKENS = 6
"""Few enough that the canaries' features, which are means over tokens, stay far apart."""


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
        labels, others = label_task(spec.task).random_labels(count, len(spec.labels), random)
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
