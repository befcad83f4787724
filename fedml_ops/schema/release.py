"""What leaves a site: descriptions of mechanisms, with no privacy arithmetic.

Ledgers and privacy records store these, so a field's meaning never changes.
"""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedml_ops.schema.base import Count, Epsilon, Positive, Probability, Schema

Accountant = Literal["pld", "rdp", "fsrdp"]
Adjacency = Literal["add_remove", "replace_one"]
BatchSampler = Literal["poisson", "truncated", "fixed"]
Sampler = Literal["full", "poisson", "truncated", "fixed"]
Side = Literal["train", "validation"]
SIDES: tuple[Side, ...] = ("train", "validation")

ACCOUNTANTS: dict[Sampler, tuple[Accountant, ...]] = {
    "full": ("pld", "rdp", "fsrdp"),
    "poisson": ("pld", "rdp"),
    "truncated": ("pld",),
    "fixed": ("pld", "fsrdp"),
}


def require_analysis(sampler: Sampler, accountant: Accountant) -> None:
    """For validators: raises `ValueError` unless `accountant` has an analysis of `sampler`."""
    if accountant not in ACCOUNTANTS[sampler]:
        raise ValueError(
            f"the {accountant} accountant has no analysis of the {sampler} sampler; "
            f"use {' or '.join(ACCOUNTANTS[sampler])}"
        )


class Release(Schema):
    """`steps` noised sums over a site's units.

    Each step draws a new batch, clips each unit's vector to the L2 norm `clip`, sums, and adds
    Gaussian noise of deviation `sigma * clip`. A `sigma` of 0 is an exact release, with ε = ∞.
    The batch is:

    - `full`: every unit;
    - `poisson`: each unit independently, with probability `sampling_rate`;
    - `truncated`: the same, cut at random to at most `max_batch` of the `units` units;
    - `fixed`: exactly `max_batch` of the `units` units, without replacement.
    """

    kind: Literal["histogram", "centre", "gradient", "metrics"]
    round: Annotated[int, Field(ge=0)]
    """0 for releases that come before the first round."""
    steps: Count = 1
    sampler: Sampler = "full"
    sampling_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    sigma: Annotated[float, Field(ge=0)]
    clip: Positive | None
    units: Count | None = None
    max_batch: Count | None = None
    adjacency: Adjacency = "add_remove"
    """The neighbouring data sets for which it is priced. It does not change what runs."""

    @model_validator(mode="after")
    def _is_a_mechanism(self) -> Self:
        if self.sampler == "full" and self.sampling_rate != 1:
            raise ValueError("a full batch has a sampling rate of 1")
        if self.sigma > 0 and self.clip is None:
            raise ValueError("noise needs a clipping norm")
        if self.sampler in ("full", "poisson"):
            if self.units or self.max_batch:
                raise ValueError(f"a {self.sampler} batch has no units or max_batch")
        elif not (self.units and self.max_batch and self.sampling_rate < 1):
            raise ValueError(f"a {self.sampler} batch needs units, max_batch and a rate below 1")
        elif self.sampler == "fixed" and self.sampling_rate != self.max_batch / self.units:
            raise ValueError("a fixed batch has a sampling rate of max_batch / units")
        return self

    @property
    def sensitivity(self) -> int:
        """In clipping norms: how far a neighbour moves the sum, if the batch is not truncated."""
        return 2 if self.adjacency == "replace_one" or self.sampler == "fixed" else 1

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
    public: bool = False
    """The records are stand-in data and are scored exactly, so ε describes the training alone."""

    @model_validator(mode="after")
    def _has_one_analysis(self) -> Self:
        releases = (*self.reused, *self.releases)
        for sampler in {release.sampler for release in releases}:
            require_analysis(sampler, self.accountant)
        if len({release.adjacency for release in releases}) > 1:
            raise ValueError("all releases of a plan are priced for one adjacency")
        return self

    @property
    def adjacency(self) -> Adjacency:
        return next((r.adjacency for r in (*self.releases, *self.reused)), "add_remove")

    def differs_only_in_timing(self, other: "SitePlan") -> bool:
        """Whether the two make the same releases, the same ones before the first round."""

        def untimed(plan: SitePlan) -> tuple[object, ...]:
            early = [release for release in plan.releases if release.round == 0]
            every = Counter(release.model_copy(update={"round": 0}) for release in plan.releases)
            return plan.model_copy(update={"releases": ()}), early, every

        return untimed(self) == untimed(other)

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
    """What all releases from one data set have cost together, for adding or removing a unit."""

    epsilon: Epsilon
    delta: Probability
    limit: float | None = None
    """The ε of the budget that applies, if there is one."""
    certified: bool = False
    """A budget set before the first release guarantees `limit`. If not, this is an estimate."""
