"""`fedml-ops search`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import DataFolder, Json, Overrides, Policy, parsed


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
    from fedml_ops.cli.search_view import SearchView, no_front, summary

    values = parsed(overrides)
    view = SearchView(output.console(as_json=as_json))
    if dry_run:
        plan = fedml_ops.plan_search(space, overrides=values, data_folder=data, policy=policy)
        view.on_plan(plan)
        if as_json:
            output.print_json(plan.model_dump(exclude={"warnings"}))
        return
    result = fedml_ops.run_search(
        space, overrides=values, data_folder=data, workers=workers, policy=policy, listener=view
    )
    view.show_result(result)
    if as_json:
        output.print_json(summary(result))
    if not result.front:
        raise fedml_ops.RefusedError(no_front(result))
