"""The processes of a federation on loopback."""

import json
import shutil

import fedml_ops
from fedml_ops.site.ledger import Ledger
from tests.services import Command
from tests.support import free_port, write_notes, write_yaml
from tests.transport.watched_site import watch

COLUMNS = {"text": "note", "label": "acuity", "labels": ["normal", "warning", "critical"]}
COLUMNS["group"] = "none"


class Link(Command):
    """`fedml-ops link`, with new keys for everyone under `folder`."""

    def __init__(self, folder, sites):
        self.folder = folder
        self.address, self.control = (f"127.0.0.1:{free_port()}" for _ in range(2))
        fedml_ops.make_credentials(folder, sites)
        options = ("--listen", self.address, "--control", self.control)
        super().__init__(["link", folder / "link", *options], folder / "link.log")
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


class SiteProcess(Command):
    def __init__(self, file, ledger):
        self.folder, home = file.parent, file.parent / "home"
        home.mkdir(exist_ok=True)
        shutil.copy(ledger, home)
        environment = {"FEDML_OPS_SITE_HOME": str(home), "FEDML_OPS_HOME": str(self.folder / "no")}
        log = self.folder / "log"
        super().__init__(["site", file.name], log, environment, cwd=self.folder, prepare=watch)

    @property
    def ledger(self):
        return Ledger(self.folder / "home/ledger.db")

    def hold(self, round=""):
        (self.folder / "held").unlink(missing_ok=True)
        (self.folder / "hold").write_text(str(round))

    def wait_until_held(self):
        self.wait_until((self.folder / "held").exists)

    def noted(self, file, run_id):
        rows = map(json.loads, (self.folder / file).read_text().splitlines())
        return [tuple(row[1:]) for row in rows if row[0] == run_id]

    def charged(self, run_id):
        (line,) = (x for x in self.ledger.histories()[0].entries if x.run_id == run_id)
        return [line.plan.releases[position] for position in line.positions]
