"""`fedml-ops export`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

import fedml_ops
from fedml_ops.cli.options import Json, Model


def command(
    model: Model,
    folder: Annotated[Path, typer.Argument(help="A new folder to write it to.")],
    form: Annotated[
        Literal["adapter", "bundle", "merged", "int8"],
        typer.Option(help="All but `adapter` hold the base model, and so need no hub."),
    ] = "bundle",
    public_test: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Measure accuracy on this; never patient data."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a model to a folder: with its base model, merged, or as int8 ONNX."""
    from fedml_ops.cli import model_view, output

    certificate = fedml_ops.export(model, folder, form=form, public_test=public_test)
    console = output.console(as_json=as_json)
    console.print(f"Wrote {model} to {folder} as {form}\n", style="bold")
    model_view.show_forms(console, certificate)
    if as_json:
        output.print_json(model_view.summary(certificate) | {"folder": folder})
