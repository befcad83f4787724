"""How earlier runs turned out: one line a run in `outcomes.jsonl`, beside the MLflow store.

It repeats released values that MLflow also holds, so that `plan` can read them without MLflow.
Deleting it only makes forecasts less informed.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError, field_validator

from fedml_ops.config.pipeline import Pipeline
from fedml_ops.protocol.recipe import DEFAULT_TASK, ModelSpec
from fedml_ops.schema import Schema

_FILE = "outcomes.jsonl"
_MOST_RECENT = 20


class Outcome(Schema):
    format_version: Literal[1] = 1
    task: str
    noise: float
    """See `forecast.total_noise`."""
    accuracy: float
    error: float
    """The standard deviation of `accuracy`, from privacy noise and from the number of units."""

    @field_validator("task")
    @classmethod
    def _upgraded(cls, stored: str) -> str:
        """Earlier releases called the default task `files`."""
        return stored.replace(', "files", ', f', "{DEFAULT_TASK}", ', 1)


def kind_of(pipeline: Pipeline, model: ModelSpec) -> str:
    """Runs are comparable if this is the same."""
    data = pipeline.data.synthetic or model.task
    return json.dumps(
        [pipeline.name, data, model.name, model.head, model.pool_layers, model.labels]
    )


def comparable(home: Path, task: str) -> list[Outcome]:
    outcomes = []
    with suppress(OSError):
        for line in (home / _FILE).read_bytes().splitlines():
            with suppress(ValidationError):
                outcomes.append(Outcome.model_validate_json(line))
    return [outcome for outcome in outcomes if outcome.task == task][-_MOST_RECENT:]


def remember(home: Path, outcome: Outcome) -> None:
    """A home that cannot be written to does not fail a finished run."""
    with suppress(OSError), (home / _FILE).open("ab", buffering=0) as file:
        file.write(outcome.model_dump_json().encode() + b"\n")
