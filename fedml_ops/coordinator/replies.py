"""Reads the sites' replies, each of which must have exactly the form that was asked for."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fedml_ops.common.errors import FedmlOpsError
from fedml_ops.common.schema import Schema
from fedml_ops.coordinator.events import SiteQuote
from fedml_ops.privacy.totals import model_guarantee
from fedml_ops.protocol.compression import decompress
from fedml_ops.protocol.masking import Words
from fedml_ops.protocol.messages import Message, Opened

Kind = TypeVar("Kind", bound=Schema)


def headers_of(replies: Mapping[str, Message], kind: type[Kind]) -> dict[str, Kind]:
    found: dict[str, Kind] = {}
    for site, reply in replies.items():
        if not isinstance(reply.header, kind):
            raise malformed(site, f"a {reply.header.type!r} message out of turn")
        found[site] = reply.header
    return found


def quotes(opened: Mapping[str, Opened]) -> dict[str, SiteQuote]:
    found = {}
    for site, reply in opened.items():
        if reply.cost is None:
            raise malformed(site, "a plan without its cost")
        before, after = reply.cost
        guarantee = dict(model_guarantee(reply.plan))
        found[site] = SiteQuote(
            **guarantee, plan=reply.plan, before=before, after=after, expected=reply.expected
        )
    return found


def vectors(replies: Mapping[str, Message], name: str, size: int) -> dict[str, NDArray[np.float64]]:
    """The array of that name, from each site that sent one."""
    found = {site: reply.arrays[name] for site, reply in replies.items() if name in reply.arrays}
    for site, array in found.items():
        if array.shape != (size,):
            raise malformed(site, f"{name} of shape {array.shape}, not ({size},)")
    return {site: array.astype(np.float64) for site, array in found.items()}


def numbers(replies: Mapping[str, Message], name: str) -> dict[str, float]:
    return {site: array.item() for site, array in vectors(replies, name, 1).items()}


def words(replies: Mapping[str, Message], size: int) -> list[Words]:
    """Every site's share of a masked sum."""
    found = []
    for site, reply in replies.items():
        share = reply.arrays.get("masked", np.empty(0))
        if share.shape != (size,) or share.dtype not in (np.uint32, np.uint64):
            raise malformed(site, f"no masked share of {size:,} whole numbers")
        found.append(share.astype(f"<u{share.itemsize}", copy=False))
    return found


def updates(replies: Mapping[str, Message], size: int) -> dict[str, NDArray[np.float32]]:
    found = {}
    for site, reply in replies.items():
        if not reply.arrays:
            continue
        try:
            with np.errstate(over="raise"):
                found[site] = decompress(reply.arrays, size)
        except (FedmlOpsError, FloatingPointError):
            raise malformed(site, f"an update that is not {size:,} finite numbers") from None
    return found


def malformed(site: str, what: str) -> FedmlOpsError:
    return FedmlOpsError(
        f"Site {site!r} sent {what}. Run the same release of fedml-ops everywhere."
    )
