"""`fedml-ops ui`"""

from typing import Annotated

import typer

import fedml_ops


def command(port: Annotated[int, typer.Option(help="The port on localhost.")] = 5000) -> None:
    """Open the MLflow UI on the configured store."""
    fedml_ops.ui(port=port, on_address=lambda address: typer.echo(f"The MLflow UI: {address}"))
