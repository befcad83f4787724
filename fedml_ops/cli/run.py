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
from fedml_ops.reporting import terminal
from fedml_ops.reporting.report import Result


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
        typer.Option(metavar="RUN_ID", help="Continue an interrupted run or evaluation."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The run's name. Default: its ε, rank and rounds.")
    ] = None,
    tags: Tags = None,
    as_json: Json = False,
) -> None:
    """Train one model across the sites, and track it in MLflow."""
    from fedml_ops.cli.progress import RunProgress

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
    result: Result
    document = None
    with RunProgress(terminal.console(as_json=as_json), resumes=resume is not None) as listener:
        if pipeline is None:
            result = fedml_ops.resume(resume or "", overrides=values, listener=listener)
        elif dry_run:
            result = fedml_ops.dry_run(pipeline, **options)
            document = _plan_json(result)
        elif repeats is not None:
            result = fedml_ops.run_repeats(
                pipeline, repeats, **options, **labels, listener=listener
            )
            means = {name: mean.value for name, mean in result.means.items()}
            document = result.runs[-1].model_dump() | means | result.model_dump()
        else:
            result = fedml_ops.run(pipeline, **options, **labels, listener=listener)
    output.show(result, as_json, document)


def _plan_json(plan: "fedml_ops.RunPlan") -> dict[str, Any]:
    sites = {
        name: site.model_dump(exclude={"plan"})
        | {"sigma": site.plan.last_sigma, "steps": site.steps, "units": site.plan.size.model_dump()}
        for name, site in plan.sites.items()
    }
    facts = plan.model_dump(include={*dict(plan.guarantee), "parent", "total", "warnings"})
    facts |= {"run_id": None, "run_epsilon": plan.run_epsilon, "rounds": plan.recipe.rounds}
    return facts | {"sites": sites}
