"""A policy file: what a model must meet to be deployed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, StringConstraints, field_validator, model_validator

from fedml_ops.common.errors import InputError
from fedml_ops.common.schema import Count, Keyword, Positive, Probability
from fedml_ops.config.loading import flatten, read_yaml, validate
from fedml_ops.config.requirements import AttackGoals

Form = Literal["adapter", "bundle", "merged", "int8"]
FORMS: tuple[Form, ...] = get_args(Form)
Share = Annotated[float, Field(ge=0, le=1)]
PublicKey = Annotated[str, StringConstraints(pattern="^[0-9a-fA-F]{64}$", to_lower=True)]


class Policy(AttackGoals):
    """A key that is left out sets no limit. A score's whole 95% interval must clear its own."""

    epsilon: Positive
    """The most that the model itself may cost any site."""
    delta: Probability
    """The largest δ, of the model and of the total."""
    total_epsilon: Positive | None = None
    """The most for all that was released from the data, other runs and losing trials included."""
    require_budget: bool = False
    """The total must be guaranteed by a budget that was set beforehand, not estimated."""
    honest_sites: Count = 1
    """How many sites of a run are trusted to add their share of noise. With 1, ε alone counts."""
    sites_per_person: Count = 1
    """ε must hold for a person who is at this many sites."""
    unit: str | None = None
    """What must be protected: `record`, `group`, or `group:` and a column."""
    allow_record_ancestors: bool = False
    """Accept a model for patients that continues one which protected only single records."""
    allow_public_data: bool = False
    """Accept runs on data marked `public`, whose scores were released exactly."""
    site_keys: dict[str, PublicKey] = Field(default_factory=dict)
    """Public keys by site name. If any is given, every site of a run must sign with its own."""
    min_sites: Count | None = None
    """The fewest sites that a run may have had."""
    min_units_per_site: Count | None = None
    """Training and validation units together, as each site declares them."""
    min_accuracy: Share | None = None
    """Over all sites, or on the public validation file if one is given."""
    min_macro_f1: Share | None = None
    """As `min_accuracy`."""
    min_micro_f1: Share | None = None
    """As `min_accuracy`."""
    min_micro_precision: Share | None = None
    """For entities. This and the next are of exact spans, of all types together."""
    min_micro_recall: Share | None = None
    """As `min_micro_precision`."""
    min_word_recall: Share | None = None
    """For entities: the share of the spans' words that get any type."""
    min_recall: Share | dict[str, Share] | None = None
    """For every class, or by label."""
    min_site_accuracy: Share | None = None
    """For the site at which the model does worst."""
    max_loss: Positive | None = None
    """For a generative model, in nats a token. Its `min_accuracy` is that of tokens."""
    metric: Keyword | None = None
    """The score that ranks runs and judges a champion. Default: the search's, or else the runs'."""
    form: Form | None = None
    """The form to register, `adapter` by default. The two limits below are measured on it."""
    max_latency_ms: Positive | None = None
    """The median time for one text, on the machine that registers."""
    max_size_mb: Positive | None = None
    """All that is needed to predict, the base model included."""
    max_traffic_mb: Positive | None = None
    """All that the busiest site sent and received in training."""

    @field_validator("unit")
    @classmethod
    def _known_unit(cls, value: str | None) -> str | None:
        if value is None:
            return None
        kind, colon, column = (part.strip() for part in value.casefold().partition(":"))
        if kind != "group" and (kind != "record" or colon):
            raise ValueError("must be `record`, `group`, or such as `group:patient_id`")
        return f"{kind}:{column}" if column else kind

    @model_validator(mode="after")
    def _budget_has_a_limit(self) -> Self:
        if self.require_budget and self.total_epsilon is None:
            raise ValueError("require_budget needs total_epsilon, the largest budget to accept")
        return self

    def accepts_unit(self, unit: str) -> bool:
        return self.unit in (None, unit, unit.partition(":")[0])


PolicySource = Policy | Mapping[str, Any] | Path | str


def load_policy(source: PolicySource) -> Policy:
    """Raises `InputError` if the file cannot be read, or a key or value is wrong."""
    if isinstance(source, Policy):
        return source
    if not isinstance(source, Path | str):
        return validate(Policy, source, "policy")
    config = read_yaml(Path(source).expanduser())
    # Elsewhere an empty key counts as left out. Here that would lift a limit without a word.
    if empty := [key for key, value in flatten(config).items() if value is None]:
        raise InputError(f"{source}: {empty[0]} has no value. Give it one, or remove the key.")
    return validate(Policy, config, str(source))
