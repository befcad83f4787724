"""The registered versions, by the runs that they depend on. It reads tags, and verifies none."""

from mlflow.entities.model_registry import ModelVersion as MlflowVersion

from fedml_ops.tracking import links
from fedml_ops.tracking.lookup import paged
from fedml_ops.tracking.model_version import ModelVersion
from fedml_ops.tracking.names import LINEAGE, REVOKED
from fedml_ops.tracking.revocations import revoked_runs
from fedml_ops.tracking.store import Store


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
