"""The runs that a model descends from, as their sites signed them.

Each site signs the digest of the generation that it started from, so no link can be cut or changed.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedml_ops.errors import RefusedError
from fedml_ops.protocol.reports import SignedReport, SiteReport, authentic
from fedml_ops.protocol.signatures import signed_bytes
from fedml_ops.schema import Count, Schema


class Generation(Schema):
    """The model that one round of one run left."""

    run_id: str
    round: Count
    sites: dict[str, SignedReport]

    @property
    def digest(self) -> str:
        sites = {name: (one.public_key, one.signature) for name, one in self.sites.items()}
        document = {"run_id": self.run_id, "round": self.round, "sites": sites}
        return hashlib.sha256(signed_bytes(document)).hexdigest()


Lineage = tuple[Generation, ...]
"""The oldest first."""


@dataclass(frozen=True)
class Ancestor:
    """A generation whose signatures hold. Made by `ancestors`."""

    generation: Generation
    reports: Mapping[str, SiteReport]
    adapter_sha256: str

    @property
    def run_id(self) -> str:
        return self.generation.run_id

    @property
    def is_stand_in(self) -> bool:
        return all(report.is_stand_in for report in self.reports.values())

    @property
    def threshold_shift(self) -> float:
        report = next(iter(self.reports.values()))
        is_last = self.generation.round >= max(r.round for r in report.plan.releases)
        return report.threshold_shift if is_last else 0


def ancestors(lineage: Sequence[Generation]) -> list[Ancestor]:
    """Raises `RefusedError`, with the reason as a clause, unless the lineage is whole."""
    found: list[Ancestor] = []
    for generation in lineage:
        try:
            reports = authentic(generation.run_id, generation.sites)
            require_parent(reports, found)
        except RefusedError as error:
            raise RefusedError(f"in run {generation.run_id} of its lineage, {error}") from None
        hashes = {report.adapters.get(generation.round) for report in reports.values()}
        if len(hashes) > 1 or not (adapter := hashes.pop()):
            raise RefusedError(
                f"the sites of run {generation.run_id} did not all sign round {generation.round}"
            )
        found.append(Ancestor(generation, reports, adapter))
    return found


def require_parent(reports: Mapping[str, SiteReport], earlier: Sequence[Ancestor]) -> None:
    """Raises `RefusedError` unless every site started from the last of `earlier`, or from none."""
    given = earlier[-1].generation.digest if earlier else None
    for name, report in reports.items():
        signed = report.plan.inheritance and report.plan.inheritance.parent
        if signed != given:
            change = "was changed" if given else "was cut"
            raise RefusedError(f"its lineage {change}: site {name!r} signed another parent")


def counted(lineage: Sequence[Ancestor], *, is_stand_in: bool) -> list[Ancestor]:
    """Those whose cost is part of a child's. Stand-in data costs a private model nothing."""
    return [ancestor for ancestor in lineage if is_stand_in or not ancestor.is_stand_in]
