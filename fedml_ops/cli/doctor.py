"""`fedml-ops doctor`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli.options import Json


def command(
    file: Annotated[Path | None, typer.Argument(help="A pipeline or site file.")] = None,
    as_json: Json = False,
) -> None:
    """Check the configured services, and say what to fix."""
    from fedml_ops.cli import output

    checkups = fedml_ops.doctor(file)
    is_well = all(checkup.ok for checkup in checkups)
    if as_json:
        output.print_json({"ok": is_well, "services": [c.model_dump() for c in checkups]})
    else:
        for checkup in checkups:
            print(f"{'ok' if checkup.ok else 'FAILED':8}{checkup.service:11}{checkup.finding}")
    raise typer.Exit(0 if is_well else 1)
