"""What a run yields. All of it is public or was released by a charged mechanism."""

import re
from typing import Any, Literal

from pydantic import Field

from fedml_ops.schema.base import Epsilon, Schema
from fedml_ops.schema.recipe import Recipe
from fedml_ops.schema.release import Release, SitePlan, Spending
from fedml_ops.schema.requirements import Verdict

Logits = tuple[tuple[float, ...], ...]


class Counts(Schema):
    """Counts over `units` units, each with noise of standard deviation `noise`."""

    units: int
    values: tuple[float, ...]
    noise: float


class Scores(Schema):
    """Estimates from counts. Each `_noise` is the standard deviation that privacy noise adds."""

    accuracy: float
    accuracy_noise: float
    macro_f1: float
    recall: tuple[float, ...]
    recall_noise: tuple[float, ...]
    majority_share: float


class SiteRound(Schema):
    """One site in one round. Time and memory are outside the guarantee, and so are coarse."""

    epsilon: Epsilon
    """Of this run so far."""
    delta: float
    releases: tuple[Release, ...]
    scores: Scores | None
    bytes_up: int
    bytes_down: int
    train_seconds: float | None
    """None if the site did not train in this round."""
    latency_ms: float | None
    peak_memory_mb: float | None

    @property
    def sigma(self) -> float | None:
        return next((r.sigma for r in self.releases if r.kind == "gradient"), None)


class RoundRecord(Schema):
    """One finished round. The first also carries the bytes and time of what came before it."""

    format_version: Literal[1, 2] = 2
    round: int
    trained_lora: bool
    scores: Scores | None
    sites: dict[str, SiteRound]
    seconds: float
    peak_memory_mb: float
    adapter_sha256: str
    absent: tuple[str, ...] = ()
    """The sites whose update or answer was asked for and did not come. They may have paid."""
    lost_scores: tuple[str, ...] = ()
    """The sites that paid for their validation counts and lost them in a crash, for good."""

    @property
    def epsilon(self) -> float:
        return max(site.epsilon for site in self.sites.values())

    @property
    def bytes_up(self) -> int:
        return sum(site.bytes_up for site in self.sites.values())

    @property
    def bytes_down(self) -> int:
        return sum(site.bytes_down for site in self.sites.values())


class SiteReport(Schema):
    """A site's own account of a run."""

    format_version: Literal[1, 2] = 2
    run_id: str
    plan: SitePlan
    charged: tuple[int, ...]
    """Positions in the plan's releases."""
    counts: dict[int, Counts]
    """By round, the validation counts that it released."""
    histogram: Counts | None = None
    """Its training units by label, if it released that."""
    adapters: dict[int, str]
    """By round, the SHA-256 of the adapter that it was given to evaluate."""
    public_data: bool
    repeatable_noise: bool
    accounts: tuple[str, ...]
    spent: Spending
    """By all runs on its data, when this one ended."""
    roster: tuple[str, ...] = ()
    """Every site of the run, as the coordinator named them, so that none can be left out later."""
    traffic: int | None = None
    """The bytes that it received and sent for its releases."""
    logits: dict[int, Logits] = Field(default_factory=dict)
    """By round, what that adapter answered to the invented texts of `training.probe`."""
    synthetic: bool = False
    ledger: str | None = None
    part: str | None = None
    scope: str = ""
    """With `ledger` and `part`, where the run is booked: enough to charge it again."""

    @property
    def is_synthetic(self) -> bool:
        return self.synthetic if self.format_version > 1 else any(map(was_cohort, self.accounts))

    @property
    def covered_plan(self) -> SitePlan:
        """What the guarantee covers. The exact scores of public data are no part of it."""
        releases = tuple(r for r in self.plan.releases if r.side == "train" or not self.public_data)
        return self.plan.model_copy(update={"releases": releases})

    @property
    def charged_plan(self) -> SitePlan:
        releases = tuple(self.plan.releases[position] for position in self.charged)
        return self.plan.model_copy(update={"releases": releases})


def was_cohort(account: str) -> bool:
    """Format 1 marked a synthetic cohort's account only by the name that it made up."""
    return re.fullmatch(r"synthetic-[0-9a-f]{8}", account) is not None


class SignedReport(Schema):
    """A `SiteReport` as it was signed, with the Ed25519 key and signature in hex."""

    report: dict[str, Any]
    public_key: str
    signature: str

    def read(self) -> SiteReport:
        """The report, whose signature this does not check."""
        return SiteReport.model_validate(self.report)


class SiteQuote(Schema):
    """One site's part in a run that has not started."""

    plan: SitePlan
    epsilon: Epsilon
    before: Spending
    after: Spending
    warnings: tuple[str, ...] = ()

    @property
    def steps(self) -> int:
        return sum(release.steps for release in self.plan.of_kind("gradient"))


class RunPlan(Schema):
    """What a run will do and cost."""

    name: str
    recipe: Recipe
    sites: dict[str, SiteQuote]
    public_data: bool
    trained_parameters: int
    total_parameters: int
    warnings: tuple[str, ...]
    """For the data's owner. They may count private rows, so they are never logged."""
    total: Spending | None = None
    """What all runs on the data will have cost. None in a plan that format 1 stored."""

    @property
    def epsilon(self) -> float:
        return max(site.epsilon for site in self.sites.values())

    @property
    def delta(self) -> float:
        return max(site.plan.delta for site in self.sites.values())


class SiteResult(Schema):
    epsilon: Epsilon
    sigma: float | None
    accuracy: float | None


class RunResult(Schema):
    """A finished run. Accuracy is that of the chosen round; ε covers every round."""

    run_id: str
    epsilon: Epsilon
    delta: float
    total: Spending
    """What all runs so far have cost: see `privacy.totals`."""
    round: int
    """The round whose adapter is the result."""
    accuracy: float | None
    accuracy_noise: float | None
    macro_f1: float | None
    test_accuracy: float | None
    bytes: int
    train_seconds: float
    latency_p50_ms: float
    peak_memory_mb: float
    sites: dict[str, SiteResult]
    requirements: tuple[Verdict, ...] = ()
    unsigned: tuple[str, ...] = ()
    """The sites that were away at the end. The run cannot be registered until it is resumed."""
