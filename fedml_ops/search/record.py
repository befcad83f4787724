"""What a study stores of each trial."""

from typing import Literal

from pydantic import Field

from fedml_ops.schema import Schema
from fedml_ops.search.config import Measure, is_maximised, score_measures
from fedml_ops.search.results import Trial


class TrialRecord(Trial):
    """A trial, with what the workers need to learn from it."""

    format_version: Literal[1, 2] = 2
    price: float | None = None
    """See `SearchAccounts.price`. None if the setting could not be priced."""
    curve: tuple[float, ...] = ()
    """Its accuracy after each round."""
    planned_costs: dict[Measure, float] = Field(default_factory=dict)
    """For a stopped trial: what all its rounds would have cost."""
    host: str = ""
    pid: int = 0
    started_at: float = 0

    @property
    def counts(self) -> bool:
        """Whether it is one of the trials that the file asks for."""
        return self.state not in ("rejected", "lost")

    @property
    def outlook(self) -> dict[Measure, float]:
        """For a sampler. A stopped trial has no counts by class, and is taken to have scored 0."""
        unscored = dict.fromkeys(filter(is_maximised, score_measures()), 0.0)
        return unscored | self.measures | self.planned_costs

    def public(self) -> Trial:
        return Trial(**self.model_dump(include=set(Trial.model_fields)))


class StudyManifest(Schema):
    """What every worker of a study must agree on."""

    format_version: Literal[1] = 1
    identity: dict[str, object]
    ledger_id: str | None
    cohort_account: str
    run_id: str
    """The parent run."""
