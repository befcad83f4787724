"""Feature means that trials have released, which later trials reuse without paying again."""

import base64
import hashlib
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedml_ops.common.schema import Schema
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.privacy.losses import gaussian_mu_squared, mu_squared
from fedml_ops.protocol.release import AS_PLANNED, Release, assuming
from fedml_ops.runs.preparation import KnownCentre, PreparedRun

_LORA_KEYS = {"rank", "alpha", "dropout", "modules", "layers", "train_a"}
"""LoRA starts at zero, so of the model's keys these alone leave the features as they are."""
_NOISIEST = 1 / 8
"""A reused centre has at least this fraction of the share that it had of its own run."""
_DEARER, _DEAREST = 0.15, 0.5
"""And it takes at most that much more of the new model's ε, and at most that much in all."""


class StoredCentre(Schema):
    format_version: Literal[1] = 1
    features: str
    """A hash of the settings that decide the features."""
    value: str
    """Little-endian float32, in base 64."""
    share: float
    releases: dict[str, tuple[Release, ...]]

    @classmethod
    def of(cls, prepared: PreparedRun, value: NDArray[np.float32]) -> "StoredCentre":
        sites = prepared.plan.sites
        return cls(
            features=_features(prepared.pipeline),
            value=base64.b64encode(value.astype("<f4").tobytes()).decode(),
            share=prepared.plan.recipe.centre_share,
            releases={name: tuple(site.plan.of_kind("centre")) for name, site in sites.items()},
        )

    @property
    def cost(self) -> float:
        return max(mu_squared(assuming(AS_PLANNED, own)) for own in self.releases.values())


def reusable(centres: Iterable[StoredCentre], pipeline: Pipeline) -> KnownCentre | None:
    """The most exact centre that suits the pipeline's ε.

    A model's own ε includes the centre that it reuses, so one from a much larger ε would leave
    nothing to train with. One from a much smaller ε is too noisy.
    """
    privacy = pipeline.privacy
    if privacy is None or privacy.delta is None:
        return None
    whole, features = gaussian_mu_squared(privacy.epsilon, privacy.delta), _features(pipeline)
    suitable = [
        centre
        for centre in centres
        if centre.features == features
        and _NOISIEST * centre.share <= centre.cost / whole <= min(centre.share + _DEARER, _DEAREST)
    ]
    if not suitable:
        return None
    best = max(suitable, key=lambda centre: centre.cost)
    value = np.frombuffer(base64.b64decode(best.value), "<f4").astype(np.float32)
    return KnownCentre(value, best.releases)


def _features(pipeline: Pipeline) -> str:
    keys: dict[str, Any] = {"model": True, "privacy": {"centre_share"}}
    settings = pipeline.model_dump_json(include=keys, exclude={"model": _LORA_KEYS})
    return hashlib.sha256(settings.encode()).hexdigest()[:16]
