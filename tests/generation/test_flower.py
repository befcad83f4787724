"""A real site process that trains a generative model."""

from contextlib import ExitStack

import pytest

import fedml_ops
from fedml_ops.site.ledger import Ledger
from tests.transport.parties import Link, SiteProcess

pytest.importorskip("flwr")


def test_a_real_site_trains_and_is_charged(tmp_path, tiny_writer, pipeline):
    columns = {"text": "note", "target": "acuity"}
    Ledger(tmp_path / "ledger.db")
    with ExitStack() as processes:
        processes.callback((link := Link(tmp_path, ["ward"])).kill)
        keys = {
            "task": "generate",
            "data": {"file": "ward.csv"} | columns,
            "budget": {"epsilon": 20},
        }
        site = SiteProcess(
            link.site_file("ward", tiny_writer, 300, 0, **keys), tmp_path / "ledger.db"
        )
        processes.callback(site.kill)
        site.wait_for("Connected")
        data = columns | {
            "sites": {"ward": "ward.csv"},
            "public_test": pipeline["data"]["public_test"],
        }
        result = fedml_ops.run(
            pipeline | {"data": data, "federation": link.federation(deadline=200)}
        )
        assert [r.round for r in site.charged(result.run_id) if r.kind == "gradient"] == [1, 2]
    assert result.loss == pytest.approx(result.test_loss, abs=1.5)
