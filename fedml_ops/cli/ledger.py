"""`fedml-ops ledger`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import Json


def backup(
    file: Annotated[Path, typer.Argument(help="A new file.")], as_json: Json = False
) -> None:
    """Copy the ledger to a file, safely even while runs go on."""
    path = fedml_ops.back_up_ledger(file)
    if as_json:
        output.print_json({"file": path})
    else:
        typer.echo(f"Wrote {path}. It holds the ledger's key, so keep it at the site.")


def repair(
    backup: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="A backup to start from.")
    ] = None,
    reports: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="A privacy.json, certificate.json or sites.json. Repeatable."
        ),
    ] = None,
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A site whose whole home was lost. Repeatable."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Charge again what the ledger has lost, from its journal and the signed reports."""
    result = fedml_ops.repair_ledger(backup, reports=reports or (), sites=site or ())
    output.show(result, as_json)


def new_site(
    sites: Annotated[list[str], typer.Argument(help="Other hospitals with known names.")],
) -> None:
    """At the coordinator: accept these sites with a ledger that it does not know."""
    fedml_ops.declare_new_sites(*sites)
    typer.echo(f"Forgot the receipts of {', '.join(sites)}. What they spent is not carried over.")
