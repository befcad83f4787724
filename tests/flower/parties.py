"""The processes of a federation on loopback."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import fedml_ops
from tests.support import command, free_port, write_notes, write_yaml

COLUMNS = {"text": "note", "label": "acuity", "labels": ["normal", "warning", "critical"]}


def wait_for(condition, seconds=240):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.1)
    return result


class Process:
    """A command in a process group of its own, which can be killed and started again."""

    def __init__(self, arguments, log, environment=None, **options):
        self._arguments, self._log = arguments, log
        self._options = options | {"env": os.environ | (environment or {})}
        self.start()

    @property
    def output(self):
        return self._log.read_text()

    def start(self):
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                self._arguments, stdout=log, stderr=log, start_new_session=True, **self._options
            )

    def wait_until(self, condition):
        wait_for(lambda: condition() or self.popen.poll() is not None)
        assert condition(), self.output

    def wait_for(self, text):
        self.wait_until(lambda: text in self.output)

    def kill(self):
        with suppress(ProcessLookupError):
            if self.popen.returncode is None:
                os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()


class Link(Process):
    """`fedml-ops link`, with new keys for everyone under `folder`."""

    def __init__(self, folder, sites):
        self.folder = folder
        self.address, self.control = (f"127.0.0.1:{free_port()}" for _ in range(2))
        fedml_ops.make_credentials(folder, sites)
        options = ("--listen", self.address, "--control", self.control)
        super().__init__(command("link", folder / "link", *options), folder / "link.log")
        self.wait_for("Sites dial")

    def federation(self, **keys):
        return {"keys": str(self.folder / "coordinator"), "address": self.control} | keys

    def site_file(self, name, model, records, seed, **keys):
        """Beside the site's records, in a folder that is its alone."""
        folder = self.folder / "sites" / name
        write_notes(folder / f"{name}.csv", records, seed)
        site = {"name": name, "coordinator": self.address, "models": str(model)}
        site["data"] = {"file": f"{name}.csv"} | COLUMNS
        return write_yaml(folder / "site.yaml", site | keys)

    def pipeline(self, model, sites, **federation):
        return {
            "name": "notes",
            "data": {"sites": {name: f"{name}.csv" for name in sites}} | COLUMNS,
            "model": {"name": str(model), "rank": 2, "pool_layers": [1, 3]},
            "training": {"rounds": 3, "head_rounds": 1},
            "privacy": {"epsilon": 8, "delta": 1e-5},
            "federation": self.federation(**federation),
        }
