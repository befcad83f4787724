"""The training settings that a pipeline with labels leaves out.

Almost all follow from `Scale.noise`. The more records and the larger ε, the smaller it is, and the
further training can go before the noise outweighs the signal.
"""

import math
from typing import Any

from fedml_ops.common.errors import InputError
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.protocol.recipe import ModelSpec, Phase
from fedml_ops.tasks.defaults import Scale, stated_settings

_HEAD_STEPS, HEAD_CLIP, _HEAD_MOMENTUM = 40, 0.3, 0.8
"""A clip of 0.1 or less biases the step. Adam at the coordinator adds nothing to momentum."""
_LONGEST_STEP = 30.0
"""In clipping norms. Beyond it the head's steps overshoot, however small the noise."""
_LITTLE_NOISE = 1e-3
"""Below it a round of several steps nearly converges, and a whole round's momentum overshoots."""
_LORA_ROUNDS = 5
_LORA_NOISE = 5e-4
"""Above this `Scale.noise`, LoRA did not improve on the head in any of our measurements."""


def phases(
    pipeline: Pipeline, spec: ModelSpec, scale: Scale, share: float, head_clip: float
) -> tuple[Phase, ...]:
    """The head's rounds, then those with LoRA. Together they have `share` of the budget."""
    head_rounds, lora_rounds = _rounds(pipeline, spec)
    beside_head = 0.8 if scale.is_ample else 0.4
    lora_share = share * (beside_head if head_rounds else 1) if lora_rounds else 0
    parts = ((False, head_rounds, share - lora_share), (True, lora_rounds, lora_share))
    return tuple(
        _phase(pipeline, spec, scale, head_clip, lora=lora, rounds=rounds, share=share)
        for lora, rounds, share in parts
        if rounds
    )


def _rounds(pipeline: Pipeline, spec: ModelSpec) -> tuple[int, int]:
    total, head = pipeline.training.rounds, pipeline.training.head_rounds
    if spec.head == "stock":
        total, head = total or (head or 0) + _LORA_ROUNDS, head or 0
    if not spec.rank:
        return total or head or _HEAD_STEPS, 0
    if total is None:
        return _HEAD_STEPS if head is None else head, _LORA_ROUNDS
    if head is None:
        head = total - min(_LORA_ROUNDS, max(1, total // 3))
    if head >= total:
        raise InputError(
            f"training.head_rounds is {head}, which leaves LoRA none of the {total} rounds. "
            "Lower it, or set model.rank to 0."
        )
    return head, total - head


def _phase(
    pipeline: Pipeline,
    spec: ModelSpec,
    scale: Scale,
    head_clip: float,
    *,
    lora: bool,
    rounds: int,
    share: float,
) -> Phase:
    given = stated_settings(pipeline)
    usual: dict[str, Any] = {"batch_size": None, "local_steps": None, "local_epochs": None}
    usual |= {"clip": HEAD_CLIP, "optimizer": "adamw", "server_momentum": 0}
    usual |= {"learning_rate": 1e-3, "lora_learning_rate": 1e-3}
    if spec.head == "stock":
        usual |= {"batch_size": 64, "local_epochs": 1, "clip": 1}
        usual |= {"lora_learning_rate": given.get("learning_rate", 1e-3)}
    elif lora:
        usual |= {"batch_size": 256, "local_epochs": 0.4, "lora_learning_rate": _lora_rate(scale)}
        if scale.is_ample:  # The clip's bias and the batches' own variance now outweigh the noise.
            usual |= {"batch_size": 512, "clip": 0.5, "decay": 0.5}
    else:
        steps = math.ceil(_HEAD_STEPS / rounds)
        momentum = _HEAD_MOMENTUM ** (steps if scale.noise < _LITTLE_NOISE else 1)
        usual |= {"local_steps": steps, "optimizer": "sgd", "server_momentum": momentum}
        usual["clip"] = head_clip
    phase = Phase(lora=lora, rounds=rounds, share=share, **usual | given)
    if spec.head == "centred" and not lora and "learning_rate" not in given:
        return phase.model_copy(update={"learning_rate": _head_rate(phase, scale)})
    return phase


def _head_rate(phase: Phase, scale: Scale) -> float:
    """The rate at which the noise of all steps adds up to about 1 in each of the head's weights."""
    beta, steps = phase.server_momentum, phase.steps(scale.units // len(scale.sizes))
    travel = steps * sum((1 - beta**done) / (1 - beta) for done in range(1, phase.rounds + 1))
    noise = scale.noise / math.sqrt(phase.share)
    if phase.batch_size and phase.sampler == "fixed" and scale.guarantee.adjacency == "add_remove":
        noise *= 2
    if phase.optimizer == "adamw":  # Adam moves every weight by about its rate in each step.
        return 3 / travel
    if not noise:  # Nothing is clipped then, and a record's gradient has a norm of about 1.
        return _LONGEST_STEP * scale.rate_factor
    return scale.rate_factor / max(noise * travel, 1 / _LONGEST_STEP) / phase.clip


def _lora_rate(scale: Scale) -> float:
    """Adam divides by a gradient's size, which is mostly noise, so DP needs up to 10× the rate.

    With few records most of each step is noise too, and the usual rate is enough.
    """
    usual = 1e-3
    return usual * min(max(_LORA_NOISE / scale.noise, 1), 10) if scale.noise else usual
