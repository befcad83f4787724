"""`fedml-ops withdraw` and `revoke`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import Json


def withdraw(
    units: Annotated[
        list[str] | None, typer.Argument(help="Patients' ids; without data.group, records' texts.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="More: one a line, or a table.")
    ] = None,
    column: Annotated[str | None, typer.Option(help="The table's column of ids.")] = None,
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="With data.local_ids: whose ids they are.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Take them off the list.")] = False,
    as_json: Json = False,
) -> None:
    """Put patients on this site's exclusion list, so that later runs leave them out."""
    result = fedml_ops.withdraw(units or (), file=file, column=column, site=site, undo=undo)
    output.show(result, as_json)


def revoke(
    model: Annotated[str, typer.Argument(help="models:/NAME/VERSION or models:/NAME@ALIAS.")],
    reason: Annotated[str, typer.Option(help="It is shown in MLflow, so name no patient.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List its descendants, and change nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Revoke a version and its descendants for good. None keeps an alias or can be used."""
    output.show(fedml_ops.revoke(model, reason=reason, dry_run=dry_run), as_json)
