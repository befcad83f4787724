"""What leaves a site: descriptions of mechanisms, with no privacy arithmetic.

Ledgers and privacy records store these, so a field's meaning never changes.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedml_ops.schema.base import Count, Epsilon, Positive, Probability, Schema

Accountant = Literal["pld", "rdp"]
Side = Literal["train", "validation"]
SIDES: tuple[Side, ...] = ("train", "validation")


class Release(Schema):
    """`steps` noised sums over a site's units.

    Each step takes every unit (`full`) or each unit independently with probability
    `sampling_rate` (`poisson`), clips each unit's vector to the L2 norm `clip`, sums, and adds
    Gaussian noise of deviation `sigma * clip`. A `sigma` of 0 is an exact release, with ε = ∞.
    """

    kind: Literal["centre", "gradient", "metrics"]
    round: Annotated[int, Field(ge=0)]
    """0 for releases that come before the first round."""
    steps: Count = 1
    sampler: Literal["full", "poisson"] = "full"
    sampling_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    sigma: Annotated[float, Field(ge=0)]
    clip: Positive | None

    @model_validator(mode="after")
    def _is_a_mechanism(self) -> Self:
        if self.sampler == "full" and self.sampling_rate != 1:
            raise ValueError("a full batch has a sampling rate of 1")
        if self.sigma > 0 and self.clip is None:
            raise ValueError("noise needs a clipping norm")
        return self

    @property
    def side(self) -> Side:
        """The units that pay for this release."""
        return "validation" if self.kind == "metrics" else "train"

    @property
    def deviation(self) -> float:
        """The standard deviation of the noise on each coordinate of the sum."""
        return self.sigma * (self.clip or 0.0)


class SiteSize(Schema):
    """A site's numbers of units, which are public by declaration."""

    train: Count
    validation: Annotated[int, Field(ge=0)]


class SitePlan(Schema):
    """Every release that one site will make in one run, in order.

    This one list calibrates σ, is reserved in the ledger, drives training and is logged.
    """

    site: str
    size: SiteSize
    unit: str
    validation_share: float
    delta: Probability
    accountant: Accountant
    releases: tuple[Release, ...]
    reused: tuple[Release, ...] = ()
    """Releases of an earlier run that this one builds on: part of its ε, but not charged again."""

    def find(self, kind: str, round: int) -> list[int]:
        """The positions in `releases` of the releases of one kind in one round."""
        return [i for i, r in enumerate(self.releases) if r.kind == kind and r.round == round]

    def of_kind(self, kind: str) -> list[Release]:
        return [release for release in self.releases if release.kind == kind]

    @property
    def last_sigma(self) -> float | None:
        """The σ of the last gradient steps; None if the site never trains."""
        return next((release.sigma for release in reversed(self.of_kind("gradient"))), None)


class Spending(Schema):
    """What all releases from one data set have cost together."""

    epsilon: Epsilon
    delta: Probability
    limit: float | None = None
    """The ε of the budget that applies, if there is one."""
    certified: bool = False
    """A budget set before the first release guarantees `limit`. If not, this is an estimate."""
