"""`fedml-ops evaluate`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import (
    AllowNonPrivate,
    DataFolder,
    Json,
    Overrides,
    Policy,
    Tags,
    parsed,
    parsed_tags,
)
from fedml_ops.reporting import terminal


def evaluate(
    pipeline: Annotated[Path, typer.Argument(help="Its sites, its ε and its metric are used.")],
    models: Annotated[
        list[str] | None,
        typer.Argument(help="Registered models, exports or runs; the champion first."),
    ] = None,
    overrides: Overrides = None,
    data: DataFolder = None,
    policy: Policy = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the cost, and stop.")] = False,
    allow_non_private: AllowNonPrivate = False,
    name: Annotated[str | None, typer.Option(help="The run's name in MLflow.")] = None,
    tags: Tags = None,
    as_json: Json = False,
) -> None:
    """Score models at the sites, on units that none of them trained on. It is charged."""
    console = terminal.console(as_json=as_json)
    with console.status("Scoring"):
        result = fedml_ops.evaluate(
            pipeline,
            models or [],
            overrides=parsed(overrides),
            data_folder=data,
            allow_non_private=allow_non_private,
            policy=policy,
            dry_run=dry_run,
            run_name=name,
            tags=parsed_tags(tags),
        )
    output.show(result, as_json)
