"""From what a user calls a model to a folder that holds it, unless it must not be used."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fedml_ops.common.errors import AmbiguousNameError, InputError, RefusedError
from fedml_ops.config.settings import Settings
from fedml_ops.model.adapter import PERSONAL, refuse_personal
from fedml_ops.protocol.reports import Lineage
from fedml_ops.registry.files import CERTIFICATE, PAYLOAD, check_personal
from fedml_ops.site.ledger import open_ledger

if TYPE_CHECKING:
    from fedml_ops.protocol.reports import Lineage
    from fedml_ops.tracking.lookup import StoredRun

Identity = tuple[str, int]
"""A registered model's name and version."""


@contextmanager
def opened(model: Path | str) -> Iterator[tuple[Path, Identity | None]]:
    """A folder, `models:/NAME@ALIAS`, `models:/NAME/VERSION`, or a name, for its champion.

    A folder needs no MLflow. A refusal within the context is reworded to name the model.

    Raises:
        InputError: There is no such model.
        RefusedError: It is a registered version, and its run or an ancestor was revoked. Or it
            is a personal model.
    """
    refuse_personal(model)
    folder = Path(model).expanduser()
    is_model = _holds_a_model(folder)
    if is_folder(model) and not is_model:
        raise InputError(
            f"{model} holds no model. Give a folder that `fedml-ops export` wrote, or "
            "models:/NAME@champion."
        )
    try:
        if is_model:
            yield folder, None
        else:
            from fedml_ops.registry.versions import resolve
            from fedml_ops.tracking.store import Store

            versions, number = resolve(Store(Settings.load()), str(model))
            if objection := versions.revoked(number):
                raise RefusedError(objection)
            with versions.fetched(number) as fetched:
                yield fetched, (versions.name, number)
    except RefusedError as error:
        raise RefusedError(f"{model} is refused: {error}.") from None


def is_folder(model: Path | str) -> bool:
    is_path = isinstance(model, Path) or ("/" in model and not model.startswith("models:/"))
    return is_path or _holds_a_model(Path(model).expanduser())


def _holds_a_model(folder: Path) -> bool:
    return (folder / CERTIFICATE).exists() or (folder / "MLmodel").exists()


def personal_payload(model: Path | str) -> Path | None:
    """The folder to load, if it is a personal model. Raises `RefusedError` if that was changed."""
    folder = Path(model).expanduser()
    if not (folder / PERSONAL).is_file():
        return None
    try:
        check_personal(folder)
    except RefusedError as error:
        raise RefusedError(f"{model} is refused: {error}.") from None
    return folder / PAYLOAD


def refuse_revoked(name: object, run_id: str, lineage: "Lineage") -> None:
    """Raises `RefusedError` if there is a store, and it has revoked the run or an ancestor."""
    from fedml_ops.tracking import revocations, store

    if store.exists(settings := Settings.load()):
        revoked = revocations.revoked_runs(store.Store(settings))
        if objection := revoked.objection([run_id, *(one.run_id for one in lineage)]):
            raise RefusedError(f"{name} is refused: {objection}.")


def run_instead(reference: str, no_model: InputError) -> "StoredRun":
    """The run of that name or id, where `opened` has found no model."""
    from fedml_ops.tracking import lookup, store
    from fedml_ops.tracking.lookup import StoredRun

    if reference.startswith("models:/") or not store.exists(settings := Settings.load()):
        raise no_model
    name = reference.removeprefix("runs:/").removesuffix("/adapter")
    try:
        return StoredRun.of(here := store.Store(settings), lookup.named_run(here, name))
    except AmbiguousNameError:
        raise
    except InputError as no_run:
        raise InputError(f"{no_model} {no_run}") from None


def withdrawal_note(run_id: str, lineage: Lineage) -> str | None:
    """Only a ledger on this machine can tell. The note is for the terminal, and is never stored."""
    settings, ancestors = Settings.load(), [one.run_id for one in lineage]
    if not settings.has_ledger:
        return None
    found = open_ledger(settings).register.trained_on_withdrawn([run_id, *ancestors])
    if not found:
        return None
    who = f"Run {run_id}" if run_id in found else f"Its ancestor, run {min(found)},"
    return f"{who} was trained on someone who has since withdrawn."


def require_consent(run_id: str, lineage: Lineage) -> None:
    if note := withdrawal_note(run_id, lineage):
        raise RefusedError(
            f"{note} Nothing was changed. If the withdrawal does not cover earlier models, add "
            "--allow-withdrawn."
        )
