"""`fedml-ops audit`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops import figures
from fedml_ops.cli import output
from fedml_ops.cli.options import DataFolder, Json, Overrides, parsed
from fedml_ops.errors import FedmlOpsError


def audit(
    pipeline: Annotated[Path, typer.Argument(help="A pipeline on synthetic or public data.")],
    overrides: Overrides = None,
    data: DataFolder = None,
    canaries: Annotated[int, typer.Option(help="In all, divided among runs and sites.")] = 1000,
    guesses: Annotated[
        int | None, typer.Option(help="Default: a tenth of the canaries, or more for a high ε.")
    ] = None,
    runs: Annotated[int, typer.Option(help="Independent runs; more give a stronger attack.")] = 2,
    secrets: Annotated[int, typer.Option(help="Planted in a generative model's records.")] = 6,
    repeats: Annotated[int, typer.Option(help="The records of each secret's unit.")] = 64,
    as_json: Json = False,
) -> None:
    """Measure leakage with canaries or secrets, and fail if it is above the claimed ε."""
    from rich.progress import Progress

    console = output.console(as_json=as_json)
    hidden = not console.is_terminal
    with Progress(console=console, transient=True, redirect_stdout=False, disable=hidden) as bar:
        task = bar.add_task("Training with canaries", total=None)
        result = fedml_ops.audit(
            pipeline,
            overrides=parsed(overrides),
            data_folder=data,
            canaries=canaries,
            guesses=guesses,
            runs=runs,
            secrets=secrets,
            repeats=repeats,
            on_round=lambda done, total: bar.update(task, completed=done, total=total),
        )

    say, claim = console.print, figures.epsilon(result.epsilon_claimed)
    relation = ", for replacing one unit" * (result.adjacency == "replace_one")
    say(f"Audit {result.run_id}", style="bold")
    say(f"Claimed   ε ≤ {claim} at δ = {result.delta:g}{relation}")
    say(f"Measured  ε ≥ {result.epsilon_lower:.3f}, with {result.confidence:.0%} confidence")
    guessed = f"{result.correct:,} of {result.guesses:,} guesses right"
    found = (
        result.extraction if result.repeats else f"{guessed}, among {result.canaries:,} canaries"
    )
    say(f"Attack    {found}; AUC {result.auc:.3f}")
    if as_json:
        output.print_json(result.model_dump())
    if result.refuted:
        raise FedmlOpsError(
            f"The audit refutes the claim of ε ≤ {claim}. Do not train on private data with this "
            "installation until the cause is found."
        )
    say("\nThe claim was not refuted. An audit can never confirm one.")
    if result.extracted_without_privacy == 0:
        say(
            "warning: no secret was extracted without privacy either, so this audit shows little. "
            "Raise --repeats.",
            style="yellow",
        )
    elif result.epsilon_detectable <= result.epsilon_claimed:
        say(
            f"warning: even a perfect attack would show only ε ≥ {result.epsilon_detectable:.2f}, "
            "so this audit could not have failed. Add canaries, or --set privacy.epsilon=1.",
            style="yellow",
        )
