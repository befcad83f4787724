"""`fedml-ops verify`"""

from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli.options import Json, Model


def command(
    model: Model,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also hold it to your own policy and keys.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Recompute a model's guarantee from its certificate, without the data or the ledger."""
    from fedml_ops.cli import model_view, output

    result = fedml_ops.verify(model, policy=policy)
    pinned = policy is not None and bool(result.policy.site_keys)
    model_view.show_verification(output.console(as_json=as_json), result, keys_pinned=pinned)
    if as_json:
        facts = {"certificate_sha256": result.certificate_sha256, "keys_pinned": pinned}
        output.print_json({"verified": True} | model_view.summary(result.certificate) | facts)
