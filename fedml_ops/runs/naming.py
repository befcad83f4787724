"""Starts a run in MLflow, under a name and in a place where its user will look for it."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedml_ops.common.errors import InputError
from fedml_ops.config.pipeline import Pipeline, PipelineSource, load_pipeline, names_its_experiment
from fedml_ops.config.settings import Settings
from fedml_ops.protocol.recipe import Recipe

if TYPE_CHECKING:
    from fedml_ops.tracking.store import Store
    from fedml_ops.tracking.tracked_run import TrackedRun

_ACTIVE = "MLFLOW_EXPERIMENT_"
_LONGEST_NAME, _LONGEST_TAG = 200, 5000
_TAG_KEY = re.compile(r"\w([\w ./-]{0,200}\w)?")
_TELLING = ("model.", "training.", "privacy.", "seed", "data.partition.", "data.sample")
_ALWAYS_NAMED = ("privacy.epsilon", "model.rank", "training.rounds")


def load_for_run(
    source: PipelineSource,
    overrides: Mapping[str, Any] | None,
    data_folder: Path | str | None,
) -> Pipeline:
    """As `load_pipeline`; but one without a `name` takes that of MLflow's active experiment."""
    pipeline = load_pipeline(source, overrides, data_folder)
    may_be_active = "mlflow" in sys.modules or any(k.startswith(_ACTIVE) for k in os.environ)
    if not may_be_active or names_its_experiment(source, overrides):
        return pipeline
    from fedml_ops.tracking.tracked_run import active_experiment

    active = active_experiment(Settings.load())
    return pipeline.with_overrides({"name": active}) if active else pipeline


def describing(recipe: Recipe, settings: Mapping[str, Any]) -> str:
    """ε, the rank and the rounds, and then those of `settings` that say how it trains."""
    epsilon = recipe.guarantee.epsilon
    words = [f"ε={epsilon:g}" if epsilon else "no privacy"]
    words += [f"rank={recipe.model.rank}", f"rounds={recipe.rounds}"]
    for key, value in settings.items():
        if key.startswith(_TELLING) and not isinstance(value, Mapping) and key not in _ALWAYS_NAMED:
            title = "model" if key == "model.name" else key.rpartition(".")[2]
            words.append(f"{title}={str(value).rpartition('/')[2][:24]}")
    return " ".join(words)[:_LONGEST_NAME]


@dataclass(frozen=True)
class Labelling:
    """What a user says of a run. Raises `InputError` for what MLflow would not store."""

    name: str | None = None
    tags: Mapping[str, Any] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        name = self.name
        if name is not None and not (name.strip() and name[:_LONGEST_NAME] == name):
            raise InputError(f"--name must have 1 to {_LONGEST_NAME} characters.")
        for key, value in self.tags.items():
            if not _TAG_KEY.fullmatch(str(key)) or re.search(r"[./]/|/\.", str(key)):
                raise InputError(
                    f"--tag {key}: a key has letters and digits, with spaces, dots, hyphens, "
                    "slashes and underscores between them."
                )
            if str(key).startswith("fedml_ops."):
                raise InputError(f"--tag {key}: keys that begin with fedml_ops. are taken.")
            if len(str(value)) > _LONGEST_TAG:
                raise InputError(f"--tag {key}: a value has at most {_LONGEST_TAG:,} characters.")

    def start(
        self, store: "Store", pipeline: Pipeline, what: Recipe | str, **own: str
    ) -> "TrackedRun":
        """A name that is made up from `what` is numbered where the experiment has it already."""
        from fedml_ops.tracking import budget_page, lookup, tracked_run
        from fedml_ops.tracking.names import TAG
        from fedml_ops.tracking.tracked_run import TrackedRun

        store.require_usable()
        about = budget_page.about_experiment(store, f"Federated runs of {pipeline.name}")
        experiment = store.experiment_id(pipeline.name, about)
        usual = what[:_LONGEST_NAME] if isinstance(what, str) else describing(what, self.overrides)
        name = lookup.unused_name(store, experiment, self.name or usual)
        if self.name and name != self.name:
            store.warn(
                f"Another run is called {self.name!r}, so commands will need their ids. This one "
                "is charged anew: an unfinished run goes on with `fedml-ops run --resume`."
            )
            name = self.name
        tags = tracked_run.parent_tags(store, experiment) | {f"{TAG}{k}": v for k, v in own.items()}
        tags |= {str(key): str(value) for key, value in self.tags.items()}
        return TrackedRun.start(store, pipeline.name, name=name, tags=tags)
