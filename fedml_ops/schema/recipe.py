"""A pipeline with every default filled in. It holds public facts only, and is sent to the sites."""

import math
from typing import Literal

from fedml_ops.schema.base import Count, Positive, Probability, Schema
from fedml_ops.schema.release import Accountant


class ModelSpec(Schema):
    """All that is needed to rebuild the model from its trained weights."""

    name: str
    revision: str | None
    fingerprint: str
    """SHA-256 of the pretrained weights."""
    labels: tuple[str, ...]
    pairs: bool
    max_length: Count
    head: Literal["centred", "stock"]
    pool_layers: tuple[int, ...]
    """Ascending positions in the model's hidden states; empty for the stock head."""
    prompt: str | None
    """Appended to each record. The head then reads its mask token, not the mean of all tokens."""
    rank: int
    alpha: Positive
    dropout: float
    train_a: bool
    layers: tuple[int, ...]
    """The layers whose LoRA weights are trained; empty at rank 0."""
    targets: tuple[str, ...]
    """Paths of the modules that have LoRA weights."""


class Compute(Schema):
    """How a site computes; the privacy cost does not depend on it."""

    engine: Literal["auto", "fast", "opacus"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "int8"] = "auto"
    micro_batch_tokens: Count | None = None


class Phase(Schema):
    """Consecutive rounds that train the same weights in the same way."""

    lora: bool
    rounds: Count
    batch_size: Count | None
    """None for full batches."""
    local_steps: Count | None
    local_epochs: Positive | None
    clip: Positive
    share: Positive
    """Of the budget, relative to the other phases and the centre."""
    optimizer: Literal["sgd", "adamw"]
    learning_rate: Positive
    lora_learning_rate: Positive
    server_momentum: float

    def sampling_rate(self, units: int) -> float:
        return min(1.0, self.batch_size / units) if self.batch_size else 1.0

    def steps(self, units: int) -> int:
        """The steps that a site of `units` takes in one round."""
        if self.local_steps:
            return self.local_steps
        return max(1, math.ceil((self.local_epochs or 1) / self.sampling_rate(units) - 1e-9))


class Guarantee(Schema):
    epsilon: Positive | None
    """None without privacy."""
    delta: Probability
    accountant: Accountant
    repeatable_seed: int | None = None


class Compression(Schema):
    bits: int = 32
    top_k: float = 1.0


class Recipe(Schema):
    model: ModelSpec
    compute: Compute
    guarantee: Guarantee
    centre_radii: tuple[Positive, ...]
    """The clipping radius of each step towards the features' mean; empty if none is needed."""
    centre_share: float
    phases: tuple[Phase, ...]
    compression: Compression

    @property
    def rounds(self) -> int:
        return sum(phase.rounds for phase in self.phases)

    def rounds_of(self, index: int) -> range:
        first = 1 + sum(phase.rounds for phase in self.phases[:index])
        return range(first, first + self.phases[index].rounds)

    def phase_index(self, round: int) -> int:
        return next(i for i in range(len(self.phases)) if round in self.rounds_of(i))

    def phase(self, round: int) -> Phase:
        return self.phases[self.phase_index(round)]
