"""`fedml-ops budget`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import DataFolder, Json
from fedml_ops.reporting.report import Paragraph, heading

if TYPE_CHECKING:
    from fedml_ops import Statement

Target = Annotated[str, typer.Argument(help="A pipeline file, or an account's name (data.id).")]


def every_account(
    context: typer.Context,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the page for a privacy officer.")
    ] = None,
    unit: Annotated[
        str | None, typer.Option(metavar="ID", help="Show one patient, and the models they are in.")
    ] = None,
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="Show one hospital in the same way.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what each data set has spent and has left, and on what."""
    if unit is not None or site is not None:
        if html or context.invoked_subcommand:
            raise fedml_ops.InputError("Give `budget --unit` and `--site` nothing else but --json.")
        output.show(fedml_ops.usage(unit=unit, site=site), as_json)
        return
    if context.invoked_subcommand is not None and html:
        raise fedml_ops.InputError(
            "The page shows every hospital. Give `budget --html FILE` alone."
        )
    if context.invoked_subcommand is None:
        statements = fedml_ops.budget(html=html)
        if as_json or not html:
            _print(statements, as_json, together=False)
        if html:
            typer.echo(f"Wrote {html}.", err=as_json)


def show(target: Target, data: DataFolder = None, as_json: Json = False) -> None:
    """Show one data set."""
    _print(fedml_ops.budget(target, data_folder=data), as_json)


def set_limit(
    target: Target,
    epsilon: Annotated[float, typer.Option(help="The most that all runs may cost together.")],
    delta: Annotated[float, typer.Option(help="The δ at which that holds.")] = 1e-5,
    replace: Annotated[
        bool, typer.Option("--replace", help="Change a limit that has been drawn on.")
    ] = False,
    honest_sites: Annotated[
        int, typer.Option(metavar="H", help="Trust that H sites of a run add their share of noise.")
    ] = 1,
    data: DataFolder = None,
    as_json: Json = False,
) -> None:
    """Give a data set a lifetime limit."""
    statements = fedml_ops.set_budget(
        target,
        epsilon=epsilon,
        delta=delta,
        replace=replace,
        honest_sites=honest_sites,
        data_folder=data,
    )
    _print(statements, as_json)


def _print(statements: "list[Statement]", as_json: bool, *, together: bool = True) -> None:
    from fedml_ops.privacy.totals import overall

    costs = {statement.account: statement.spent for statement in statements}
    total = overall(costs, "account") if together and costs else None
    if as_json:
        accounts = [statement.model_dump() for statement in statements]
        output.print_json({"accounts": accounts, "total": total and total.model_dump()})
        return
    blocks = [block for statement in statements for block in statement.report()]
    if total and len(costs) > 1:
        blocks.append(heading(f"All runs on the data {total}"))
    output.say(blocks or [Paragraph("Nothing has been spent.")], as_json)
