"""The processes of a federation on loopback."""

import fedml_ops
from tests.services import Process
from tests.support import command, free_port, write_notes, write_yaml

COLUMNS = {"text": "note", "label": "acuity", "labels": ["normal", "warning", "critical"]}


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
