"""`fedml-ops keys`"""

import json
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli.options import Json


def command(
    sites: Annotated[list[str], typer.Argument(help="Names of sites that run on this machine.")],
    as_json: Json = False,
) -> None:
    """Print sites' public keys, for a policy to pin."""
    keys = fedml_ops.site_keys(*sites)
    lines = [f"  {json.dumps(site, ensure_ascii=False)}: {key}" for site, key in keys.items()]
    print(json.dumps({"site_keys": keys}) if as_json else "\n".join(["site_keys:", *lines]))
