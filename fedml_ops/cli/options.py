"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedml_ops.errors import InputError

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
Tags = Annotated[
    list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="Tag the run in MLflow.")
]
AllowNonPrivate = Annotated[
    bool,
    typer.Option("--allow-non-private", help="Accept that `privacy: off` charges ε = ∞ for good."),
]


def parsed_tags(tags: list[str] | None) -> dict[str, str]:
    found = {}
    for assignment in tags or ():
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--tag {assignment}: write KEY=VALUE, such as quarter=2027Q1.")
        found[key.strip()] = value
    return found


def parsed(overrides: list[str] | None) -> dict[str, Any]:
    from fedml_ops.config.loading import parse_overrides  # pydantic would slow `--help`.

    return parse_overrides(overrides or ())
