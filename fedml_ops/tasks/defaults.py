"""The settings that a pipeline leaves out, derived from public numbers alone.

Almost all follow from one figure, `Scale.noise`. The more records and the larger ε, the smaller it
is, and the further training can go before the noise outweighs the signal.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedml_ops.config.pipeline import Pipeline
from fedml_ops.errors import InputError
from fedml_ops.privacy.gaussian import gaussian_mu_squared
from fedml_ops.protocol.recipe import ModelSpec, Phase, Prior, PrivacyTarget, Sharing
from fedml_ops.protocol.release import SiteSize
from fedml_ops.tasks import TASKS, Task

LABEL_PRIOR = 10.0
"""The length of each class's starting weights, which point at the features of its name."""

_CENTRE_RADII = (1.0, 0.4, 0.16)
_HEAD_STEPS, _HEAD_CLIP, _HEAD_MOMENTUM = 40, 0.3, 0.8
"""A clip of 0.1 or less biases the step. Adam at the coordinator adds nothing to momentum."""
_RARE_LABELS_CLIP = 0.6
"""With sigmoids, only the records that have a rare label have large gradients for it."""
_LONGEST_STEP = 30.0
"""In clipping norms. Beyond it the head's steps overshoot, however small the noise."""
_LITTLE_NOISE = 1e-3
"""Below it a round of several steps nearly converges, and a whole round's momentum overshoots."""
_LEAST_NEWS = 0.4
"""However long its line, a model must still follow records that change."""
_CAUSAL_RANK, _CAUSAL_ROUNDS, _CAUSAL_STEPS = 16, 10, 60
_CAUSAL_CLIP = 0.1
"""Below nearly every gradient's norm. Adam makes the step's length independent of it."""
_CAUSAL_WALK = 0.057
"""How far the noise of all steps would move a weight, before the rate's decay."""
_AMPLE_UNITS, _MOST_EPOCHS = 50_000, 6
_LORA_ROUNDS = 5
_LORA_NOISE = 5e-4
"""Above this `Scale.noise`, LoRA did not improve on the head in any of our measurements."""
_AMPLE_NOISE = 1e-4
"""Below it the head needs little of the budget, and LoRA gains from all that it can get."""


@dataclass(frozen=True)
class Scale:
    """The sites' sizes, and the guarantee that each site gets."""

    sizes: tuple[SiteSize, ...]
    guarantee: PrivacyTarget
    own: tuple[PrivacyTarget, ...] = ()
    """Each site's own guarantee, where they differ."""
    earlier_units: int = 0
    """Those that the ancestors of a continued model were trained on, over all their runs."""
    honest_sites: int = 1

    @property
    def guarantees(self) -> tuple[PrivacyTarget, ...]:
        return self.own or (self.guarantee,) * len(self.sizes)

    @property
    def units(self) -> int:
        return sum(size.train for size in self.sizes)

    @property
    def noise(self) -> float:
        """The noise in a mean over all units, relative to the clip, if it took the whole budget."""
        private = [(g.epsilon, g.delta) for g in self.guarantees if g.epsilon is not None]
        variance = sum(1 / gaussian_mu_squared(epsilon, delta) for epsilon, delta in private)
        sites = self.guarantee.sites_per_person
        variance *= sites / max(1, self.honest_sites / sites)
        sensitivity = 2 if self.guarantee.adjacency == "replace_one" else 1
        return sensitivity * math.sqrt(variance) / self.units

    @property
    def sharing(self) -> Sharing | None:
        if self.honest_sites == 1:
            return None
        return Sharing(
            honest_sites=self.honest_sites,
            mean_units=self.units // len(self.sizes),
            validation_units=sum(size.validation for size in self.sizes),
        )

    @property
    def news(self) -> float:
        """How far a continued model moves, relative to a new one. It knows much already."""
        return max(math.sqrt(self.units / (self.units + self.earlier_units)), _LEAST_NEWS)

    @property
    def is_ample(self) -> bool:
        """Whether training is private, and has records enough for the noise to matter little."""
        return 0 < self.noise < _AMPLE_NOISE


def rank(pipeline: Pipeline) -> int:
    if pipeline.model.rank is not None:
        return pipeline.model.rank
    if not TASKS[pipeline.task].has_classes:
        return _CAUSAL_RANK
    return 4 if pipeline.model.head == "stock" else 0


def prior(task: Task, metric: str, scale: Scale) -> Prior | None:
    """Noise and few steps leave rare classes further below their thresholds, and they move on."""
    if task.counts_labels:
        shift = min(0.42 + 7 * math.sqrt(scale.noise), 0.75) + 0.08 * (metric == "macro_f1")
        return Prior(at_start=1, at_end=-shift)
    if metric != "macro_f1":
        return None
    return Prior(at_start=0.5, at_end=-min(max(18 * math.sqrt(scale.noise), 0.3), 0.55))


def centring(pipeline: Pipeline, scale: Scale, width: int) -> tuple[tuple[float, ...], float]:
    """The clipping radii of the steps to the mean of `width` features, and their budget share."""
    share = pipeline.privacy.centre_share if pipeline.privacy else None
    if share is None:
        share = min(max(2 * scale.noise * math.sqrt(width), 0.05), 0.4)
    return (_CENTRE_RADII, share) if share else ((), 0.0)


def phases(pipeline: Pipeline, spec: ModelSpec, scale: Scale, share: float) -> tuple[Phase, ...]:
    """The head's rounds, then those with LoRA. Together they have `share` of the budget."""
    head_rounds, lora_rounds = _rounds(pipeline, spec)
    beside_head = 0.8 if scale.is_ample else 0.4
    lora_share = share * (beside_head if head_rounds else 1) if lora_rounds else 0
    parts = ((False, head_rounds, share - lora_share), (True, lora_rounds, lora_share))
    return tuple(
        _phase(pipeline, spec, scale, lora=lora, rounds=rounds, share=share)
        for lora, rounds, share in parts
        if rounds
    )


def _rounds(pipeline: Pipeline, spec: ModelSpec) -> tuple[int, int]:
    total, head = pipeline.training.rounds, pipeline.training.head_rounds
    if spec.head == "causal":
        return 0, total or _CAUSAL_ROUNDS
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
    pipeline: Pipeline, spec: ModelSpec, scale: Scale, *, lora: bool, rounds: int, share: float
) -> Phase:
    given = _given(pipeline)
    usual: dict[str, Any] = {"batch_size": None, "local_steps": None, "local_epochs": None}
    usual |= {"clip": _HEAD_CLIP, "optimizer": "adamw", "server_momentum": 0}
    usual |= {"learning_rate": 1e-3, "lora_learning_rate": 1e-3}
    if spec.head == "stock":
        usual |= {"batch_size": 64, "local_epochs": 1, "clip": 1}
        usual |= {"lora_learning_rate": given.get("learning_rate", 1e-3)}
    elif spec.head == "causal":
        usual |= _causal_steps(given, scale, rounds, pipeline.training.epochs)
    elif lora:
        usual |= {"batch_size": 256, "local_epochs": 0.4, "lora_learning_rate": _lora_rate(scale)}
        if scale.is_ample:  # The clip's bias and the batches' own variance now outweigh the noise.
            usual |= {"batch_size": 512, "clip": 0.5, "decay": 0.5}
    else:
        steps = math.ceil(_HEAD_STEPS / rounds)
        momentum = _HEAD_MOMENTUM ** (steps if scale.noise < _LITTLE_NOISE else 1)
        usual |= {"local_steps": steps, "optimizer": "sgd", "server_momentum": momentum}
        if TASKS[spec.task].counts_labels and pipeline.training.metric == "macro_f1":
            usual["clip"] = _RARE_LABELS_CLIP
    phase = Phase(lora=lora, rounds=rounds, share=share, **usual | given)
    if spec.head == "centred" and not lora and "learning_rate" not in given:
        return phase.model_copy(update={"learning_rate": _head_rate(phase, scale)})
    return phase


def _causal_steps(
    given: Mapping[str, Any], scale: Scale, rounds: int, epochs: float | None
) -> dict[str, Any]:
    """Adam's steps are mostly noise, of which the mean of several sites' own steps has less."""
    units, passes = scale.units / len(scale.sizes), epochs or _causal_epochs(scale)
    batch = given.get("batch_size", max(8, round(units * passes / _CAUSAL_STEPS))) or units
    by_epoch = units / min(batch, units)
    steps = max(1, round(passes * by_epoch / rounds))
    if "local_steps" in given:
        steps = given["local_steps"] or math.ceil(given["local_epochs"] * by_epoch)
    apart = 1 if scale.sharing or not scale.noise else min(len(scale.sizes), rounds)
    rate = given.get("learning_rate", _CAUSAL_WALK * math.sqrt(apart / max(steps * rounds, 20)))
    usual = {"batch_size": round(batch), "local_steps": steps, "clip": _CAUSAL_CLIP, "decay": 0.5}
    return usual | {"learning_rate": rate, "lora_learning_rate": rate}


def _causal_epochs(scale: Scale) -> float:
    """Larger batches have less noise, until σ is a little over 1. Many units need few passes."""
    epsilon, delta = scale.guarantee.epsilon, scale.guarantee.delta
    useful = math.sqrt(0.6 * _CAUSAL_STEPS * gaussian_mu_squared(epsilon, delta)) if epsilon else 3
    return max(1, min(useful, _AMPLE_UNITS / scale.units, _MOST_EPOCHS))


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
        return _LONGEST_STEP * scale.news
    return scale.news / max(noise * travel, 1 / _LONGEST_STEP) / phase.clip


def _lora_rate(scale: Scale) -> float:
    """Adam divides by a gradient's size, which is mostly noise, so DP needs up to 10× the rate.

    With few records most of each step is noise too, and the usual rate is enough.
    """
    usual = 1e-3
    return usual * min(max(_LORA_NOISE / scale.noise, 1), 10) if scale.noise else usual


def _given(pipeline: Pipeline) -> dict[str, Any]:
    """The settings of a phase that the pipeline states; they hold for every phase."""
    keys = set(Phase.model_fields) - {"rounds"}
    given = pipeline.training.model_dump(include=keys, exclude_none=True)
    if given.keys() & {"local_steps", "local_epochs"}:
        given = {"local_steps": None, "local_epochs": None} | given
    if given.get("batch_size") == "full":
        given["batch_size"] = None
    if pipeline.privacy and pipeline.privacy.clip:
        given["clip"] = pipeline.privacy.clip
    return given
