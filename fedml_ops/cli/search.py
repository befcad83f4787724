"""`fedml-ops search`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import DataFolder, Json, Overrides, Policy, parsed
from fedml_ops.reporting import terminal
from fedml_ops.reporting.report import Paragraph


def search(
    space: Annotated[Path, typer.Argument(help="A search file.")],
    overrides: Overrides = None,
    data: DataFolder = None,
    policy: Policy = None,
    workers: Annotated[int, typer.Option(help="Processes that run trials.")] = 1,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show how many trials fit, and stop.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Find the trade-offs between accuracy and cost, within a privacy budget. Rerun to resume."""
    from fedml_ops.cli.progress import SearchProgress

    values = parsed(overrides)
    if dry_run:
        plan = fedml_ops.plan_search(space, overrides=values, data_folder=data, policy=policy)
        output.show(plan, as_json, plan.model_dump(exclude={"warnings"}))
        return
    listener = SearchProgress(terminal.console(as_json=as_json))
    result = fedml_ops.run_search(
        space, overrides=values, data_folder=data, workers=workers, policy=policy, listener=listener
    )
    files = "front.html, front.csv and recommended.yaml" if result.front else "trials.csv"
    output.say([Paragraph(f"\nThe run {result.run_id} holds {files}.\n")], as_json)
    output.show(result, as_json, result.model_dump() | {"epsilon_spent": result.epsilon_spent})
    if not result.front:
        raise fedml_ops.RefusedError(f"No trial is feasible ({result.tally}). {_advice(result)}")


def _advice(result: "fedml_ops.SearchResult") -> str:
    if any(trial.measures for trial in result.history):
        return "None met every constraint. Loosen them under a new `name`, or raise `trials`."
    last = next((trial.reason for trial in reversed(result.history) if trial.reason), None)
    return f"The last reason was: {last}" if last else f"It ended because {result.ended}."
