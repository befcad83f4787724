"""The keys that a search varies, and the values that each may take."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from optuna import distributions as optuna

from fedml_ops.config.loading import flatten, validate, with_overrides
from fedml_ops.config.pipeline import Pipeline, locate_paths
from fedml_ops.errors import InputError
from fedml_ops.search.config import Range
from fedml_ops.tasks import task_of

EPSILON = "privacy.epsilon"
_PRIVACY_KEYS = (EPSILON, "privacy.clip", "privacy.centre_share")
_DIGITS = 4

Params = dict[str, Any]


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
