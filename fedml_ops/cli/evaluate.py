"""`fedml-ops evaluate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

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
from fedml_ops.tasks import ranking_metrics

if TYPE_CHECKING:
    from fedml_ops import Evaluation


def evaluate(
    pipeline: Annotated[
        Path | None, typer.Argument(help="Its sites, its ε and its metric are used.")
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Argument(help="Registered models, exports or runs; the champion first."),
    ] = None,
    overrides: Overrides = None,
    data: DataFolder = None,
    policy: Policy = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the cost, and stop.")] = False,
    allow_non_private: AllowNonPrivate = False,
    resume: Annotated[
        str | None,
        typer.Option(metavar="RUN_ID", help="Finish an interrupted one, in place of PIPELINE."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The run's name in MLflow.")] = None,
    tags: Tags = None,
    as_json: Json = False,
) -> None:
    """Score models at the sites, on units that none of them trained on. It is charged."""
    if resume is not None and any((pipeline, data, policy, dry_run, name, tags)):
        raise fedml_ops.InputError(
            "An evaluation is resumed with the settings that it began with. Give --resume RUN_ID "
            "alone."
        )
    if resume is None and pipeline is None:
        raise fedml_ops.InputError("Name a pipeline file, and then the models to score.")
    console = output.console(as_json=as_json)
    with console.status("Scoring"):
        if pipeline is None:
            result = fedml_ops.resume_evaluation(resume or "", overrides=parsed(overrides))
        else:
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
    _show(console, result)
    if as_json:
        output.print_json(result.model_dump())


def _show(console: Console, result: "Evaluation") -> None:
    from fedml_ops.evaluation.results import summary
    from fedml_ops.tasks import wording
    from fedml_ops.tasks.paired import signed

    for warning in result.warnings:
        console.print(f"warning: {warning}", style="yellow")
    first, *others = result.models
    if result.run_id is None:
        console.print(f"Would score {', '.join(m.name for m in result.models)}", style="bold")
    else:
        rows = []
        for same in zip(*(model.standings for model in result.models), strict=True):
            scores = (standing.scores.get(result.metric) for _, standing in same)
            gains = (one.difference and signed(one.difference) for _, one in same[1:])
            rows.append((same[0][0], *scores, *gains))
        gaps = [f"{m.name} less {first.name}" if others[1:] else "difference" for m in others]
        headers = (
            ranking_metrics()[result.metric],
            *(model.name for model in result.models),
            *gaps,
        )
        if first.standings[0][1].scores.get("loss"):
            losses = (model.standings[0][1].scores.get("loss") for model in result.models)
            rows.append((f"loss, {first.standings[0][0]}", *losses, *[None] * len(others)))
        console.print(output.table(headers, rows))
        console.print(f"\nEvaluation {result.run_id}", style="bold")
    output.facts(console, summary(result))
    if result.run_id:
        console.print(wording.INTERVALS, style="dim")
    if result.run_id and result.epsilon and others:
        apart = "A difference is estimated by itself, so it may not equal the gap between scores."
        console.print(apart, style="dim")
    output.link(console, result.url)
