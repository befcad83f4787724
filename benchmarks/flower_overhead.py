"""What Flower adds to a round: seconds over the simulation, and bytes over those that are logged.

A link and the sites are processes on loopback, with TLS. The sites dial a relay that counts all
that passes, polls and heartbeats included; TCP's own headers are not seen.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from scratch import scratch_homes

import fedml_ops

NOTES = Path(__file__).parent.parent / "docker" / "example" / "notes.py"
COLUMNS = {"text": "note", "label": "acuity", "labels": ["normal", "warning", "critical"]}


class Relay:
    def __init__(self, target: int) -> None:
        self._target, self._server = target, socket.create_server(("127.0.0.1", 0))
        self.port, self.sizes = self._server.getsockname()[1], list[int]()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while near := self._server.accept()[0]:
            try:
                far = socket.create_connection(("127.0.0.1", self._target))
            except OSError:
                near.close()
                continue
            for ends in ((near, far), (far, near)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            while chunk := source.recv(2**16):
                self.sizes.append(len(chunk))
                target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)


class Meter(fedml_ops.RunListener):
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self.rounds: list[tuple[fedml_ops.RoundRecord, int]] = []

    def on_round(self, record: fedml_ops.RoundRecord) -> None:
        sizes, self._relay.sizes = self._relay.sizes, []
        self.rounds.append((record, sum(sizes)))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def start(processes: ExitStack, home: Path, *arguments: object) -> None:
    command = [sys.executable, "-m", "fedml_ops", *map(str, arguments)]
    environment = os.environ | {"FEDML_OPS_SITE_HOME": str(home)}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    processes.enter_context(process)
    processes.callback(process.terminate)


def measure(folder: Path, model: str, sites: list[str], rounds: int) -> tuple[Meter, Meter]:
    fedml_ops.make_credentials(folder, sites)
    port, control = free_port(), f"127.0.0.1:{free_port()}"
    relay, files = Relay(port), {}
    with ExitStack() as processes:
        options = ("--listen", f"127.0.0.1:{port}", "--control", control)
        start(processes, folder, "link", folder / "link", *options)
        for name in sites:
            files[name] = file = folder / "sites" / name / f"{name}.csv"
            subprocess.run([sys.executable, NOTES, file], check=True)
            site = {"name": name, "coordinator": f"127.0.0.1:{relay.port}", "models": model}
            limits = {"data": {"file": file.name, **COLUMNS}, "budget": {"epsilon": 8}}
            file.with_name("site.yaml").write_text(json.dumps(site | limits))
            start(processes, file.with_name("home"), "site", file.with_name("site.yaml"))
        pipeline: dict[str, Any] = {
            "data": {"sites": files, **COLUMNS},
            "model": {"name": model, "rank": 8, "train_a": True},
            "training": {"rounds": 2 * rounds, "head_rounds": rounds, "batch_size": 32},
        }
        simulated, real = Meter(relay), Meter(relay)
        overrides: dict[str, Any] = {"training.local_steps": 1}
        fedml_ops.run(pipeline, overrides=overrides, listener=simulated)
        overrides["federation"] = {"keys": folder / "coordinator", "address": control}
        fedml_ops.run(pipeline, overrides=overrides, listener=real)
    return simulated, real


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--sites", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5, help="of each kind; the first is left out")
    options = parser.parse_args()
    sites = [f"site-{number}" for number in range(options.sites)]
    with scratch_homes() as folder:
        meters = measure(folder, options.model, sites, options.rounds)

    print("Medians a round. Bytes are for one site, up and down together.")
    for kind, lora in (("head alone", False), ("LoRA", True)):
        simulated, real = ([r for r in m.rounds if r[0].trained_lora == lora][1:] for m in meters)
        before, after = (statistics.median(r.seconds for r, _ in rs) for rs in (simulated, real))
        logged = statistics.median(r.bytes_up + r.bytes_down for r, _ in real) / len(sites)
        wire = statistics.median(size for _, size in real) / len(sites)
        print(
            f"{kind:11} simulation {before:.1f} s, Flower {after:.1f} s ({after - before:+.1f} s); "
            f"logged {logged / 1e3:,.1f} kB, wire {wire / 1e3:,.1f} kB "
            f"(+{(wire - logged) / 1e3:.1f} kB, {wire / logged - 1:+.0%})"
        )


if __name__ == "__main__":
    main()
