"""What sites sign: the report of each run, and the lineage of a model.

Each site signs the digest of the model that it started from, so no link can be cut or changed.
"""

import base64
import hashlib
import json
import lzma
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ed25519
from pydantic import BeforeValidator, Field, PlainSerializer

from fedml_ops.common.errors import RefusedError
from fedml_ops.common.schema import Count, Schema
from fedml_ops.protocol.charges import Spending
from fedml_ops.protocol.release import SitePlan
from fedml_ops.protocol.scores import Counts, PairedCounts

_MOST_KEPT, _MOST_BYTES = 64, 2**28
"""How many unpacked models are cached, and how large one may be."""

Logits = tuple[tuple[float, ...], ...]
Missing = dict[int, tuple[str, ...]]
"""The sites that a site's masked sums lacked, by each position in its plan where that changed."""


def missing_at(missing: Missing, position: int) -> tuple[str, ...]:
    return missing.get(max((at for at in missing if at <= position), default=-1), ())


def is_signed(document: Mapping[str, Any], *, public_key: str, signature: str) -> bool:
    try:
        key = ed25519.Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
        key.verify(bytes.fromhex(signature), signed_bytes(document))
    except (InvalidSignature, ValueError):
        return False
    return True


def signed_bytes(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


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
    missing: Missing = Field(default_factory=dict)
    is_pledge: bool = False
    """Signed before the run, in case the site is lost. It charges the whole plan."""
    has_gaussian_budget: bool = False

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


def signers(reports: Mapping[str, SiteReport], round: int) -> list[str]:
    """The sites that signed a round's adapter; none, unless they are as many as the run needs."""
    found = [site for site, report in reports.items() if round in report.adapters]
    may_lose = min(report.plan.may_lose for report in reports.values())
    return found if len(found) >= len(reports) - may_lose else []


class SignedModel(Schema):
    """The model that one round of one run left."""

    run_id: str
    round: Count
    sites: dict[str, SignedReport]

    @cached_property
    def packed(self) -> str:
        """For a message. Sites sign much the same, so it shrinks to about a tenth."""
        return base64.b64encode(lzma.compress(self.model_dump_json().encode(), preset=1)).decode()

    @cached_property
    def checked(self) -> dict[str, SiteReport]:
        """See `authentic`."""
        return authentic(self.run_id, self.sites)

    @cached_property
    def digest(self) -> str:
        sites = {name: (one.public_key, one.signature) for name, one in self.sites.items()}
        document = {"run_id": self.run_id, "round": self.round, "sites": sites}
        return hashlib.sha256(signed_bytes(document)).hexdigest()


Lineage = tuple[SignedModel, ...]
"""The oldest first."""


@lru_cache(maxsize=_MOST_KEPT)
def _unpacked(text: str) -> SignedModel:
    """Simulated sites all get the same, and share the work of checking it."""
    try:
        content = lzma.LZMADecompressor(memlimit=_MOST_BYTES).decompress(
            base64.b64decode(text), _MOST_BYTES
        )
    except lzma.LZMAError as error:
        raise ValueError(error) from None
    return SignedModel.model_validate_json(content)


PackedModel = Annotated[
    SignedModel,
    BeforeValidator(lambda given: _unpacked(given) if isinstance(given, str) else given),
    PlainSerializer(lambda model: model.packed, when_used="json"),
]


@dataclass(frozen=True)
class Ancestor:
    """A model whose signatures hold. Made by `ancestors`."""

    model: SignedModel
    reports: Mapping[str, SiteReport]
    adapter_sha256: str

    def __hash__(self) -> int:
        return hash(self.model.digest)

    @property
    def run_id(self) -> str:
        return self.model.run_id

    @cached_property
    def is_stand_in(self) -> bool:
        return all(report.is_stand_in for report in self.reports.values())

    @property
    def threshold_shift(self) -> float:
        report = next(iter(self.reports.values()))
        is_last = self.model.round >= max(r.round for r in report.plan.releases)
        return report.threshold_shift if is_last else 0


def ancestors(lineage: Sequence[SignedModel]) -> list[Ancestor]:
    """Raises `RefusedError`, with the reason as a clause, unless the lineage is whole."""
    found: list[Ancestor] = []
    for model in lineage:
        try:
            reports = model.checked
            require_parent(reports, found)
        except RefusedError as error:
            raise RefusedError(f"in run {model.run_id} of its lineage, {error}") from None
        hashes = {reports[site].adapters[model.round] for site in signers(reports, model.round)}
        if len(hashes) != 1:
            raise RefusedError(
                f"the sites of run {model.run_id} did not all sign round {model.round}"
            )
        found.append(Ancestor(model, reports, hashes.pop()))
    return found


def require_parent(reports: Mapping[str, SiteReport], earlier: Sequence[Ancestor]) -> None:
    """Raises `RefusedError` unless every site started from the last of `earlier`, or from none."""
    given = earlier[-1].model.digest if earlier else None
    for name, report in reports.items():
        signed = report.plan.inheritance and report.plan.inheritance.parent
        if signed != given:
            change = "was changed" if given else "was cut"
            raise RefusedError(f"its lineage {change}: site {name!r} signed another parent")


def counted(lineage: Sequence[Ancestor], *, is_stand_in: bool) -> list[Ancestor]:
    """Those whose cost is part of a child's. Stand-in data costs a private model nothing."""
    return [ancestor for ancestor in lineage if is_stand_in or not ancestor.is_stand_in]
