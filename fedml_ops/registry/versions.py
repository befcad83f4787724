"""One registered model in MLflow: its versions and its `champion` alias."""

import hashlib
import json
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import mlflow.artifacts
from filelock import FileLock
from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException

from fedml_ops.config.settings import Settings
from fedml_ops.errors import InputError
from fedml_ops.registry import files
from fedml_ops.registry.certificate import Certificate
from fedml_ops.registry.runs import StoredRun
from fedml_ops.tracking.lookup import paged
from fedml_ops.tracking.names import TAG
from fedml_ops.tracking.store import Store

CHAMPION = "champion"
_REPLACED, _ROLLED_BACK = f"{TAG}replaced", f"{TAG}rolled_back"

_NAME = r"\w([\w .-]{0,198}\w)?"
_REFERENCE = re.compile(r"(models:/)?(?P<name>[^/@:]+)(@(?P<alias>[\w-]+)|/(?P<number>\w{1,9}))?")


class Versions:
    """Tags only point at versions. Whatever they point at is verified before it is used."""

    def __init__(self, store: Store, name: str) -> None:
        if not re.fullmatch(_NAME, name):
            raise InputError(
                f"{name!r} cannot name a model. Use up to 200 letters and digits, with spaces, "
                "dots, hyphens and underscores between them."
            )
        self.name, self._store, self._client = name, store, store.client

    def lock(self, settings: Settings) -> FileLock:
        """Keeps registrations of this name apart, among processes that share `FEDML_OPS_HOME`."""
        settings.home.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256(self.name.encode()).hexdigest()[:16]
        return FileLock(settings.home / f".model-{digest}.lock")

    def holder(self, alias: str = CHAMPION) -> int | None:
        model = self._model()
        number = model.aliases.get(alias) if model else None
        return None if number is None else int(number)

    def numbers(self, run_id: str | None = None) -> list[int]:
        """Ascending; of all versions, or of those from one run."""
        search = partial(self._client.search_model_versions, f"name='{self.name}'")
        found = paged(self._store, search)
        return sorted(int(entry.version) for entry in found if run_id in (None, entry.run_id))

    @contextmanager
    def fetched(self, number: int) -> Iterator[Path]:
        """A copy of the files that MLflow would serve; none if they are gone."""
        with tempfile.TemporaryDirectory() as scratch:
            with self._store.explaining_faults():
                source = self._client.get_model_version_download_uri(self.name, str(number))
                where, folder = {"artifact_uri": source, "tracking_uri": self._store.uri}, scratch
                if mlflow.artifacts.list_artifacts(**where):
                    folder = mlflow.artifacts.download_artifacts(**where, dst_path=scratch)
            yield Path(folder)

    def create(self, run: StoredRun, folder: Path, draft: Certificate) -> Certificate:
        """Stores the sealed model in `folder` with its run, as a version that no alias has yet."""
        from fedml_ops.registry.packaging import seal

        path = f"models/{draft.form}-{secrets.token_hex(4)}"
        facts = draft.model_dump(include={"epsilon", "delta", "unit", "round", "form"})
        facts["total_epsilon"] = draft.total.epsilon
        with self._store.explaining_faults():
            self._client.log_artifacts(run.id, str(folder), path)
            if self._model() is None:
                self._client.create_registered_model(self.name)
            version = self._client.create_model_version(
                self.name,
                f"{run.artifact_uri}/{path}",
                run.id,
                tags={f"{TAG}{key}": str(value) for key, value in facts.items()},
                description=f"ε = {draft.epsilon:g} at δ = {draft.delta:g}. See {files.CARD} "
                f"under {path} in the source run, and check it with `fedml-ops verify`.",
            ).version
            try:
                certificate = seal(folder, draft.model_copy(update={"version": int(version)}))
                for name in (files.CARD, files.CERTIFICATE):
                    self._client.log_artifact(run.id, str(folder / name), path)
            except BaseException:
                self._client.delete_model_version(self.name, version)
                raise
        return certificate

    def remove_unsealed(self) -> None:
        """Deletes versions whose `create` was killed before their certificate had its number."""
        for number in self.numbers():
            with self._store.explaining_faults(), tempfile.TemporaryDirectory() as scratch:
                source = self._client.get_model_version_download_uri(self.name, str(number))
                where = {"artifact_uri": f"{source}/{files.CERTIFICATE}", "dst_path": scratch}
                try:
                    file = mlflow.artifacts.download_artifacts(
                        **where, tracking_uri=self._store.uri
                    )
                    is_unsealed = json.loads(Path(file).read_bytes())["version"] is None
                except (MlflowException, OSError, ValueError, KeyError, TypeError):
                    is_unsealed = False  # Damage of another kind, which `verify` reports.
                if is_unsealed and number != self.holder():
                    self._client.delete_model_version(self.name, str(number))

    def promote(self, number: int) -> None:
        replaced = self.holder()
        with self._store.explaining_faults():
            self._tag(number, _REPLACED, replaced or "")
            self._tag(number, _ROLLED_BACK, False)
            self._client.set_registered_model_alias(self.name, CHAMPION, str(number))

    def roll_back(self, champion: int, earlier: int) -> None:
        with self._store.explaining_faults():
            self._tag(champion, _ROLLED_BACK, True)
            self._client.set_registered_model_alias(self.name, CHAMPION, str(earlier))

    def replaced_by(self, number: int) -> int | None:
        """The version that was champion before this one, if it still exists."""
        tag = self._tags(number).get(_REPLACED)
        return next((earlier for earlier in self.numbers() if str(earlier) == tag), None)

    def was_rolled_back(self, number: int) -> bool:
        return self._tags(number).get(_ROLLED_BACK) == str(True)

    def _tag(self, number: int, key: str, value: object) -> None:
        self._client.set_model_version_tag(self.name, str(number), key, str(value))

    def _tags(self, number: int) -> dict[str, str]:
        with self._store.explaining_faults():
            return dict(self._client.get_model_version(self.name, str(number)).tags)

    def _model(self) -> RegisteredModel | None:
        with self._store.explaining_faults():
            try:
                return self._client.get_registered_model(self.name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                return None


def resolve(store: Store, reference: str) -> tuple[Versions, int]:
    """Raises `InputError` if the model, its alias or its version does not exist."""
    if not (parts := _REFERENCE.fullmatch(reference)):
        raise InputError(
            f"{reference!r} is no model. Write models:/NAME@champion or models:/NAME/1."
        )
    versions = Versions(store, parts["name"])
    if not (numbers := versions.numbers()):
        raise InputError(
            f"No model {versions.name!r} is registered. Check the name, and FEDML_OPS_HOME or "
            "MLFLOW_TRACKING_URI."
        )
    if wanted := parts["number"]:
        number = ({str(n): n for n in numbers} | {"latest": numbers[-1]}).get(wanted)
    else:
        number = versions.holder(wanted := parts["alias"] or CHAMPION)
    if number is None:
        raise InputError(
            f"Model {versions.name!r} has no version or alias {wanted!r}. Its latest version is "
            f"models:/{versions.name}/{numbers[-1]}."
        )
    return versions, number


def log_forms(store: Store, certificate: Certificate) -> None:
    """Logs the size, latency and accuracy of each measured form to the model's run."""
    with store.explaining_faults():
        for form, measured in certificate.forms.items():
            for key, value in measured.model_dump(exclude={"records"}, exclude_none=True).items():
                store.client.log_metric(certificate.run_id, f"form/{form}/{key}", value)
