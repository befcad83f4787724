"""A search file, read and checked, with its pipeline and its space."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedml_ops.common.errors import InputError
from fedml_ops.config.data import NO_GROUP, Frames, without_tables
from fedml_ops.config.loading import flatten, read_source, validate, with_overrides
from fedml_ops.config.pipeline import Pipeline, PrivacyConfig, load_pipeline
from fedml_ops.config.policy import Policy, PolicySource
from fedml_ops.search.config import (
    COSTS,
    EPSILON,
    WORST_SITE,
    Choices,
    Dimension,
    Measure,
    SearchConfig,
    Space,
    read_space,
)
from fedml_ops.tasks import checked_policy, ranking_metrics, task_of

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

SearchSource = Mapping[str, Any] | Path | str

_PIPELINE_SECTIONS = ("data.", "model.", "training.", "privacy.", "per_site.", "requirements.")
_PATH_KEYS = ("data.files", "data.sites.", "data.public_", "model.name", "model.start_from")


@dataclass(frozen=True)
class Definition:
    config: SearchConfig
    pipeline: Pipeline
    """On the user's own data."""
    trial_pipeline: Pipeline
    """The same, but on the stand-in data if there is any."""
    space: Space
    policy: Policy | None = None
    """What its models are meant to be registered under."""
    sampler: "BaseSampler | None" = None
    """The user's own, in place of the one that `config` names."""

    @property
    def privacy(self) -> PrivacyConfig:
        return self.pipeline.privacy or PrivacyConfig()

    @property
    def epsilons(self) -> Dimension:
        """The dimension of ε, which has one choice if ε is not searched."""
        return self.space.get(EPSILON) or Choices((self.privacy.epsilon,))

    @property
    def measures(self) -> set[Measure]:
        """Those that are an objective or have a constraint."""
        return {*self.config.objectives, *self.config.bounds}

    @property
    def metric(self) -> str | None:
        """What it goes by, if not accuracy. Each run's result must be a round with that score."""
        wanted = (*self.config.objectives, *self.measures)
        return next(
            (m for name in wanted for m in ranking_metrics() if name == m != "accuracy"), None
        )

    def identity(self) -> dict[str, Any]:
        """What must stay the same for trials to be compared. Folders may differ by machine."""
        identity = flatten(self.config.model_dump(mode="json", include={"budget", "objectives"}))
        for name, bound in self.config.constraints.items():
            identity |= flatten(bound.model_dump(exclude_none=True), f"constraints.{name}.")
        if self.config.budget.honest_sites == 1:  # Earlier studies lack the key.
            del identity["budget.honest_sites"]
        for key, dimension in self.space.items():
            values = list(dimension.values) if isinstance(dimension, Choices) else asdict(dimension)
            identity[f"space.{key}"] = _file_names(values) if key in _PATH_KEYS else values
        sections = {"pipeline": self.pipeline.to_log(defaults=True)}
        if self.config.stand_in:
            sections["stand_in"] = {"data": self.trial_pipeline.to_log(defaults=True)["data"]}
        for name, section in sections.items():
            for key, value in flatten(section).items():
                if key.split(".")[0] not in ("name", "federation") and key not in self.space:
                    is_path = key.startswith(_PATH_KEYS)
                    identity[f"{name}.{key}"] = _file_names(value) if is_path else value
        groups = {f"{name}.data.group" for name in sections}
        return identity | {key: None for key in groups if identity.get(key) == NO_GROUP}


def load_search(
    source: SearchSource,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    policy: PolicySource | None = None,
) -> Definition:
    """Reads a search file or a mapping. Overrides of a pipeline's keys go to its pipeline.

    Raises:
        InputError: A file cannot be read, or a key or value is wrong.
    """
    given, origin, folder = read_source(source, "search")
    if "data" in given and "space" not in given:
        raise InputError(
            f"{origin} is a pipeline, not a search file. `fedml-ops init` writes one of those "
            "into search_spaces/."
        )
    frames: Frames = {}
    if isinstance(own := given.get("pipeline"), Mapping):  # Its tables are named by its own keys.
        given["pipeline"] = without_tables(own, frames)
    given, for_pipeline = without_tables(given, frames), {}
    for key, value in without_tables(overrides or {}, frames).items():
        if key.startswith(_PIPELINE_SECTIONS):
            for_pipeline[key] = value
        elif key.startswith("space.") and isinstance(keys := given.get("space"), Mapping):
            given["space"] = {**keys, key.removeprefix("space."): value}
        else:
            given = with_overrides(given, {key: value})
    config = validate(SearchConfig, given, origin)

    pipeline = _pipeline(config, for_pipeline, folder, data_folder, origin)
    if "objectives" not in config.model_fields_set:
        config = config.model_copy(update={"objectives": (task_of(pipeline).objective, "epsilon")})
    trial_pipeline = pipeline
    if config.stand_in:
        trial_pipeline = _on_stand_in(pipeline, config.stand_in, data_folder or folder, origin)
    for each in (pipeline, trial_pipeline):
        each.data.hold(frames)
    space = read_space(config.space, pipeline, origin, folder)
    if both := sorted(for_pipeline.keys() & space.keys()):
        raise InputError(f"{both[0]} is searched, so to fix it write --set space.{both[0]}=VALUE.")
    definition = Definition(
        config, pipeline, trial_pipeline, space, None if policy is None else checked_policy(policy)
    )
    _require_scores(definition, origin)
    return definition


def _pipeline(
    config: SearchConfig,
    overrides: Mapping[str, Any],
    folder: Path,
    data_folder: Path | str | None,
    origin: str,
) -> Pipeline:
    if isinstance(config.pipeline, Mapping):
        pipeline = load_pipeline(config.pipeline, overrides, data_folder or folder)
    elif isinstance(config.pipeline, Path | str):
        path = folder / Path(config.pipeline).expanduser()
        pipeline = load_pipeline(path, overrides, data_folder)
    else:
        raise InputError(f"{origin}: pipeline: give one pipeline file, or its keys.")
    if pipeline.privacy is None:
        raise InputError(
            f"{origin}: the pipeline has `privacy: off`, which no budget can pay for. Turn it on."
        )
    if pipeline.privacy.repeatable_noise and not pipeline.data.public:
        raise InputError(
            f"{origin}: privacy.repeatable_noise protects nothing, so no budget would hold. "
            "Turn it off in the pipeline."
        )
    for site, own in pipeline.per_site.items():
        for key in ("epsilon", "delta"):
            if (getattr(own, key) or 0) > getattr(config.budget, key):
                raise InputError(
                    f"{origin}: per_site.{site}.{key} is above budget.{key}. Lower it."
                )
    return pipeline.with_overrides({"name": config.name})


def _on_stand_in(
    pipeline: Pipeline, data: Mapping[str, Any], folder: Path | str, origin: str
) -> Pipeline:
    # Its sites are not the pipeline's, so their exceptions do not apply.
    own: dict[str, Any] = {"data": {"public": bool(data.get("synthetic")), **data}, "per_site": {}}
    own["federation"] = None
    own["seed"] = pipeline.seed + 1  # With one seed, two synthetic cohorts are the same.
    try:
        stand_in = load_pipeline(pipeline.to_config() | own, data_folder=folder)
    except InputError as error:
        raise InputError(str(error).replace("pipeline: data", f"{origin}: stand_in")) from None
    if not stand_in.data.public:
        raise InputError(
            f"{origin}: stand_in: its records are scored exactly and never charged. If they may "
            "be published, add `public: true`."
        )
    return stand_in


def _require_scores(definition: Definition, origin: str) -> None:
    data = definition.trial_pipeline.data
    task = task_of(definition.trial_pipeline)
    for measure in sorted(definition.measures - COSTS.keys()):
        if measure not in (WORST_SITE.name, *(metric.name for metric in task.metrics)):
            raise InputError(f"{origin}: `task: {task.name}` has no {measure}. Go by accuracy.")
        is_public_enough = data.public_validation and measure != "worst_site_accuracy"
        if not (data.validation_share or is_public_enough):
            raise InputError(
                f"{origin}: {measure} needs validation records, and the sites hold none back. "
                "Set data.validation in the pipeline."
            )


def _file_names(value: Any) -> Any:
    if isinstance(value, list):
        return [_file_names(item) for item in value]
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
