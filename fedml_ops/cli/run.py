"""`fedml-ops run`"""

from pathlib import Path
from typing import Annotated, Any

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


def run(
    pipeline: Annotated[Path | None, typer.Argument(help="A pipeline file.")] = None,
    overrides: Overrides = None,
    data: DataFolder = None,
    policy: Policy = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan and its cost, and stop.")
    ] = False,
    allow_non_private: AllowNonPrivate = False,
    repeats: Annotated[
        int | None,
        typer.Option(metavar="N", help="Make N runs, each one charged, and give their means."),
    ] = None,
    resume: Annotated[
        str | None,
        typer.Option(metavar="RUN_ID", help="Continue an interrupted run, in place of PIPELINE."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The run's name. Default: its ε, rank and rounds.")
    ] = None,
    tags: Tags = None,
    as_json: Json = False,
) -> None:
    """Train one model across the sites, and track it in MLflow."""
    from fedml_ops.cli.compare_view import repeats_summary, show_repeats
    from fedml_ops.cli.run_view import RunView, plan_summary

    values = parsed(overrides)
    if dry_run and repeats is not None:
        raise fedml_ops.InputError("--dry-run prices one run. Leave out --repeats.")
    if resume is not None and any((pipeline, data, policy, dry_run, repeats, name, tags)):
        raise fedml_ops.InputError(
            "A run is resumed with the settings that it began with. Give --resume RUN_ID alone."
        )
    if resume is None and pipeline is None:
        raise fedml_ops.InputError("Name a pipeline file. `fedml-ops init` writes some examples.")
    options: dict[str, Any] = {"overrides": values, "data_folder": data, "policy": policy}
    options["allow_non_private"] = allow_non_private
    labels: dict[str, Any] = {"run_name": name, "tags": parsed_tags(tags)}
    console = output.console(as_json=as_json)
    with RunView(console, resumes=resume is not None) as view:
        if pipeline is None:
            result = fedml_ops.resume(resume or "", overrides=values, listener=view)
            view.show_result(result)
            summary = result.model_dump()
        elif dry_run:
            plan = fedml_ops.dry_run(pipeline, **options)
            view.on_plan(plan)
            summary = plan_summary(plan)
        elif repeats is not None:
            repeated = fedml_ops.run_repeats(pipeline, repeats, **options, **labels, listener=view)
            show_repeats(console, repeated)
            summary = repeats_summary(repeated)
        else:
            result = fedml_ops.run(pipeline, **options, **labels, listener=view)
            view.show_result(result)
            summary = result.model_dump()
    if as_json:
        output.print_json(summary)
