"""`fedml-ops compare`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import Json
from fedml_ops.reporting.report import Paragraph


def compare(
    runs: Annotated[
        list[str] | None, typer.Argument(help="Runs, each by its id, the start of it, or its name.")
    ] = None,
    experiment: Annotated[
        str | None, typer.Option(metavar="NAME", help="Every finished run of an experiment.")
    ] = None,
    study: Annotated[
        str | None, typer.Option(metavar="NAME", help="Every finished run of a search.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="RUN", help="Take deltas against it. Default: the first.")
    ] = None,
    weights: Annotated[
        list[str] | None,
        typer.Option(
            "--weight", metavar="PART=WEIGHT", help="Of the composite score, such as utility=0.6."
        ),
    ] = None,
    budget: Annotated[
        float | None, typer.Option(help="The ε against which that score judges privacy.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--output", metavar="FOLDER", help="Write the CSV and plots.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show runs side by side, with means and intervals over repeats. Default: the latest ten."""
    pairs = [weight.partition("=") for weight in weights or ()]
    comparison = fedml_ops.compare(
        runs or (),
        experiment=experiment,
        study=study,
        baseline=baseline,
        weights={part.strip(): weight for part, _, weight in pairs},
        budget=budget,
        output=folder,
    )
    output.show(comparison, as_json)
    if folder:
        output.say([Paragraph(f"\nWrote comparison.csv and the plots to {folder}.")], as_json)
