"""How bytes reach the sites: within one process, or over Flower."""

from collections.abc import Callable, Mapping


class LocalTransport:
    """Sites in this process. They still get nothing but bytes."""

    def __init__(self, handlers: Mapping[str, Callable[[bytes], bytes]]) -> None:
        self._handlers = handlers

    def exchange(
        self, requests: Mapping[str, bytes], needed: int | None = None
    ) -> dict[str, bytes]:
        return {name: self._handlers[name](request) for name, request in requests.items()}
