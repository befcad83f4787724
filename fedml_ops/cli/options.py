"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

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


def parsed(overrides: list[str] | None) -> dict[str, Any]:
    from fedml_ops.config.loading import parse_overrides  # pydantic would slow `--help`.

    return parse_overrides(overrides or ())
