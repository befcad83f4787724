"""The coordinator's transport to sites on other machines."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from fedml_ops.common.errors import FedmlOpsError, InputError
from fedml_ops.config.federation import FederationConfig
from fedml_ops.transport.flower import credentials
from fedml_ops.transport.flower.node import untrusted
from fedml_ops.transport.flower.runtime import CoordinatorEnd, LinkError, LostMessageError, Presence

_PAUSE_SECONDS, _QUIET_SECONDS = 0.5, 10
_log = logging.getLogger("fedml_ops")


@dataclass
class _Exchange:
    requests: Mapping[str, bytes]
    end: float
    replies: dict[str, bytes] = field(default_factory=dict)
    sent: dict[str, tuple[str, Presence]] = field(default_factory=dict)
    """For each site whose reply is awaited: the request's id, and the node that it went to."""

    @property
    def awaited(self) -> list[str]:
        return [name for name in self.requests if name not in self.replies]


class FlowerTransport:
    """Sends a request again if the site or the link restarts, which costs a site nothing.

    Raises:
        FedmlOpsError: The link cannot be reached, or does not accept the keys.
    """

    def __init__(self, config: FederationConfig) -> None:
        self._config = config
        self._keys = credentials.authority(config.keys), credentials.token(config.keys)
        self._grid: CoordinatorEnd | None = None
        self.exchanges = 0
        try:
            self._connected()
        except (LinkError, LostMessageError) as error:
            raise self._explained(error) from error

    def online(self) -> list[str]:
        try:
            return sorted(self._connected().online())
        except LinkError as error:
            raise self._explained(error) from error

    def exchange(
        self, requests: Mapping[str, bytes], needed: int | None = None
    ) -> dict[str, bytes]:
        """Waits until the deadline; once `needed` have answered, only for sites that are online."""
        self.exchanges += 1
        exchange = _Exchange(requests, time.monotonic() + self._config.deadline)
        needed = len(requests) if needed is None else min(needed, len(requests))
        failure, tell_at = None, time.monotonic() + _QUIET_SECONDS
        while exchange.awaited and time.monotonic() < exchange.end:
            had_grid = self._grid is not None
            try:
                is_waiting, failure = self._advance(exchange), None
            except (LinkError, LostMessageError) as error:
                self._grid, failure, is_waiting = None, error, had_grid
                exchange.sent.clear()
            if not is_waiting and len(exchange.replies) >= needed:
                break
            if not is_waiting and (now := time.monotonic()) > tell_at:
                away = "the link" if failure else ", ".join(exchange.awaited)
                _log.warning("Waiting up to %.0f s for %s to connect.", exchange.end - now, away)
                tell_at = exchange.end
            if failure or not is_waiting:
                time.sleep(_PAUSE_SECONDS)
        if failure and len(exchange.replies) < needed:
            raise self._explained(failure) from failure
        return exchange.replies

    def _advance(self, exchange: _Exchange) -> bool:
        """Sends and collects what it can. Says whether any site was there to wait for."""
        grid, sent = self._connected(), exchange.sent
        online, awaited = grid.online(), exchange.awaited
        for name in awaited:
            if name in online and (name not in sent or sent[name][1] != online[name]):
                seconds = max(1, exchange.end - time.monotonic())
                sent[name] = grid.send(online[name], exchange.requests[name], seconds), online[name]
        names = {id: name for name, (id, _) in sent.items()}
        for id, reply in grid.collect(list(names)) if names else ():
            if id in names:
                del sent[names[id]]
                if reply is not None:
                    exchange.replies[names[id]] = reply
        return any(name in online for name in awaited)

    def _connected(self) -> CoordinatorEnd:
        if self._grid is None:
            self._grid = CoordinatorEnd(self._config.address, *self._keys)
        self._grid.beat()
        return self._grid

    def _explained(self, error: Exception) -> FedmlOpsError:
        address, folder, status = (
            self._config.address,
            self._config.keys,
            getattr(error, "status", 0),
        )
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return InputError(untrusted(address, folder, error))
        if status == 403:
            return InputError(
                f"The link does not accept {folder / credentials.TOKEN}. Copy the link's own."
            )
        if status == 404:
            return InputError(f"federation.address: {address} is not the link's --control address.")
        return FedmlOpsError(
            f"The link at {address} does not answer: {error}. Start `fedml-ops link`, or correct "
            "federation.address."
        )
