"""The registered versions, by the runs that they depend on. It reads tags, and verifies none."""

from collections.abc import Collection

from fedml_ops.tracking import links
from fedml_ops.tracking.lookup import paged
from fedml_ops.tracking.model_version import ModelVersion
from fedml_ops.tracking.names import LINEAGE, REVOKED
from fedml_ops.tracking.store import Store


def every_version(store: Store) -> list[ModelVersion]:
    aliases = {m.name: m.aliases for m in paged(store, store.client.search_registered_models)}
    found = (
        ModelVersion(
            name=v.name,
            version=int(v.version),
            run_id=str(v.run_id),
            lineage=tuple(v.tags.get(LINEAGE, "").split()),
            aliases=tuple(
                a for a, n in aliases.get(v.name, {}).items() if int(n) == int(v.version)
            ),
            revoked=v.tags.get(REVOKED),
            url=links.url(store, links.model(v.name, int(v.version))),
        )
        for v in paged(store, store.client.search_model_versions)
    )
    return sorted(found, key=lambda version: (version.name, version.version))


def revoked_runs(store: Store) -> dict[str, str]:
    """By the run of each revoked version, a clause that says so. It holds for all of the run."""
    return {
        version.run_id: f"{version.reference} was revoked ({version.revoked})"
        for version in every_version(store)
        if version.revoked
    }


def revoked_ancestors(store: Store, run_ids: Collection[str]) -> tuple[str, ...]:
    revoked = revoked_runs(store)
    return tuple(f"Its ancestor {revoked[run_id]}." for run_id in run_ids if run_id in revoked)
