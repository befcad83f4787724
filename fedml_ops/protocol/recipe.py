"""A pipeline with every default filled in. It holds public facts only, and is sent to the sites."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedml_ops.common.schema import Count, Delta, Positive, Probability, Schema, TargetEpsilon
from fedml_ops.protocol.release import Accountant, Adjacency, BatchSampler, require_analysis

DEFAULT_TASK = "classify"
Head = Literal["centred", "stock", "causal"]
LongText = Literal["start", "ends", "chunks", "windows"]
SelectionKind = Literal["all", "random", "size", "labels"]
Precision = Literal["auto", "fp32", "mixed", "int8", "bf16"]
"""`mixed` is fp32 forwards and int8 backwards: predictions are exact, and gradients nearly so."""


Frame = Annotated[str, Field(max_length=10_000)]

GPU_TOKENS = 8192
"""Of a micro-batch on a GPU, if they fit."""
TARGETS_AT_ONCE = 256
"""Those of a causal model whose logits are held at once."""


class ChatFormat(Schema):
    """How a causal model reads and writes a chat. See `model.chat_format`."""

    template: Annotated[str, Field(max_length=200_000)]
    """The tokenizer's own, with a value for all that it takes from outside the chat."""
    gap: Frame
    """White space between the prompt and a reply."""
    closing: Frame
    """What follows a reply, up to and with its end token."""
    ends: Annotated[tuple[Frame, ...], Field(min_length=1)]
    """The tokens at which writing stops. The first ends `closing`; the last is the template's."""


class ChatFrames(Schema):
    """What adapters of format 3 have in place of a template: the texts around a chat's turns."""

    opening: Frame
    """Before the user's first turn, where there is no system message."""
    before_system: Frame
    after_system: Frame = "\n"
    before_earlier_reply: Frame = "\n"
    after_earlier_reply: Frame = "\n"
    before_reply: Frame = "\n"
    end: Annotated[Frame, Field(min_length=1)]
    """The token that ends the reply."""


class ModelSpec(Schema):
    """All that is needed to rebuild the model from its trained weights."""

    name: str
    revision: str | None
    fingerprint: str
    """SHA-256 of the pretrained weights."""
    labels: tuple[str, ...]
    pairs: bool
    max_length: Count
    long_text: LongText = "start"
    max_chunks: Annotated[int, Field(ge=1, le=64)] = 1
    """The most windows of `max_length` tokens that one text is read in."""
    head: Head
    """`causal` is a language model's own, frozen, over its vocabulary."""
    pool_layers: tuple[int, ...]
    """Ascending positions in the model's hidden states; empty for the stock head."""
    pool_first_token: bool = False
    """After each state's mean, the head reads its first token too."""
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
    new_modules: tuple[str, ...] = ()
    """What the stock head needs and the checkpoint lacks, such as a pooler. It is trained too."""
    config_sha256: str | None = None
    """Of the encoder's settings. This and the next are None in an adapter of format 1."""
    tokenizer_sha256: str | None = None
    task: str = DEFAULT_TASK
    chat_format: ChatFormat | ChatFrames | None = None
    """This and the next are for a causal head alone."""
    transposed: bool = False
    """The adapted modules keep their weights as [inputs, outputs], as GPT-2's do."""

    @property
    def pins(self) -> dict[str, str]:
        """The hashes of all in the base model that decides the outputs."""
        hashes = self.fingerprint, self.config_sha256, self.tokenizer_sha256
        named = zip(("weights", "config", "tokenizer"), hashes, strict=True)
        return {part: digest for part, digest in named if digest}

    def unpinned(self) -> Self:
        """As format 1 describes the same model."""
        return self.model_copy(update={"config_sha256": None, "tokenizer_sha256": None})

    @property
    def has_frames(self) -> bool:
        return isinstance(self.chat_format, ChatFrames)

    @property
    def tags_words(self) -> bool:
        """Whether the head answers for each word of overlapping windows, and not for the text."""
        return self.long_text == "windows"

    @property
    def usual_tokens(self) -> int:
        """Of a micro-batch on a CPU. With LoRA, activations are kept for the way back."""
        return 512 if self.layers else 1024

    @property
    def pooled_vectors(self) -> int:
        """How many vectors of the encoder's width the centred head reads."""
        return len(self.pool_layers) * (1 + self.pool_first_token)


class Compute(Schema):
    """How a site computes; the privacy cost does not depend on it."""

    engine: Literal["auto", "fast", "opacus"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Precision = "auto"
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
    sampler: BatchSampler = "poisson"
    max_batch_size: Count | None = None
    decay: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The last share of the phase's steps, over which the learning rates fall towards 0."""
    aggregations: Count = 1
    """In each round. The model is scored and logged after the last of them."""

    @property
    def all_aggregations(self) -> int:
        return self.rounds * self.aggregations

    def in_rounds(self, rounds: int) -> Self:
        """The same training, in a number of rounds that divides `all_aggregations`."""
        each = self.all_aggregations // rounds
        return self.model_copy(update={"rounds": rounds, "aggregations": each})

    def sampling_rate(self, units: int) -> float:
        return min(1.0, self.batch_size / units) if self.batch_size else 1.0

    def steps(self, units: int) -> int:
        """The steps that a site of `units` takes for one aggregation."""
        if self.local_steps:
            return self.local_steps
        return max(1, math.ceil((self.local_epochs or 1) / self.sampling_rate(units) - 1e-9))

    def rate_factor(self, done: float) -> float:
        """What is left of the learning rates once so many aggregations are `done`."""
        return min(1.0, (1 - done / self.all_aggregations) / self.decay) if self.decay else 1.0


class SiteSettings(Schema):
    """What one site does differently from the rest."""

    epsilon: TargetEpsilon | None = None
    """In place of `privacy.epsilon`."""
    delta: Delta | None = None
    """In place of `privacy.delta`."""
    batch_size: Count | Literal["full"] | None = None
    """In place of `training.batch_size`."""
    max_batch_size: Count | None = None
    """In place of `training.max_batch_size`."""


class PrivacyTarget(Schema):
    """What a run asks for. Each site calibrates its noise to it."""

    epsilon: Positive | None
    """None without privacy."""
    delta: Probability
    accountant: Accountant
    adjacency: Adjacency = "add_remove"
    repeatable_seed: int | None = None
    sites_per_person: Count = 1

    @property
    def neighbours(self) -> dict[str, Any]:
        """The fields of a `Release` that say which neighbouring data sets it is priced for."""
        return self.model_dump(include={"adjacency", "sites_per_person"})

    def adjusted(self, own: SiteSettings | None) -> Self:
        """A site's guarantee. Its own ε does not turn privacy on."""
        if own is None or self.epsilon is None:
            return self
        values = own.model_dump(include={"epsilon", "delta"}, exclude_none=True)
        return self.model_copy(update=values)


class Selection(Schema):
    """See `coordinator.selection`."""

    kind: SelectionKind = "random"
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: int = 0


class Compression(Schema):
    bits: int = 32
    top_k: float = 1.0


class Prior(Schema):
    """The shares of the labels' released log prior that go into the head's bias."""

    at_start: float
    at_end: float
    """Below 0, it lowers the thresholds of rare classes."""
    kept: tuple[int, ...] = ()
    """The labels whose bias comes from a parent. They get `if_kept` in place of `at_start`."""
    if_kept: float = 0

    def at_starts(self, classes: int) -> list[float]:
        return [self.if_kept if label in self.kept else self.at_start for label in range(classes)]


class Sharing(Schema):
    """The terms of masked sums. All sites make the same releases, so their shares are equal."""

    honest_sites: Annotated[int, Field(ge=2)]
    mean_units: Count
    """Of the sites' training units. A phase's batch size is that of a site of this size."""
    validation_units: Annotated[int, Field(ge=0)]
    """Of all sites together."""
    may_lose: Annotated[int, Field(ge=0)] = 0
    """How many sites a sum may go on without."""

    @model_validator(mode="after")
    def _keeps_two_honest_sites(self) -> Self:
        if self.may_lose > self.honest_sites - 2:
            raise ValueError("a masked sum needs two honest sites")
        return self


class Recipe(Schema):
    model: ModelSpec
    compute: Compute
    guarantee: PrivacyTarget
    centre_radii: tuple[Positive, ...]
    """The clipping radius of each step towards the features' mean; empty if none is needed."""
    centre_share: float
    phases: tuple[Phase, ...]
    compression: Compression
    histogram_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    selection: Selection = Selection()
    per_site: dict[str, SiteSettings] = Field(default_factory=dict)
    """Exceptions to `guarantee` and `phases`, which `for_site` applies."""
    metric: str = "accuracy"
    prior: Prior | None = None
    class_counts: Literal["last_round", "every_round"] | None = None
    """When validation counts are by class. None, from before 0.3.0, is every round."""
    sharing: Sharing | None = None

    @model_validator(mode="after")
    def _has_an_analysis(self) -> Self:
        for phase in self.phases:
            require_analysis(phase.sampler, self.guarantee.accountant)
        return self

    def for_site(self, name: str) -> Self:
        own = self.per_site.get(name, SiteSettings())
        batch = own.model_dump(include={"batch_size", "max_batch_size"}, exclude_none=True)
        if own.batch_size == "full":
            batch["batch_size"] = None
        phases = tuple(phase.model_copy(update=batch) for phase in self.phases)
        guarantee = self.guarantee.adjusted(own)
        return self.model_copy(update={"guarantee": guarantee, "phases": phases, "per_site": {}})

    @property
    def rounds(self) -> int:
        return sum(phase.rounds for phase in self.phases)

    @property
    def aggregations(self) -> int:
        return sum(phase.all_aggregations for phase in self.phases)

    @property
    def sums_scores(self) -> bool:
        """Whether the score over all sites is a masked sum. Exact counts need none."""
        is_noised = self.class_counts == "last_round"
        return bool(self.sharing and self.sharing.validation_units and is_noised)

    def counts_classes(self, round: int) -> bool:
        return self.class_counts != "last_round" or round == self.rounds

    def rounds_of(self, index: int) -> range:
        first = 1 + sum(phase.rounds for phase in self.phases[:index])
        return range(first, first + self.phases[index].rounds)

    def phase_index(self, round: int) -> int:
        return next(i for i in range(len(self.phases)) if round in self.rounds_of(i))

    def aggregations_before(self, round: int) -> int:
        """Within its phase."""
        rounds = self.rounds_of(self.phase_index(round))
        return rounds.index(round) * self.phase(round).aggregations

    def phase(self, round: int) -> Phase:
        return self.phases[self.phase_index(round)]
