"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as training.rounds=3."),
]
DataFolder = Annotated[
    Path | None,
    typer.Option("--data", metavar="FOLDER", help="Where the pipeline's data paths start."),
]
Model = Annotated[
    str, typer.Argument(help="models:/NAME@champion, models:/NAME/VERSION or an exported folder.")
]
Policy = Annotated[
    Path | None,
    typer.Option("--policy", metavar="FILE", help="Refuse a plan that cannot meet this policy."),
]
