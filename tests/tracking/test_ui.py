"""The MLflow UI, in a real browser."""

import json
from urllib.parse import quote, urlencode

import numpy as np
from playwright.sync_api import expect

import fedml_ops
from tests.support import browser_page, ui_server


def link(address, page, **query):
    """MLflow reads `runs` only if it comes first."""
    values = {key: json.dumps(value) for key, value in query.items()}
    return f"{address}/#/{page}?{urlencode(values, quote_via=quote)}"


def test_the_ui_compares_two_runs_and_draws_each_sites_curve(pipeline, client):
    runs = [fedml_ops.run(pipeline, overrides={"privacy.epsilon": e}).run_id for e in (2, 8)]
    chosen = {"runs": runs, "experiments": [client.get_run(runs[0]).info.experiment_id]}
    keys = ["site/site-1/accuracy", "site/site-2/accuracy"]
    expect.set_options(timeout=60_000)
    with browser_page() as page, ui_server() as address:
        page.goto(link(address, "compare-runs", **chosen))
        expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()
        row = page.get_by_role("row").filter(has_text="privacy.epsilon").last
        expect(row.get_by_role("cell")).to_have_text(["2.0", "8.0"])

        curves = link(address, "metric", **chosen, metric=keys[0], plot_metric_keys=keys)
        page.goto(f"{curves}&x_axis=step")
        # MLflow draws each curve twice: as logged, and smoothed by a factor that starts at 0.
        expect(page.locator(".plot-container .trace")).to_have_count(8)
        drawn = page.locator(":has(> .plot-container)").evaluate("p => p.data.map(t => [...t.y])")
    logged = [client.get_metric_history(run, key) for run in runs for key in keys]
    expected = sorted([metric.value for metric in curve] for curve in logged)
    assert np.allclose(sorted(drawn[::2]), expected)
