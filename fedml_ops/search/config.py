"""A search file, and the values that each of its searched keys may take."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from optuna import distributions as optuna
from pydantic import Field, field_validator, model_validator

from fedml_ops.common.errors import InputError
from fedml_ops.common.schema import (
    Count,
    Delta,
    Keyword,
    Name,
    OneOrMany,
    Positive,
    Schema,
    TargetEpsilon,
)
from fedml_ops.common.text import suggestion
from fedml_ops.config.loading import flatten, validate, with_overrides
from fedml_ops.config.pipeline import Pipeline, locate_paths
from fedml_ops.tasks import all_metrics, task_of
from fedml_ops.tasks.base import Metric

Measure = str
"""What is known of a trial: one of `COSTS`, or a validation score. Never a test score."""

COSTS = {
    "epsilon": "ε of the model",
    "bytes": "bytes sent and received",
    "train_seconds": "training time (s)",
    "latency_ms": "latency (ms)",
    "memory_mb": "peak memory (MB)",
}
WORST_SITE = Metric("worst_site_accuracy", "accuracy at the worst site")
EPSILON = "privacy.epsilon"
_PRIVACY_KEYS = (EPSILON, "privacy.clip", "privacy.centre_share")
_DIGITS = 4

Params = dict[str, Any]


def score_measures() -> dict[Measure, Metric]:
    """The measures that come from validation records, and so have an interval."""
    metrics = (*all_metrics().values(), WORST_SITE)
    return {metric.name: metric for metric in metrics if not metric.public_only}


def is_maximised(measure: Measure) -> bool:
    return measure not in COSTS and not score_measures()[measure].lower_is_better


def title(measure: Measure) -> str:
    return COSTS.get(measure) or f"validation {score_measures()[measure].title}"


class Bound(Schema):
    """A limit that a trial must meet to be on the front."""

    min: Annotated[float, Field(gt=0, le=1)] | None = None
    """The lowest score to accept."""
    max: Positive | None = None
    """The highest loss or cost to accept."""


class SearchBudget(Schema):
    """What the search may cost the data."""

    epsilon: TargetEpsilon
    """For any one unit."""
    delta: Delta = 1e-5
    """At which `epsilon` holds."""
    scope: Literal["total", "per_trial"] = "total"
    """Whether all trials together stay within the budget, or each one does."""
    final_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of a total budget that is kept for one more run of the recommended settings."""
    honest_sites: Count = 1
    """How many sites are trusted to add their share of noise. With 1, a trial's ε alone counts."""


class Range(Schema):
    """Numbers from `low` to `high`, both included; whole numbers if the key takes no others."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high; for one value, write it alone")
        if self.log and self.low <= 0:
            raise ValueError("a log range needs low above 0")
        return self


class SearchConfig(Schema):
    """A study of one pipeline."""

    name: Name = "search"
    """The study, and its MLflow experiment. Default: the file's name."""
    pipeline: Any
    """A pipeline file, or its keys."""
    trials: Annotated[int, Field(ge=1, le=10_000)] = 20
    """How many trials to train, if the budget lasts. Raise it to continue a study."""
    budget: SearchBudget
    objectives: Annotated[tuple[Keyword, ...], OneOrMany, Field(min_length=1)] = (
        "accuracy",
        "epsilon",
    )
    """The first picks the recommended trial. To generate, it is `loss`; for spans, `micro_f1`."""
    constraints: dict[Keyword, Bound] = Field(default_factory=dict)
    """By measure: `{min: …}` for a score, and `{max: …}` for a loss or a cost."""
    space: Annotated[dict[str, Any], Field(min_length=1)]
    """By the pipeline's dotted key: `{low: …, high: …, log: …}`, or a list of choices."""
    stand_in: dict[str, Any] | None = None
    """A `data` section of public records for the trials. One run on the pipeline's own follows."""
    sampler: Literal["gp", "tpe", "nsga2", "random"] = "gp"
    """How trials are chosen: by a Gaussian process, by Optuna's TPE or NSGA-II, or at random."""
    stop_early: bool = True
    """Stop a trial that can no longer reach the front."""
    seed: Annotated[int, Field(ge=0)] = 0
    """For the sampler. Never noise."""

    @property
    def bounds(self) -> dict[Measure, float]:
        return {name: bound.min or bound.max or 0 for name, bound in self.constraints.items()}

    @field_validator("objectives", "constraints")
    @classmethod
    def _names_measures(cls, given: Any) -> Any:
        known = [*score_measures(), *COSTS]
        for name in given:
            if name not in known:
                choices = suggestion(name, known) or f" Choose from {', '.join(known)}."
                raise ValueError(f"{name!r} is no measure.{choices}")
            key = "min" if is_maximised(name) else "max"
            if isinstance(given, dict) and given[name].model_fields_set != {key}:
                raise ValueError(f"write {name}: {{{key}: …}}")
        return given

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if len(set(self.objectives)) < len(self.objectives):
            raise ValueError("an objective appears twice; keep one")
        if self.budget.final_share and (self.budget.scope != "total" or self.stand_in):
            raise ValueError(
                "budget.final_share needs scope: total and no stand_in, since only then do the "
                "trials share a budget with the final run; remove it"
            )
        return self


@dataclass(frozen=True)
class Interval:
    """Numbers from `low` to `high`."""

    low: float
    high: float
    log: bool
    whole: bool

    @property
    def distribution(self) -> optuna.BaseDistribution:
        if self.whole:
            return optuna.IntDistribution(int(self.low), int(self.high), log=self.log)
        return optuna.FloatDistribution(self.low, self.high, log=self.log)

    modelled = distribution

    def __contains__(self, value: Any) -> bool:
        is_number = isinstance(value, int if self.whole else int | float)
        return is_number and self.low <= value <= self.high

    def store(self, value: Any) -> Any:
        return value

    to_model = store

    def from_model(self, value: Any) -> Any:
        """A few digits are enough, and keep the recommended pipeline readable."""
        if self.whole:
            return int(value)
        return min(max(float(f"{value:.{_DIGITS}g}"), self.low), self.high)

    def distance(self, left: Any, right: Any) -> float:
        scale = math.log if self.log else float
        return abs(scale(left) - scale(right)) / (scale(self.high) - scale(self.low))

    def up_to(self, most: float) -> "Interval":
        return replace(self, high=min(self.high, max(self.low, most)))


@dataclass(frozen=True)
class Choices:
    """Listed values. Numbers are in ascending order, which the sampler makes use of."""

    values: tuple[Any, ...]

    @property
    def is_ordered(self) -> bool:
        return all(type(value) in (int, float) for value in self.values)

    @property
    def low(self) -> Any:
        return self.values[0]

    @property
    def high(self) -> Any:
        return self.values[-1]

    @property
    def distribution(self) -> optuna.BaseDistribution:
        return optuna.CategoricalDistribution([self.store(value) for value in self.values])

    @property
    def modelled(self) -> optuna.BaseDistribution:
        """Of a value's position."""
        if self.is_ordered:
            return optuna.IntDistribution(0, len(self.values) - 1)
        return optuna.CategoricalDistribution(range(len(self.values)))

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def store(self, value: Any) -> Any:
        """Optuna keeps no lists, so they are written as JSON."""
        return json.dumps(value) if isinstance(value, list) else value

    def to_model(self, value: Any) -> int:
        return self.values.index(value)

    def from_model(self, position: Any) -> Any:
        return self.values[position]

    def distance(self, left: Any, right: Any) -> float:
        gap = abs(self.to_model(left) - self.to_model(right))
        return gap / len(self.values) if self.is_ordered else float(gap > 0)

    def up_to(self, most: float) -> "Choices":
        return Choices(tuple(value for value in self.values if value <= max(self.low, most)))


Dimension = Interval | Choices
Space = Mapping[str, Dimension]


def read_space(
    given: Mapping[str, Any], pipeline: Pipeline, origin: str, folder: Path
) -> dict[str, Dimension]:
    """The file's `space`, with each choice and bound checked as a value of `pipeline`.

    A model's folder is relative to `folder`.

    Raises:
        InputError: A key is unknown or cannot be searched, or a value does not suit it.
    """
    return {key: _dimension(key, values, pipeline, origin, folder) for key, values in given.items()}


def from_stored(space: Space, stored: Mapping[str, Any]) -> Params:
    """Optuna's params as values of the pipeline."""

    def load(dimension: Dimension, value: Any) -> Any:
        choices = dimension.values if isinstance(dimension, Choices) else ()
        return next((choice for choice in choices if dimension.store(choice) == value), value)

    return {key: load(space[key], stored[key]) for key in space if key in stored}


def _dimension(key: str, values: Any, pipeline: Pipeline, origin: str, folder: Path) -> Dimension:
    where = f"{origin}: space: {key}"
    if key in ("model", "training", "privacy"):
        raise InputError(f"{where}: write each key in full, such as `training.rounds: [3, 5]`.")
    if not key.startswith(("model.", "training.")) and key not in _PRIVACY_KEYS:
        raise InputError(
            f"{where}: this cannot be searched. The keys that can are {', '.join(_PRIVACY_KEYS)} "
            "and those under model and training. δ, the unit, the split and the source of the "
            "noise define the guarantee, so set them in the pipeline."
        )

    def typed(value: Any) -> Any:
        config = with_overrides(pipeline.to_config(), {key: value})
        changed = validate(Pipeline, config, f"{origin}: space")
        task_of(changed)
        checked = flatten(changed.to_config()) | locate_paths(changed, folder)
        if key not in checked:
            raise InputError(f"{where}: {value!r} is not a value. List numbers or words.")
        return checked[key]

    if isinstance(values, Mapping):
        span = validate(Range, values, where)
        low, high = typed(span.low), typed(span.high)
        if type(low) not in (int, float):
            raise InputError(f"{where}: this key takes no range. List its choices: [a, b].")
        return Interval(low, high, span.log, whole=isinstance(low, int))
    choices: list[Any] = []
    for value in map(typed, values if isinstance(values, list | tuple) else [values]):
        if value not in choices:
            choices.append(value)
    if not choices:
        raise InputError(f"{where}: the list is empty. Give at least one choice.")
    listed = Choices(tuple(choices))
    return Choices(tuple(sorted(choices))) if listed.is_ordered else listed
