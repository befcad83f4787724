"""`fedml-ops plan`"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import Json, parsed


def _value(metavar: str, help: str) -> Any:
    """An option that stays text, so that flags and files are checked by the same schema."""
    return typer.Option(metavar=metavar, help=help, show_default=False)


Text = str | None


def plan(
    requirements: Annotated[Path | None, typer.Argument(help="A requirements file.")] = None,
    records: Annotated[Text, _value("N,N,...", "Each site's number of records.")] = None,
    max_advantage: Annotated[
        Text, _value("P", "Goal: limit a membership attack's true- less false-positive rate.")
    ] = None,
    max_tpr: Annotated[Text, _value("P", "Goal: limit its true-positive rate at --at-fpr.")] = None,
    at_fpr: Annotated[Text, _value("P", "The false-positive rate. Default: 0.01.")] = None,
    max_reconstruction: Annotated[
        Text, _value("P", "Goal: limit the chance of reconstructing a record, given --prior.")
    ] = None,
    prior: Annotated[
        Text, _value("P", "The chance that a blind guess at a record is right.")
    ] = None,
    epsilon: Annotated[Text, _value("E", "Goal: a stated ε, as from a policy.")] = None,
    delta: Annotated[Text, _value("P", "Default: min(1e-5, 1/(10n)).")] = None,
    memory_mb: Annotated[Text, _value("MB,...", "The memory of every site, or of each.")] = None,
    rounds: Annotated[Text, _value("N", "Rounds of training.")] = None,
    target_accuracy: Annotated[Text, _value("P", "Warn if this looks out of reach.")] = None,
    batch_size: Annotated[Text, _value("N", "The expected batch size.")] = None,
    max_batch_size: Annotated[Text, _value("N", "The most records that a step may hold.")] = None,
    honest_sites: Annotated[
        Text, _value("H", "Share noise, trusting that H sites add theirs.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any other key, such as model.rank=4."),
    ] = None,
    compare_samplers: Annotated[
        bool, typer.Option("--compare-samplers", help="Show the three samplers side by side.")
    ] = False,
    ask: Annotated[
        bool, typer.Option("--ask", help="Ask for what is missing, as is usual at a terminal.")
    ] = False,
    target: Annotated[
        Path | None,
        typer.Option(
            "--output", metavar="FILE.yaml", help="Write the pipeline, and beside it the plot."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Turn what you fear and what your machines can hold into ε, σ and a pipeline."""
    from fedml_ops.cli import plan_view

    flags = {
        "records": plan_view.listed(records),
        "max_advantage": max_advantage,
        "max_tpr": max_tpr,
        "at_fpr": at_fpr,
        "max_reconstruction": max_reconstruction,
        "prior": prior,
        "epsilon": epsilon,
        "delta": delta,
        "memory_mb": plan_view.listed(memory_mb),
        "rounds": rounds,
        "target_accuracy": target_accuracy,
        "batch_size": batch_size,
        "max_batch_size": max_batch_size,
        "honest_sites": honest_sites,
    }
    values = {key: value for key, value in flags.items() if value is not None}
    values |= parsed(overrides)
    is_at_terminal = sys.stdin.isatty() and not as_json and not plan_view.is_complete(values)
    if requirements is None and (ask or is_at_terminal):
        values = plan_view.ask(values)
        target = target or plan_view.ask_for_output()

    proposal = fedml_ops.plan(
        requirements, overrides=values, compare_samplers=compare_samplers, output=target
    )
    if as_json:
        output.print_json(proposal.model_dump())
    else:
        plan_view.show(proposal, target)
