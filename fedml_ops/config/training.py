"""The `training` section of a pipeline file."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedml_ops.protocol.recipe import Precision, SelectionKind
from fedml_ops.protocol.release import BatchSampler
from fedml_ops.schema import Count, Keyword, Positive, Schema

MOST_ROUNDS, MOST_LOCAL_STEPS = 1000, 100_000
Rounds = Annotated[int, Field(ge=1, le=MOST_ROUNDS)]


class TrainingConfig(Schema):
    """Rounds, local steps and how they are computed."""

    metric: Keyword | None = None
    """`accuracy`, `micro_f1` (multilabel's default), or `macro_f1`, which favours rare classes."""
    rounds: Rounds | None = None
    """Rounds in all."""
    head_rounds: Annotated[int, Field(ge=0, le=MOST_ROUNDS)] | None = None
    """How many of the first rounds train the head alone, before LoRA joins."""
    batch_size: Count | Literal["full"] | None = None
    """The expected number of units in a batch, or `full` for all of them."""
    sampler: BatchSampler = "poisson"
    """How a batch that is not full is drawn: Poisson, Poisson with a cap, or of fixed size."""
    max_batch_size: Count | None = None
    """The cap of a `truncated` batch. Default: one that a step in a billion reaches."""
    local_steps: Annotated[int, Field(ge=1, le=MOST_LOCAL_STEPS)] | None = None
    """Steps that a site takes in a round."""
    local_epochs: Annotated[float, Field(gt=0, le=1000)] | None = None
    """Or: passes over its units that a site makes in a round."""
    epochs: Annotated[float, Field(gt=0, le=100)] | None = None
    """Or, to generate: passes in all rounds together. Default: 1 to 6, by ε and the sizes."""
    optimizer: Literal["sgd", "adamw"] | None = None
    """The sites' optimiser."""
    learning_rate: Positive | None = None
    """For the head; with the stock head or none, for LoRA too."""
    lora_learning_rate: Positive | None = None
    """For LoRA."""
    decay: Annotated[float, Field(ge=0, le=1)] | None = None
    """The last share of a phase's steps, over which the learning rates fall linearly towards 0."""
    server_momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Momentum on the averaged update; 0 is plain FedAvg."""
    site_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of sites that train in each round."""
    site_selection: SelectionKind = "random"
    """Which ones: `all`, `random`, or in turns that balance each round's `size` or `labels`."""
    update_bits: Annotated[int, Field(ge=16, le=32, multiple_of=16)] = 32
    """Sites send their updates as 32-bit or 16-bit numbers."""
    top_k: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of an update's entries, the largest, that a site sends."""
    engine: Literal["auto", "fast", "opacus"] = "auto"
    """`auto` is the fast engine where it knows the model, else Opacus, else a plain loop."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is CUDA when present."""
    precision: Precision = "auto"
    """Of products with frozen weights. `auto` rounds LoRA's steps where the CPU gains by it."""
    micro_batch_tokens: Annotated[int, Field(ge=16)] | None = None
    """Tokens computed at once, which sets memory use: 1,024; 512 with LoRA; 16,384 on CUDA."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.local_steps and self.local_epochs:
            raise ValueError("give local_steps or local_epochs, not both")
        if self.epochs and (self.local_steps or self.local_epochs):
            raise ValueError("give epochs, or local_steps or local_epochs, not both")
        if self.site_selection == "all" and self.site_fraction < 1:
            raise ValueError("site_selection `all` needs a site_fraction of 1")
        if self.site_selection in ("size", "labels") and self.site_fraction == 1:
            raise ValueError(
                f"site_selection `{self.site_selection}` needs a site_fraction below 1"
            )
        return self

    def obstacles_to_sharing(self) -> Iterator[str]:
        """The settings that shared noise has no analysis of, each as a clause with its fix."""
        if (self.local_steps or 1) > 1 or self.local_epochs:
            yield (
                "a site takes one step between aggregations, since a second would start from "
                "weights that its share of the noise does not protect; remove "
                "training.local_steps and local_epochs, and raise training.rounds for more steps"
            )
        if self.site_fraction < 1:
            yield "every site adds its share to every sum; remove training.site_fraction"
        if self.top_k < 1 or self.update_bits < 32:
            yield "a masked sum cannot be compressed; remove training.top_k and update_bits"
        if self.sampler != "poisson":
            yield (
                f"all sites add the same noise, but the {self.sampler} sampler's depends on a "
                "site's size; remove training.sampler"
            )
