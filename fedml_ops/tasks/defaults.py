"""The public numbers from which a task derives the settings that a pipeline leaves out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from fedml_ops.common.schema import MOST_EPSILON
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.privacy.losses import gaussian_mu_squared
from fedml_ops.protocol.recipe import Phase, PrivacyTarget, Sharing
from fedml_ops.protocol.release import SiteSize

_CENTRE_RADII = (1.0, 0.4, 0.16)
_MIN_CONTINUED_RATE = 0.4
"""Lower bound on a continued model's learning-rate factor."""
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
    def rate_factor(self) -> float:
        """Scales a continued model's learning rate down, by its share of all units so far."""
        return max(math.sqrt(self.units / (self.units + self.earlier_units)), _MIN_CONTINUED_RATE)

    def at_epsilon(self, epsilon: float) -> "Scale":
        """Each site's own ε changes by the same factor."""
        factor = epsilon / (self.guarantee.epsilon or epsilon)
        first, *own = (
            g.model_copy(update={"epsilon": g.epsilon and min(factor * g.epsilon, MOST_EPSILON)})
            for g in (self.guarantee, *self.own)
        )
        return replace(self, guarantee=first, own=tuple(own))

    @property
    def usual_honest_sites(self) -> int:
        """What advice assumes: three sites in four."""
        return math.ceil(0.75 * len(self.sizes))

    def with_less_noise(self) -> Iterator[tuple[str, "Scale"]]:
        """What a consortium could change, in words and as it would then be."""
        if not self.sharing and (honest := self.usual_honest_sites) > 1:
            yield (
                f"Shared noise (`privacy.honest_sites: {honest}`)",
                replace(self, honest_sites=honest),
            )
        sizes = tuple(SiteSize(train=4 * s.train, validation=4 * s.validation) for s in self.sizes)
        units = sum(size.total for size in sizes)
        yield f"Four times the units ({units:,})", replace(self, sizes=sizes)
        larger = self.at_epsilon(2 * (self.guarantee.epsilon or 1))
        yield f"Twice the ε ({larger.guarantee.epsilon:.2g})", larger

    @property
    def is_ample(self) -> bool:
        """Whether training is private, and has records enough for the noise to matter little."""
        return 0 < self.noise < _AMPLE_NOISE


def centring(pipeline: Pipeline, scale: Scale, width: int) -> tuple[tuple[float, ...], float]:
    """The clipping radii of the steps to the mean of `width` features, and their budget share."""
    share = pipeline.privacy.centre_share if pipeline.privacy else None
    if share is None:
        share = min(max(2 * scale.noise * math.sqrt(width), 0.05), 0.4)
    return (_CENTRE_RADII, share) if share else ((), 0.0)


def stated_settings(pipeline: Pipeline) -> dict[str, Any]:
    """The settings of a phase that the pipeline states; they hold for every phase."""
    keys = set(Phase.model_fields) - {"rounds", "aggregations"}
    given = pipeline.training.model_dump(include=keys, exclude_none=True)
    if given.keys() & {"local_steps", "local_epochs"}:
        given = {"local_steps": None, "local_epochs": None} | given
    if given.get("batch_size") == "full":
        given["batch_size"] = None
    if pipeline.privacy and pipeline.privacy.clip:
        given["clip"] = pipeline.privacy.clip
    return given
