"""`certificate.json`, which travels with a model."""

from datetime import datetime
from typing import TYPE_CHECKING, Literal

from pydantic import ConfigDict, Field

from fedml_ops.common.schema import Count, Epsilon, Schema
from fedml_ops.config.policy import Form, Policy
from fedml_ops.privacy.totals import dearest_inherited
from fedml_ops.protocol.charges import Guarantee, Spending
from fedml_ops.protocol.recipe import DEFAULT_TASK
from fedml_ops.protocol.release import (
    AS_PLANNED,
    Charge,
    Side,
    SitePlan,
    assuming,
    counted_together,
)
from fedml_ops.protocol.reports import Lineage, SignedReport, ancestors, counted
from fedml_ops.protocol.scores import Scores
from fedml_ops.reporting import figures

if TYPE_CHECKING:
    from dp_accounting import DpEvent


class Account(Schema):
    """All that one data set had released when the model was registered, from the ledger."""

    name: str
    sites: tuple[str, ...]
    """The sites of the model's run that it paid for."""
    spent: Spending
    order: float | None
    """The Rényi order of the budget, if there is one; 0 for a Gaussian filter."""
    charges: tuple[Charge, ...]
    search_budget: tuple[float, float, float] | tuple[float, float, float, int] | None = None
    """ε, δ, the Rényi order and the honest sites, if one search's budget covers every release."""


class Attack(Schema):
    """Bounds on any test of whether one unit was in the data, from all that the run released."""

    advantage: float
    """Its true-positive rate less its false-positive rate."""
    true_positives_at_1_percent: float
    """Its true-positive rate, if it wrongly accuses 1% of those who were not."""


class Claim(Guarantee):
    """What follows from the sites' signed reports alone, for the adapter of one round.

    ε is that of the whole run, since the round was picked from all of them.
    """

    run_id: str
    round: Count
    adapter_sha256: str
    sites_per_person: int = 1
    """`epsilon` holds for a person who is at no more sites than this."""
    site_epsilons: dict[str, Epsilon]
    unit: str
    adjacency: str
    samplers: tuple[str, ...]
    accountant: str
    public_data: bool
    attack: Attack
    scores: Scores | None
    """From the validation counts, if the sites released any."""
    absences: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """With shared noise: by site, the rounds that went on without it. Its ε is as planned."""


class PublicScores(Schema):
    """Exact scores on a public file, which were computed at registration."""

    file_sha256: str
    scores: Scores


class PretrainedModel(Schema):
    name: str
    revision: str | None
    sha256: str


class Measurement(Schema):
    """One form of a model, measured on the machine that packaged it.

    Its further keys are the task's other trainable metrics, on the same records as `accuracy`.
    """

    model_config = ConfigDict(extra="allow")

    size_mb: float
    """All that is needed to predict, the base model included."""
    latency_ms: float | None
    """The median for one invented text. None for a large model that was packaged without a GPU."""
    accuracy: float | None
    """On public records, if there were any."""
    records: int


class Certificate(Claim):
    """A model version's guarantee, with the signed evidence from which `verify` recomputes it."""

    format_version: Literal[1, 2, 3, 4] = 4
    name: str
    version: Count | None
    """None until the registry has given the model its number."""
    total: Spending
    """The most that a unit has paid. Without `accounts`, as the sites signed it after the run."""
    issued: datetime | None = None
    """When it was registered, and so when `total` was taken."""
    assumptions: tuple[str, ...]
    labels: tuple[str, ...]
    pairs: bool
    task: str = DEFAULT_TASK
    base_model: PretrainedModel
    public_validation: PublicScores | None
    policy: Policy
    form: Form
    """Of this folder. An export's may differ from the policy's."""
    forms: dict[Form, Measurement]
    """That form and the adapter, measured on the same machine and records."""
    registered_forms: dict[Form, Measurement] | None = None
    """In an export: `forms` as they were at registration, where the policy judged them."""
    files: dict[str, str]
    """The SHA-256 of every other file of the model."""
    accounts: tuple[Account, ...]
    """Empty for public data, and where the ledger was not at hand."""
    sites: dict[str, SignedReport]
    """Every release of every site, in its own signed words."""
    lineage: Lineage = ()
    """The same of each model that it descends from, the oldest first."""

    @property
    def deciding_scores(self) -> Scores | None:
        """Those that the model was judged and ranked by."""
        return self.public_validation.scores if self.public_validation else self.scores

    @property
    def total_taken(self) -> str:
        """When, as a phrase."""
        if not self.accounts:
            return "when the run ended, as its sites signed"
        return "at registration" + (f", {figures.moment(self.issued)}" if self.issued else "")

    def dp_events(self, honest_sites: int = AS_PLANNED) -> "dict[str, tuple[DpEvent, DpEvent]]":
        """By site, what its training units and its validation units pay for, for dp-accounting.

        The model's ε is the largest of them all, under the certificate's `adjacency`. An ancestor's
        sites are named `RUN/SITE`. Where sites leave out spent units, their budget may cap it.
        With `honest_sites=1`, they give `epsilon_alone`.
        """
        from dp_accounting import ComposedDpEvent

        def event(plan: SitePlan, side: Side) -> "DpEvent":
            own = (r for r in (*plan.reused, *plan.releases) if r.side == side)
            releases = counted_together(
                (*dearest_inherited(plan, honest_sites), *assuming(honest_sites, own))
            )
            return ComposedDpEvent([release.dp_event() for release in releases])

        reports = {site: signed.read() for site, signed in self.sites.items()}
        is_stand_in = all(report.is_stand_in for report in reports.values())
        for ancestor in counted(ancestors(self.lineage), is_stand_in=is_stand_in):
            reports |= {f"{ancestor.run_id}/{s}": r for s, r in ancestor.reports.items()}
        plans = {site: report.covered_plan for site, report in reports.items()}
        return {site: (event(p, "train"), event(p, "validation")) for site, p in plans.items()}
