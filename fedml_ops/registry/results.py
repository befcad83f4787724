"""What the registry's commands return."""

from collections.abc import Iterator
from typing import Any

from fedml_ops.config.policy import Policy
from fedml_ops.display import Facts, Tabular
from fedml_ops.protocol.scores import Scored
from fedml_ops.registry.card import headline
from fedml_ops.registry.certificate import Certificate
from fedml_ops.schema import Epsilon, Schema
from fedml_ops.tracking.model_version import ModelVersion


class Verdict(Scored):
    """What the gate found for one run. A figure is None if the run's records did not give it."""

    run_id: str
    name: str
    epsilon: Epsilon | None = None
    round: int | None = None
    reasons: tuple[str, ...] = ()
    """Why it fails; empty if nothing was found against it."""


class Promotion(Schema):
    """Where the `champion` alias of a registered model is, or on a dry run would be."""

    name: str
    champion: int | None
    """The version that holds it afterwards; None for one that a dry run did not create."""
    promoted: bool
    """Whether it moved."""
    decision: str
    dry_run: bool
    url: str | None = None
    """Of the version's page in MLflow."""


class Registration(Promotion, Tabular):
    """What `register` did, or on a dry run would do. `to_frame` has a row for each run."""

    version: int | None
    """None on a dry run, unless the version exists."""
    created: bool
    metric: str = "accuracy"
    """That the runs were ranked by, and that judged the champion."""
    certificate: Certificate
    certificate_sha256: str | None
    """None with `version`."""
    runs: tuple[Verdict, ...]
    """The chosen run, then the others that pass, then those that fail, nearest miss first."""
    notes: tuple[str, ...]

    def _facts(self) -> Facts:
        yield "Model", f"{self.name}, version {self.version}" if self.version else self.name
        yield "Champion", f"version {self.champion}: {self.decision}"
        yield from headline(self.certificate)
        yield from (("Note", note) for note in self.notes)

    def _rows(self) -> Iterator[dict[str, Any]]:
        return (
            run.model_dump(exclude={"scores"}) | {"reasons": "; ".join(run.reasons)}
            for run in self.runs
        )


class Verification(Schema, Tabular):
    """A model whose certificate holds. `to_frame` has a row for each site."""

    certificate: Certificate
    certificate_sha256: str
    policy: Policy
    """The one that it was held to."""
    notes: tuple[str, ...] = ()

    def _facts(self) -> Facts:
        yield "Verified", f"{self.certificate.name}, version {self.certificate.version}"
        yield from headline(self.certificate)
        yield from (("Note", note) for note in self.notes)

    def _rows(self) -> Iterator[dict[str, Any]]:
        for site, epsilon in self.certificate.site_epsilons.items():
            key = self.certificate.sites[site].public_key
            yield {"site": site, "epsilon": epsilon, "public_key": key}


class Revocation(Schema, Tabular):
    """What `revoke` did, or on a dry run would do. `to_frame` has a row for each version."""

    reason: str
    revoked: tuple[ModelVersion, ...]
    """With the aliases that they had."""
    descendants: tuple[ModelVersion, ...]
    """They were continued from it, and hold what it learned, so they are revoked with it."""
    dry_run: bool
    url: str

    def _facts(self) -> Facts:
        yield "Reason", self.reason

    def _rows(self) -> Iterator[dict[str, Any]]:
        for role, versions in (("revoked", self.revoked), ("descendant", self.descendants)):
            yield from ({"role": role, "model": v.reference, "run_id": v.run_id} for v in versions)
