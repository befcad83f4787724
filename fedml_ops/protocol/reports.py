"""A site's own account of a run, which it signs, and the counts in it."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from fedml_ops.errors import RefusedError
from fedml_ops.protocol.charges import Spending
from fedml_ops.protocol.release import SitePlan
from fedml_ops.protocol.scores import Counts, PairedCounts
from fedml_ops.protocol.signatures import is_signed
from fedml_ops.schema import Schema

Logits = tuple[tuple[float, ...], ...]


class SiteReport(Schema):
    """A site's own account of a run."""

    format_version: Literal[1, 2, 3, 4] = 4
    run_id: str
    plan: SitePlan
    charged: tuple[int, ...]
    """Positions in the plan's releases."""
    counts: dict[int, Counts]
    """By round, the validation counts that it released."""
    summed_counts: dict[int, Counts] = Field(default_factory=dict)
    """With shared noise: by round, its masked share of the counts over all sites."""
    histogram: Counts | None = None
    """Its training units by label, if it released that."""
    adapters: dict[int, str]
    """By round, the SHA-256 of the adapter that it was given to evaluate."""
    public_data: bool
    repeatable_noise: bool
    accounts: tuple[str, ...]
    spent: Spending
    """By all runs on its data, when this one ended."""
    room: float | None = None
    """Under a budget: the ε of the largest full-batch run that still fitted then."""
    roster: tuple[str, ...] = ()
    """Every site of the run, as the coordinator named them, so that none can be left out later."""
    traffic: int | None = None
    """The bytes that it received and sent for its releases."""
    logits: dict[int, Logits] = Field(default_factory=dict)
    """By round, what that adapter answered to the invented texts of `model.probe`."""
    synthetic: bool = False
    ledger: str | None = None
    part: str | None = None
    scope: str = ""
    """With `ledger` and `part`, where the run is booked: enough to charge it again."""
    threshold_shift: float = 0
    """The `Prior.at_end` that is in the last round's bias."""
    evaluation: PairedCounts | None = None
    """Set if the run trained nothing, and scored other runs' models."""
    summed_evaluation: PairedCounts | None = None

    @property
    def is_synthetic(self) -> bool:
        return self.synthetic if self.format_version > 1 else any(map(was_cohort, self.accounts))

    @property
    def is_stand_in(self) -> bool:
        """Its records are nobody's, or are public."""
        return self.public_data or self.is_synthetic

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


def authentic(run_id: str, signed: Mapping[str, SignedReport]) -> dict[str, SiteReport]:
    """Raises `RefusedError`, with the reason as a clause, unless every site signed its report."""
    if not signed:
        raise RefusedError("no site signed a report of it")
    reports = {name: _authentic(run_id, name, report) for name, report in signed.items()}
    for name, report in reports.items():
        if absent := [site for site in report.roster if site not in reports]:
            raise RefusedError(f"the report of site {absent[0]!r} is missing")
        if report.roster and len(report.roster) != len(reports):
            raise RefusedError(f"it has the report of a site that {name!r} does not name")
    return reports


def _authentic(run_id: str, site: str, signed: SignedReport) -> SiteReport:
    if not is_signed(signed.report, public_key=signed.public_key, signature=signed.signature):
        raise RefusedError(f"the report of site {site!r} was changed: its signature does not fit")
    try:
        report = signed.read()
    except ValueError:
        raise RefusedError(f"this release cannot read the report of site {site!r}") from None
    if (report.run_id, report.plan.site) != (run_id, site):
        raise RefusedError(f"the report of site {site!r} was signed for another run or site")
    return report
