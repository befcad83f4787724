"""`fedml-ops check`"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import DataFolder, Json, Overrides, parsed

_MOST_LABELS, _MOST_CHARACTERS = 12, 100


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
    if as_json:
        output.print_json(reading.model_dump())
        return

    say = output.console(as_json=False).print
    for file in reading.files:
        say(f"{file.path}: {file.rows:,} rows of {file.form}", style="bold")
        if file.labels:
            say(f"  {_listed(file.labels)}")
        for row in file.first_rows:
            say("  " + " | ".join(map(_shortened, row)))
        say()
    rows = [
        (
            name,
            *(f"{n:,}" for n in (at.rows, at.train_units, at.validation_units)),
            _listed(at.labels),
        )
        for name, at in reading.sites.items()
    ]
    headers = ("site", "rows", "training units", "validation units", "labels")
    width = len(headers) - all(not row[-1] for row in rows)
    say(output.table(headers[:width], [row[:width] for row in rows]))
    say(f"\nThe protected unit is each {reading.unit.removeprefix('group:')}.")
    for note in reading.notes:
        say(f"note: {note}", style="yellow")
    say("Nothing was spent. These counts are exact, so keep them at the site.")


def _listed(counts: Mapping[str, int]) -> str:
    shown = [f"{label} {count:,}" for label, count in counts.items()]
    return ", ".join(shown[:_MOST_LABELS]) + ", ..." * (len(shown) > _MOST_LABELS)


def _shortened(cell: str) -> str:
    """Quoted, so that line breaks and a terminal's control codes are seen and not obeyed."""
    return repr(cell[:_MOST_CHARACTERS]) + "..." * (len(cell) > _MOST_CHARACTERS)
