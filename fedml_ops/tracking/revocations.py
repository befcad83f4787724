"""The record of revoked runs: one tag for each, on an MLflow experiment of its own.

It outlives the version, the registered model and the run. Earlier releases tagged the version
instead. Those tags count until `tidy` has put them into the record.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from mlflow.entities import Experiment, ViewType
from mlflow.entities.model_registry import ModelVersion as MlflowVersion

from fedml_ops.tracking import links
from fedml_ops.tracking.lookup import paged
from fedml_ops.tracking.model_version import ModelVersion
from fedml_ops.tracking.names import LINEAGE, REVOKED
from fedml_ops.tracking.store import Store

_EXPERIMENT, _PREFIX = "Revoked runs", f"{REVOKED}."
_ABOUT = (
    "Each tag of this experiment revokes a run and every model that descends from it. Do not "
    "delete it: `mlflow gc` would then put those models back into use."
)


@dataclass(frozen=True)
class RevokedRuns:
    reasons: Mapping[str, str] = field(default_factory=dict)
    """By run id."""

    def first(self, run_ids: Sequence[str]) -> str | None:
        """The first of these runs that is revoked."""
        return next((run_id for run_id in run_ids if run_id in self.reasons), None)

    def objection(self, run_ids: Sequence[str]) -> str | None:
        """Why a model is out of use, as a clause. `run_ids` has its run, and then its ancestors."""
        if (revoked := self.first(run_ids)) is None:
            return None
        subject = "its run" if revoked == run_ids[0] else "its ancestor"
        return f"{subject} {revoked} was revoked ({self.reasons[revoked]})"


def revoked_runs(store: Store) -> RevokedRuns:
    """Reads the record, and writes nothing."""
    # Version tags are read first, so that one which is being moved is found in either place.
    versions = paged(store, store.client.search_model_versions)
    tagged = {v.run_id: v.tags[REVOKED] for v in versions if v.run_id and REVOKED in v.tags}
    return RevokedRuns(tagged | _recorded(store))


def record(store: Store, run_id: str, reason: str) -> None:
    """Revokes a run, with one write. A run that is in the record keeps its first reason."""
    _restore(store)
    if run_id not in _recorded(store):
        id = store.experiment_id(_EXPERIMENT, _ABOUT)
        store.write_shared(partial(store.client.set_experiment_tag, id, _PREFIX + run_id, reason))


def tidy(store: Store) -> None:
    """Restores the record if it was deleted, and moves the tags of earlier releases into it."""
    _restore(store)
    for version in list(paged(store, store.client.search_model_versions)):
        if version.run_id and REVOKED in version.tags:
            record(store, version.run_id, version.tags[REVOKED])
            with store.explaining_faults():
                store.client.delete_model_version_tag(version.name, version.version, REVOKED)


def _restore(store: Store) -> None:
    for experiment in _experiments(store):
        is_ours = experiment.name == _EXPERIMENT or _reasons(experiment)
        if is_ours and experiment.lifecycle_stage == "deleted":
            with store.explaining_faults():
                store.client.restore_experiment(experiment.experiment_id)


def _recorded(store: Store) -> dict[str, str]:
    """Every experiment is searched, since ours may have been renamed or deleted."""
    return {id: why for one in _experiments(store) for id, why in _reasons(one).items()}


def _experiments(store: Store) -> list[Experiment]:
    return list(paged(store, partial(store.client.search_experiments, ViewType.ALL)))


def _reasons(experiment: Experiment) -> dict[str, str]:
    tags = experiment.tags.items()
    return {key.removeprefix(_PREFIX): why for key, why in tags if key.startswith(_PREFIX)}


def every_version(store: Store) -> list[ModelVersion]:
    aliases = {m.name: m.aliases for m in paged(store, store.client.search_registered_models)}
    revoked = revoked_runs(store)

    def described(v: MlflowVersion) -> ModelVersion:
        run_id, lineage = v.run_id or "", tuple(v.tags.get(LINEAGE, "").split())
        cause = revoked.first((run_id, *lineage))
        return ModelVersion(
            name=v.name,
            version=int(v.version),
            run_id=run_id,
            lineage=lineage,
            aliases=tuple(
                a for a, n in aliases.get(v.name, {}).items() if int(n) == int(v.version)
            ),
            revoked=revoked.reasons[cause] if cause else v.tags.get(REVOKED),
            url=links.url(store, links.model(v.name, int(v.version))),
        )

    found = map(described, paged(store, store.client.search_model_versions))
    return sorted(found, key=lambda version: (version.name, version.version))
