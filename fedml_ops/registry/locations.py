"""From what a user calls a model to a folder that holds it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedml_ops.config.settings import Settings
from fedml_ops.errors import InputError, RefusedError
from fedml_ops.registry.files import CERTIFICATE

Identity = tuple[str, int]
"""A registered model's name and version."""


@contextmanager
def opened(model: Path | str) -> Iterator[tuple[Path, Identity | None]]:
    """A folder, `models:/NAME@ALIAS`, `models:/NAME/VERSION`, or a name, for its champion.

    A folder needs no MLflow. A refusal within the context is reworded to name the model.

    Raises:
        InputError: There is no such model.
    """
    folder = Path(model).expanduser()
    is_model = (folder / CERTIFICATE).exists() or (folder / "MLmodel").exists()
    is_path = isinstance(model, Path) or ("/" in model and not model.startswith("models:/"))
    if is_path and not is_model:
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
            with versions.fetched(number) as fetched:
                yield fetched, (versions.name, number)
    except RefusedError as error:
        raise RefusedError(f"{model} is refused: {error}.") from None
