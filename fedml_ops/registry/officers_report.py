"""`fedml-ops report`: one page about a model, for a privacy officer to sign."""

from contextlib import suppress
from pathlib import Path

from fedml_ops.common.errors import InputError, RefusedError, writing
from fedml_ops.config.settings import Settings
from fedml_ops.registry import files
from fedml_ops.registry.card import Standing, officers_report
from fedml_ops.registry.evidence import assumptions
from fedml_ops.registry.locations import Identity, is_folder, opened
from fedml_ops.registry.verification import check
from fedml_ops.registry.versions import Versions, resolve
from fedml_ops.reporting import html
from fedml_ops.tracking.store import Store


def report(model: Path | str, output: Path | str) -> Path:
    """Verifies a model, and writes its report as one HTML file. A revoked version's says so.

    Args:
        model: `models:/NAME@ALIAS`, `models:/NAME/VERSION`, or a folder that `export` wrote.
        output: The file to write.

    Raises:
        RefusedError: Its certificate does not hold.
        InputError: There is no such model.
    """
    if (file := Path(output).expanduser()).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page: end the name {file.name} with .html.")
    if is_folder(model):
        with opened(model) as (folder, _):
            page = _page(folder, None, None)
    else:
        page = _of_version(*resolve(Store(Settings.load()), str(model)))
    with writing(file):
        file.write_bytes(page)
    return file


def keep_in_mlflow(versions: Versions, number: int) -> None:
    """Replaces the version's copy. One that does not verify keeps what it has."""
    with suppress(RefusedError):
        versions.keep_report(number, _of_version(versions, number))


def _of_version(versions: Versions, number: int) -> bytes:
    with versions.fetched(number) as folder:
        try:
            return _page(folder, (versions.name, number), versions.standing(number))
        except RefusedError as error:
            raise RefusedError(
                f"Version {number} of {versions.name!r} is refused: {error}."
            ) from None


def _page(folder: Path, identity: Identity | None, standing: Standing | None) -> bytes:
    stored, evidence = check(folder, identity)
    certificate = stored.model_copy(update={"assumptions": assumptions(evidence)})  # Unsigned.
    sections = officers_report(certificate, files.sha256(folder / files.CERTIFICATE), standing)
    return html.paper(
        f"Privacy report: {certificate.name}, version {certificate.version}", sections
    )
