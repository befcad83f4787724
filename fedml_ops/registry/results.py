"""What the registry's commands return."""

from fedml_ops.config.policy import Policy
from fedml_ops.registry.certificate import Certificate
from fedml_ops.schema import Epsilon, Schema


class Verdict(Schema):
    """What the gate found for one run. A figure is None if the run's records did not give it."""

    run_id: str
    name: str
    epsilon: Epsilon | None = None
    round: int | None = None
    accuracy: float | None = None
    accuracy_noise: float | None = None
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


class Registration(Promotion):
    """What `register` did, or on a dry run would do."""

    version: int | None
    """None on a dry run, unless the version exists."""
    created: bool
    certificate: Certificate
    certificate_sha256: str | None
    """None with `version`."""
    runs: tuple[Verdict, ...]
    """The chosen run, then the others that pass, then those that fail, nearest miss first."""
    notes: tuple[str, ...]


class Verification(Schema):
    """A model whose certificate holds."""

    certificate: Certificate
    certificate_sha256: str
    policy: Policy
    """The one that it was held to."""
