"""Sends an update from a site to the coordinator through a slow relay that drops once.

python benchmarks/slow_line.py --mb 100 --mbit 10
"""

import argparse
import asyncio
import os
import socket
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import fedml_ops
from fedml_ops.config.federation import FederationConfig
from fedml_ops.transport.flower.node import Node
from fedml_ops.transport.flower.transport import FlowerTransport


class Relay:
    """Passes `rate` bytes a second each way, and cuts the connection that carries byte `cut_at`."""

    def __init__(self, target: int, rate: float, cut_at: int) -> None:
        self._target, self._rate, self._cut_at = target, rate, cut_at
        self.carried = self.cuts = 0

    async def serve(self, port: int) -> None:
        await (await asyncio.start_server(self._connect, "127.0.0.1", port)).serve_forever()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
        ways = [self._carry(reader, far_writer), self._carry(far_reader, writer)]
        await asyncio.wait([*map(asyncio.ensure_future, ways)], return_when="FIRST_COMPLETED")
        for end in (writer, far_writer):
            end.transport.abort()

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while part := await reader.read(2**16):
                self.carried += len(part)
                if self.carried > self._cut_at and not self.cuts:
                    self.cuts += 1
                    return
                await asyncio.sleep(len(part) / self._rate)
                writer.write(part)
                await writer.drain()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=float, default=100)
    parser.add_argument("--mbit", type=float, default=10)
    options = parser.parse_args()
    update, (sites, control, slow) = os.urandom(int(1e6 * options.mb)), (free_port() for _ in "abc")
    relay = Relay(sites, 1e6 * options.mbit / 8, len(update) // 2)
    with tempfile.TemporaryDirectory() as scratch:
        folder, started = Path(scratch), threading.Event()
        fedml_ops.make_credentials(folder, ["ward"])
        address, node = (
            f"127.0.0.1:{control}",
            Node(f"127.0.0.1:{slow}", folder / "sites/ward", print),
        )

        def link() -> None:
            listen = f"127.0.0.1:{sites}"
            fedml_ops.serve_link(
                folder / "link", listen=listen, control=address, log=lambda _: started.set()
            )

        threading.Thread(target=link, daemon=True).start()
        started.wait()
        threading.Thread(target=asyncio.run, args=[relay.serve(slow)], daemon=True).start()
        threading.Thread(
            target=node.serve, args=[lambda _: update, lambda: None], daemon=True
        ).start()
        transport = FlowerTransport(FederationConfig(keys=folder / "coordinator", address=address))
        start = time.perf_counter()
        has_arrived = transport.exchange({"ward": b"?"}) == {"ward": update}
    seconds, carried = time.perf_counter() - start, relay.carried / 1e6
    print(
        f"arrived: {has_arrived}, in {seconds:.0f} s; {carried:.1f} MB carried; cuts: {relay.cuts}"
    )


if __name__ == "__main__":
    main()
