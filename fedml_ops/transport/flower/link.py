"""The SuperLink, through which the coordinator and the sites pass their messages."""

import asyncio
import hmac
import socket
import time
from collections.abc import Callable, Collection
from pathlib import Path

import uvicorn
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedml_ops.common.errors import InputError
from fedml_ops.config.federation import split_address
from fedml_ops.transport.flower import credentials, runtime

_CARRYING = (
    "pull-messages",
    "push-messages",
    "pull-object",
    "push-object",
    "confirm-message-received",
)
_NODES = ("activate-node", "deactivate-node", "send-node-heartbeat")
_TASKS = ("acquire-task", "pull-task-input", "send-task-heartbeat", "get-nodes")
SITE_PATHS = {f"/v1/fleet/{call}" for call in (*_CARRYING, *_NODES)}
CONTROL_PATHS = {"/v1/control/start-run", *(f"/v1/runtime/{c}" for c in (*_CARRYING, *_TASKS))}

_SMALL_BYTES = 2**20
_HELD_SECONDS = {"/v1/fleet/pull-messages": 20, "/v1/runtime/pull-messages": 2}
"""Flower's parties poll. A poll that finds nothing is held, which saves time and traffic."""


class AccessControl:
    """The SuperLink's own port offers everything to anyone. The sites' port offers only the calls
    that carry messages, to known keys, whose signatures Flower then checks. The coordinator's
    port offers the calls that run rounds, to the holder of the token.
    """

    def __init__(
        self, app: ASGIApp, *, control_port: int, token: str, header: str, keys: Collection[bytes]
    ) -> None:
        self._app, self._control_port = app, control_port
        self._bearer, self._header, self._keys = f"Bearer {token}".encode(), header.encode(), keys
        self._pushed = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif status := self._verdict(scope):
            await PlainTextResponse("", status)(scope, receive, send)
        elif scope["path"] in _HELD_SECONDS:
            await self._poll(scope, receive, send)
        else:
            await self._app(scope, receive, send)
            if scope["path"].endswith("/push-object"):
                pushed, self._pushed = self._pushed, asyncio.Event()
                pushed.set()

    def _verdict(self, scope: Scope) -> int | None:
        """The status to answer with, or None if the SuperLink may see the request."""
        path, headers = scope["path"], dict(scope["headers"])
        if path == "/health":
            return 200
        is_control = scope["server"][1] == self._control_port
        if path not in (CONTROL_PATHS if is_control else SITE_PATHS):
            return 404
        if is_control and not hmac.compare_digest(headers.get(b"authorization", b""), self._bearer):
            return 403
        if not is_control and headers.get(self._header) not in self._keys:
            return 403
        if b"transfer-encoding" in headers:
            return 411
        most = _SMALL_BYTES + (runtime.PIECE_BYTES if path.endswith("/push-object") else 0)
        return 413 if int(headers.get(b"content-length", 0)) > most else None

    async def _poll(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = [await receive()]
        while request[-1].get("more_body"):
            request.append(await receive())
        end = time.monotonic() + _HELD_SECONDS[scope["path"]]
        gone = asyncio.ensure_future(receive())
        try:
            while not gone.done():
                pushed = asyncio.ensure_future(self._pushed.wait())
                response = await self._ask(scope, request)
                left = end - time.monotonic()
                if left <= 0 or any(part.get("body") for part in response):
                    pushed.cancel()
                    for part in response:
                        await send(part)
                    return
                await asyncio.wait([pushed, gone], timeout=left, return_when="FIRST_COMPLETED")
                pushed.cancel()
                await asyncio.sleep(0.05)  # A message is pushed in several parts.
        finally:
            gone.cancel()

    async def _ask(self, scope: Scope, request: list[Message]) -> list[Message]:
        waiting: asyncio.Queue[Message] = asyncio.Queue()
        for part in request:
            waiting.put_nowait(part)
        response: list[Message] = []

        async def keep(part: Message) -> None:
            response.append(part)

        await self._app({**scope, "state": dict(scope.get("state", {}))}, waiting.get, keep)
        return response


def serve(folder: Path, listen: str, control: str, say: Callable[[str], None]) -> None:
    """Serves until interrupted. It stores nothing: both sides send again what a restart loses."""
    sites, token = credentials.known_sites(folder), credentials.token(folder)
    credentials.check_link_certificate(folder)
    with _listening("--listen", listen) as for_sites, _listening("--control", control) as own:
        port = own.getsockname()[1]
        if for_sites.getsockname()[1] == port:
            raise InputError("--listen and --control need different ports.")
        gate = AccessControl(
            runtime.superlink(sites),
            control_port=port,
            token=token,
            header=runtime.KEY_HEADER,
            keys={runtime.key_header(key) for key in sites.values()},
        )
        config = uvicorn.Config(
            gate,
            ssl_certfile=folder / credentials.LINK_CERTIFICATE,
            ssl_keyfile=folder / credentials.LINK_KEY,
            ws="none",
            log_level="critical",
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=60,
            timeout_graceful_shutdown=1,
        )
        say(f"Sites dial {listen}: {', '.join(sites)}. The coordinator dials {control}.")
        uvicorn.Server(config).run([for_sites, own])


def _listening(option: str, address: str) -> socket.socket:
    try:
        host, port = split_address(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except ValueError as error:
        raise InputError(f"{option} {address}: {error}.") from None
    except OSError as error:
        raise InputError(f"{option} {address}: {error.strerror}. Choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
