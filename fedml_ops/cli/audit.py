"""`fedml-ops audit`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import DataFolder, Json, Overrides, parsed
from fedml_ops.errors import FedmlOpsError
from fedml_ops.reporting import figures, terminal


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

    console = terminal.console(as_json=as_json)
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

    output.show(result, as_json)
    if result.refuted:
        raise FedmlOpsError(
            f"The audit refutes the claim of ε ≤ {figures.epsilon(result.epsilon_claimed)}. Do not "
            "train on private data with this installation until the cause is found."
        )
