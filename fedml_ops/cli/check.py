"""`fedml-ops check`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import DataFolder, Json, Overrides, parsed


def check(
    pipeline: Annotated[Path, typer.Argument(help="A pipeline file.")],
    overrides: Overrides = None,
    data: DataFolder = None,
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="Read this site's file alone.")
    ] = None,
    show: Annotated[
        int, typer.Option(metavar="N", min=0, help="Print each file's first N rows.")
    ] = 0,
    as_json: Json = False,
) -> None:
    """Show what is read from your files. Nothing is spent, logged or sent."""
    reading = fedml_ops.check(
        pipeline, overrides=parsed(overrides), data_folder=data, site=site, show=show
    )
    output.show(reading, as_json)
