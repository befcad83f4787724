"""`fedml-ops predict`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import Json
from fedml_ops.errors import InputError, writing

if TYPE_CHECKING:
    from fedml_ops import Predictions


def predict(
    model: Annotated[
        str,
        typer.Argument(help="models:/NAME@champion, an exported folder, or a run (uncertified)."),
    ],
    file: Annotated[Path, typer.Argument(help="A table, or a .txt file of one text a line.")],
    text: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The text column, if not as trained; twice for pairs."),
    ] = None,
    target: Annotated[
        Path | None, typer.Option("--output", metavar="FILE", help="Write the CSV here.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of a text file, such as cp1250.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Label a file. Prints its rows as CSV, each with a label and probabilities added."""
    if target and target.exists() and file.exists() and target.samefile(file):
        raise InputError(f"--output {target} would overwrite the file to label. Choose another.")
    if target and (target.is_dir() or not target.parent.is_dir()):
        raise InputError(f"--output {target}: name a file, in a folder that exists.")
    predictions = fedml_ops.predict(model, file, text=text, encoding=encoding)
    for note in predictions.notes:
        typer.echo(f"note: {note}", err=True)
    if target:
        _write(predictions, target)
        typer.echo(f"Wrote {len(predictions.rows):,} rows to {target}.", err=True)
    if as_json:
        output.print_json({k: v for k, v in vars(predictions).items() if not k.startswith("_")})
    elif not target:
        predictions.write_csv(sys.stdout)


def _write(predictions: "Predictions", target: Path) -> None:
    with writing(target), target.open("w", encoding="utf-8", errors="replace", newline="") as file:
        predictions.write_csv(file)
