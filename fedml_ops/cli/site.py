"""`fedml-ops site`, and the `link`, `credentials` and `keys` that it needs"""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

import fedml_ops
from fedml_ops.cli.options import Json


def site(
    site_file: Annotated[Path, typer.Argument(help="The site's data, budget, models and keys.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Change a budget that has been drawn on.")
    ] = False,
) -> None:
    """Take part in a real federation, from beside your own file."""
    with suppress(KeyboardInterrupt):
        fedml_ops.serve_site(site_file, replace_budget=replace, log=_log)


def link(
    folder: Annotated[Path, typer.Argument(help="The link's folder of keys.")],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where sites dial in.")
    ] = "127.0.0.1:9092",
    control: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where the coordinator dials in.")
    ] = "127.0.0.1:9093",
) -> None:
    """Run the Flower SuperLink between a coordinator and its sites."""
    with suppress(KeyboardInterrupt):
        fedml_ops.serve_link(folder, listen=listen, control=control, log=_log)


def credentials(
    folder: Annotated[Path, typer.Argument(help="Where to write them.")],
    site: Annotated[list[str], typer.Option(metavar="NAME", help="A site; repeat for each.")],
    host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name or address of the link.")
    ] = None,
) -> None:
    """Make the certificates and keys for a trial federation."""
    folders = fedml_ops.make_credentials(folder, site, hosts=host or ())
    print("Give each party its own folder, and no other:", *folders, sep="\n  ")


def _log(line: str) -> None:
    print(f"{datetime.now():%Y-%m-%d %H:%M:%S}  {line}", flush=True)


def keys(
    sites: Annotated[list[str], typer.Argument(help="Names of sites that run on this machine.")],
    as_json: Json = False,
) -> None:
    """Print sites' public keys, for a policy to pin."""
    keys = fedml_ops.site_keys(*sites)
    lines = [f"  {json.dumps(site, ensure_ascii=False)}: {key}" for site, key in keys.items()]
    print(json.dumps({"site_keys": keys}) if as_json else "\n".join(["site_keys:", *lines]))
