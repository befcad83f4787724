"""The MLflow UI, in a real browser."""

import json
from urllib.parse import quote, urlencode

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import browser_page, ui_server
from tests.tracking.journey import follow_printed_links


def link(address, page, **query):
    """MLflow reads `runs` only if it comes first."""
    values = {key: json.dumps(value) for key, value in query.items()}
    return f"{address}/#/{page}?{urlencode(values, quote_via=quote)}"


@pytest.mark.pages
def test_the_printed_links_lead_to_the_results_and_runs_compare(call, pipeline, client, tmp_path):
    keys = ["site/site-1/accuracy", "site/site-2/accuracy"]
    with ui_server() as address:
        runs = follow_printed_links(call, pipeline, tmp_path, "site-1")
        chosen = {"runs": runs, "experiments": [client.get_run(r).info.experiment_id for r in runs]}
        drawn = compared(address, chosen, keys)
    logged = [client.get_metric_history(run, key) for run in runs for key in keys]
    expected = sorted([metric.value for metric in curve] for curve in logged)
    assert np.allclose(sorted(drawn[::2]), expected)


def compared(address, chosen, keys):
    with browser_page() as page:
        page.goto(link(address, "compare-runs", **chosen))
        expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()
        row = page.get_by_role("row").filter(has_text="privacy.epsilon").last
        expect(row.get_by_role("cell")).to_have_text(["8.0", "2.0"])

        curves = link(address, "metric", **chosen, metric=keys[0], plot_metric_keys=keys)
        page.goto(f"{curves}&x_axis=step")
        # MLflow draws each curve twice: as logged, and smoothed by a factor that starts at 0.
        expect(page.locator(".plot-container .trace")).to_have_count(8)
        return page.locator(":has(> .plot-container)").evaluate("p => p.data.map(t => [...t.y])")
