"""`fedml-ops withdraw` and `revoke`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli import output
from fedml_ops.cli.options import Json

_MOST_NAMED = 10


def withdraw(
    units: Annotated[
        list[str] | None, typer.Argument(help="Patients' ids; without data.group, records' texts.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="More: one a line, or a table.")
    ] = None,
    column: Annotated[str | None, typer.Option(help="The table's column of ids.")] = None,
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="With data.local_ids: whose ids they are.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Take them off the list.")] = False,
    as_json: Json = False,
) -> None:
    """Put patients on this site's exclusion list, so that later runs leave them out."""
    result = fedml_ops.withdraw(units or (), file=file, column=column, site=site, undo=undo)
    say, unknown = output.console(as_json=as_json).print, result.unknown
    shown = ", ".join(unknown[:_MOST_NAMED]) + (", …" if unknown[_MOST_NAMED:] else "")
    if undo:
        say(f"Took {len(result.units) - len(unknown):,} unit(s) off the exclusion list.")
    else:
        say(f"Put {len(result.units):,} unit(s) on the exclusion list.")
        say("A later run leaves out a patient by their id in data.group, and a record by its text.")
        say("What was released stays released. `fedml-ops budget --unit ID` lists the models.")
    if unknown:
        finding = "The list did not have" if undo else "This ledger has never met"
        note = f"{finding} {len(unknown):,} of them: {shown}. Check their spelling."
        say(f"note: {note}", style="yellow")
    for note in result.notes:
        say(f"warning: {note}", style="yellow")
    if as_json:
        output.print_json(result.model_dump())


def revoke(
    model: Annotated[str, typer.Argument(help="models:/NAME/VERSION or models:/NAME@ALIAS.")],
    reason: Annotated[str, typer.Option(help="It is shown in MLflow, so name no patient.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List its descendants, and change nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Revoke a version and its descendants for good. None keeps an alias or can be used."""
    result = fedml_ops.revoke(model, reason=reason, dry_run=dry_run)
    console = output.console(as_json=as_json)
    for version in (*result.revoked, *result.descendants):
        console.print(
            f"{'Would revoke' if dry_run else 'Revoked'} {version.reference}", style="bold"
        )
        if "champion" in version.aliases and not dry_run:
            console.print(
                f"{version.name!r} has no champion now. `fedml-ops register --rollback` gives the "
                "alias to the last one that is not revoked, if there is one."
            )
    descendants = ", ".join(version.reference for version in result.descendants)
    output.facts(console, [("Reason", result.reason), ("Descendants", descendants or "none")])
    console.print("Copies and exports still work, and no ε comes back.")
    output.link(console, result.url)
    if as_json:
        output.print_json(result.model_dump())
