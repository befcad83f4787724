"""The settings that a pipeline leaves out, derived from public numbers alone.

Almost all follow from one figure, `Scale.noise`. The more records and the larger ε, the smaller it
is, and the further training can go before the noise outweighs the signal.
"""

import math
from dataclasses import dataclass

from fedml_ops.errors import InputError
from fedml_ops.privacy.accounting import gaussian_mu_squared
from fedml_ops.schema.pipeline import Pipeline
from fedml_ops.schema.recipe import Guarantee, ModelSpec, Phase
from fedml_ops.schema.release import SiteSize

TEXT_ENCODER = "intfloat/e5-small-v2"
PAIR_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LABEL_PRIOR = 10.0
"""The length of each class's starting weights, which point at the features of its name."""

_HEAD_STEPS, _HEAD_ROUNDS, _HEAD_CLIP = 40, 20, 0.3
_LEAST_NOISE = 1e-4


@dataclass(frozen=True)
class Scale:
    """The sites' training units, and the guarantee that each site gets."""

    sizes: tuple[SiteSize, ...]
    guarantee: Guarantee

    @property
    def units(self) -> list[int]:
        return [size.train for size in self.sizes]

    @property
    def noise(self) -> float:
        """The noise in a mean over all units, relative to the clip, if it took the whole budget."""
        if self.guarantee.epsilon is None:
            return _LEAST_NOISE
        mu_squared = gaussian_mu_squared(self.guarantee.epsilon, self.guarantee.delta)
        return max(_LEAST_NOISE, math.sqrt(len(self.units) / mu_squared) / sum(self.units))

    @property
    def mean_units(self) -> int:
        return round(sum(self.units) / len(self.units))


def encoder(*, pairs: bool) -> str:
    return PAIR_ENCODER if pairs else TEXT_ENCODER


def pool_layers(depth: int) -> tuple[int, ...]:
    """Four states of the upper half; the last alone is tuned to the pretraining task."""
    return (depth // 2, 2 * depth // 3, 5 * depth // 6, depth)


def rank(pipeline: Pipeline, scale: Scale) -> int:
    if pipeline.model.rank is not None:
        return pipeline.model.rank
    return 4 if pipeline.model.head == "stock" else 0


def centring(pipeline: Pipeline, scale: Scale, width: int) -> tuple[tuple[float, ...], float]:
    """The clipping radii of the steps to the mean of `width` features, and their budget share."""
    share = pipeline.privacy.centre_share if pipeline.privacy else None
    if share is None:
        share = min(max(2 * scale.noise * math.sqrt(width), 0.05), 0.4)
    return ((1.0, 0.4, 0.16, 0.064), share) if share else ((), 0.0)


def phases(pipeline: Pipeline, spec: ModelSpec, scale: Scale, share: float) -> tuple[Phase, ...]:
    """The head's rounds, then those with LoRA, which have `share` of the budget together."""
    head_rounds, lora_rounds = _rounds(pipeline, spec)
    if spec.head == "stock":
        plain = {"batch_size": 64, "local_epochs": 1, "clip": 1.0, "optimizer": "adamw"}
        rates = {
            "learning_rate": 1e-3,
            "lora_learning_rate": pipeline.training.learning_rate or 1e-3,
        }
        return tuple(
            _phase(pipeline, lora=lora, rounds=rounds, share=share * rounds, **plain, **rates)
            for lora, rounds in ((False, head_rounds), (True, lora_rounds))
            if rounds
        )
    result = []
    head_share = share if not lora_rounds else share * 0.6 if head_rounds else 0
    if head_rounds:
        steps = math.ceil(_HEAD_STEPS / head_rounds)
        phase = _phase(
            pipeline,
            lora=False,
            rounds=head_rounds,
            share=head_share,
            local_steps=steps,
            clip=_HEAD_CLIP,
            server_momentum=max(0, 1 - 8 / head_rounds),
        )
        total = head_rounds * phase.steps(scale.mean_units)
        rate = (
            (1 - phase.server_momentum) * math.sqrt(head_share) / (scale.noise * total * phase.clip)
        )
        result.append(
            phase.model_copy(update={"learning_rate": pipeline.training.learning_rate or rate})
        )
    if lora_rounds:
        result.append(
            _phase(
                pipeline,
                lora=True,
                rounds=lora_rounds,
                share=share - head_share,
                batch_size=256,
                local_epochs=1,
                clip=0.3,
                optimizer="adamw",
                learning_rate=1e-3,
                lora_learning_rate=1e-3,
            )
        )
    return tuple(result)


def _rounds(pipeline: Pipeline, spec: ModelSpec) -> tuple[int, int]:
    total, head = pipeline.training.rounds, pipeline.training.head_rounds
    if not spec.rank:
        return total or head or _HEAD_ROUNDS, 0
    if spec.head == "stock":
        head = head or 0
    if total is None:
        return _HEAD_ROUNDS if head is None else head, 5
    if head is None:
        head = total - min(5, max(1, total // 3))
    if head >= total:
        raise InputError(
            f"training.head_rounds is {head}, which leaves LoRA none of the {total} rounds. "
            "Lower it, or set model.rank to 0."
        )
    return head, total - head


def _phase(pipeline: Pipeline, **derived: object) -> Phase:
    """A phase with the `derived` settings, except where the pipeline gives its own."""
    given = pipeline.training.model_dump(include=set(Phase.model_fields), exclude_none=True)
    given.pop("rounds", None)
    if given.keys() & {"local_steps", "local_epochs"}:
        derived |= {"local_steps": None, "local_epochs": None}
    if given.get("batch_size") == "full":
        given["batch_size"] = None
    if pipeline.privacy and pipeline.privacy.clip:
        given["clip"] = pipeline.privacy.clip
    base = dict(
        batch_size=None,
        local_steps=None,
        local_epochs=None,
        optimizer="sgd",
        learning_rate=1,
        lora_learning_rate=1,
        server_momentum=0,
    )
    return Phase.model_validate(base | derived | given)
