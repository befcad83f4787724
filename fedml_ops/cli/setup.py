"""`fedml-ops doctor`, `init` and `ui`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import Json


def doctor(
    file: Annotated[Path | None, typer.Argument(help="A pipeline or site file.")] = None,
    as_json: Json = False,
) -> None:
    """Check the configured services, and say what to fix."""
    checkups = fedml_ops.doctor(file)
    is_well = all(checkup.ok for checkup in checkups)
    if as_json:
        output.print_json({"ok": is_well, "services": [c.model_dump() for c in checkups]})
    else:
        for checkup in checkups:
            print(f"{'ok' if checkup.ok else 'FAILED':8}{checkup.service:11}{checkup.finding}")
    raise typer.Exit(0 if is_well else 1)


def init(folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path()) -> None:
    """Write the example files into a folder. Files that exist are left as they are."""
    written = fedml_ops.init(folder)
    for path in written:
        typer.echo(f"wrote {path}")
    if not written:
        typer.echo("The examples are already there.")
    typer.echo(f"Try: fedml-ops run {folder / 'pipelines' / 'vitals.yaml'}")


def ui(port: Annotated[int, typer.Option(help="The port on localhost.")] = 5000) -> None:
    """Open the MLflow UI on the configured store."""
    fedml_ops.ui(port=port, on_address=lambda address: typer.echo(f"The MLflow UI: {address}"))
