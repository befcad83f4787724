"""How serialized messages reach the sites."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from fedml_ops.federation.site import Site


class Transport(Protocol):
    def exchange(
        self, requests: Mapping[str, bytes], needed: int | None = None
    ) -> dict[str, bytes]:
        """Delivers each request to the site of that name, and returns their replies.

        A site that does not answer in time is left out. Once `needed` have answered, those that
        are known to be away are not waited for.
        """


class LocalTransport:
    """Sites in this process. They still get nothing but bytes."""

    def __init__(self, sites: Mapping[str, "Site"]) -> None:
        self._sites = sites

    def exchange(
        self, requests: Mapping[str, bytes], needed: int | None = None
    ) -> dict[str, bytes]:
        return {name: self._sites[name].handle(request) for name, request in requests.items()}
