"""A registered version, as results name it. Importing this needs no MLflow."""

from collections.abc import Collection

from fedml_ops.common.schema import Schema


class ModelVersion(Schema):
    name: str
    version: int
    run_id: str
    lineage: tuple[str, ...]
    """The runs that it descends from, the oldest first."""
    aliases: tuple[str, ...]
    revoked: str | None
    """The reason, if its run or an ancestor was revoked."""
    url: str

    @property
    def reference(self) -> str:
        return f"models:/{self.name}/{self.version}"

    @property
    def marks(self) -> str:
        marks = ", ".join((*self.aliases, *(["revoked"] if self.revoked else [])))
        return marks and f" ({marks})"

    def depends_on(self, run_ids: Collection[str]) -> bool:
        return any(run_id in run_ids for run_id in (self.run_id, *self.lineage))

    def __str__(self) -> str:
        return self.reference + self.marks
