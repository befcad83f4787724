"""`fedml-ops init`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops


def command(folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path()) -> None:
    """Write the example files into a folder. Files that exist are left as they are."""
    written = fedml_ops.init(folder)
    for path in written:
        typer.echo(f"wrote {path}")
    if not written:
        typer.echo("The examples are already there.")
    typer.echo(f"Try: fedml-ops run {folder / 'pipelines' / 'vitals.yaml'}")
