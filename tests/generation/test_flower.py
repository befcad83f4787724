"""A real site process that trains a generative model."""

from contextlib import ExitStack

import pytest

import fedml_ops
from fedml_ops.site.ledger import Ledger
from tests.forks import forking
from tests.transport.parties import Link, SiteProcess

pytest.importorskip("flwr")
pytestmark = forking


@pytest.mark.exhaustive
def test_a_real_site_is_charged_and_learns_as_a_simulated_one(
    tmp_path, tiny_writer, pipeline, monkeypatch
):
    columns = {"text": "note", "target": "acuity", "group": "none"}
    # The site gets a copy, so that both split the records alike.
    Ledger(ledger := tmp_path / "ledger.db")
    keys = {"task": "generate", "data": {"file": "ward.csv"} | columns, "budget": {"epsilon": 20}}
    pipeline["privacy"]["repeatable_noise"] = True
    pipeline["data"] = columns | {
        "sites": {"ward": str(tmp_path / "sites" / "ward" / "ward.csv")},
        "public_test": pipeline["data"]["public_test"],
    }
    with ExitStack() as processes:
        processes.callback((link := Link(tmp_path, ["ward"])).kill)
        file = link.site_file("ward", tiny_writer, 300, 0, allow_repeatable_noise=True, **keys)
        processes.callback((site := SiteProcess(file, ledger)).kill)
        site.wait_for("Connected")
        real = fedml_ops.run(pipeline | {"federation": link.federation(deadline=200)})
        assert [r.round for r in site.charged(real.run_id) if r.kind == "gradient"] == [1, 2]
    monkeypatch.setenv("FEDML_OPS_LEDGER_URL", f"sqlite:///{ledger}")
    simulated = fedml_ops.run(pipeline)
    assert (real.loss, real.test_loss) == pytest.approx((simulated.loss, simulated.test_loss))
