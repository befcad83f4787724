"""The SuperLink, through which the coordinator and the sites pass their messages."""

import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn

from fedml_ops.config.federation import split_address
from fedml_ops.errors import InputError
from fedml_ops.transport.flower import credentials, runtime
from fedml_ops.transport.flower.access import AccessControl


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
