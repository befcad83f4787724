"""`fedml-ops budget`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fedml_ops
from fedml_ops import figures
from fedml_ops.cli import output
from fedml_ops.cli.options import DataFolder, Json

if TYPE_CHECKING:
    from fedml_ops import Statement, Usage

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
        _print_usage(fedml_ops.usage(unit=unit, site=site), as_json)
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


def _print_usage(usage: "Usage", as_json: bool) -> None:
    from fedml_ops.operations.withdrawal import summary

    if as_json:
        output.print_json(usage.model_dump())
        return
    console = output.console(as_json=False)
    rows = [
        (
            f"{r.name} {r.run_id[:8]}",
            f"{r.started:%Y-%m-%d %H:%M}",
            r.site,
            r.side or "unknown",
            figures.epsilon(r.epsilon),
        )
        for r in usage.runs
    ]
    console.print(output.table(("run", "started (UTC)", "site", "side", "ε"), rows))
    console.print()
    output.facts(console, summary(usage))


def _print(statements: "list[Statement]", as_json: bool, *, together: bool = True) -> None:
    from fedml_ops.privacy.totals import overall

    costs = {statement.account: statement.spent for statement in statements}
    total = overall(costs, "account") if together and costs else None
    if as_json:
        accounts = [statement.model_dump() for statement in statements]
        output.print_json({"accounts": accounts, "total": total and total.model_dump()})
        return
    say = output.console(as_json=False).print
    if not statements:
        say("Nothing has been spent.")
    for statement in statements:
        say(f"Account {statement.account}", style="bold")
        say(f"Spent: {statement.spent}")
        if statement.left:
            say(f"Left:  {statement.left}")
        if statement.spent.limit and not statement.spent.certified:
            say("The limit binds every later run, and what was spent counts against it.")
        rows = [
            (
                f"{run.name} {run.run_id[:8]}" + (" (running)" if run.running else ""),
                f"{run.started:%Y-%m-%d %H:%M}",
                site,
                run.unit,
                figures.epsilon(epsilon),
                f"{run.delta:g}",
            )
            for run in statement.runs
            for site, epsilon in run.sites.items()
        ]
        if rows:
            say(output.table(("run", "started (UTC)", "site", "unit", "ε", "δ"), rows))
        say()
    if total and len(costs) > 1:
        say(f"All runs on the data {total}", style="bold")
