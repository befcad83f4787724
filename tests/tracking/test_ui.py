"""The MLflow UI, in a real browser."""

import json
import re
from urllib.parse import quote, urlencode

import numpy as np
import pytest
from playwright.sync_api import expect

import fedml_ops
from tests.support import browser_page, ui_server
from tests.tracking.journey import run_search_and_register


def link(address, page, **query):
    """MLflow reads `runs` only if it comes first."""
    values = {key: json.dumps(value) for key, value in query.items()}
    return f"{address}/#/{page}?{urlencode(values, quote_via=quote)}"


def follow(page, title):
    """In the same tab. A click would open a new one, and load all of MLflow's script again."""
    page.goto(page.get_by_role("link", name=title, exact=True).first.evaluate("a => a.href"))


def framed(page):
    return page.frame_locator("iframe.mlflow-html-iframe")


def test_the_printed_links_lead_to_the_results_and_runs_compare(call, quick, client, tmp_path):
    keys, quick["training"]["rounds"] = ["site/site-1/accuracy", "site/site-2/accuracy"], 2
    expect.set_options(timeout=60_000)
    with ui_server() as address:
        run, search, model = run_search_and_register(call, quick, tmp_path)
        runs = run["run_id"], search["recommended"]["run_id"]
        chosen = {"runs": runs, "experiments": [client.get_run(r).info.experiment_id for r in runs]}
        with browser_page() as page:
            follow_links(page, run["url"], search["url"], model["url"])
            drawn = compared(page, address, chosen, keys)
    logged = [client.get_metric_history(run, key) for run in runs for key in keys]
    expected = sorted([metric.value for metric in curve] for curve in logged)
    assert np.allclose(sorted(drawn[::2]), expected)


@pytest.mark.exhaustive
def test_a_click_leads_from_the_front_to_a_trial_and_from_a_version_to_its_papers(
    call, quick, tmp_path
):
    def clicked(start, title):
        page.goto(start)
        with page.context.expect_page() as opened:
            page.get_by_role("link", name=title, exact=True).first.click()
        assert opened.value.url.startswith(address)
        return opened.value

    expect.set_options(timeout=60_000)
    with ui_server() as address, browser_page() as page:
        _, search, _ = run_search_and_register(call, quick, tmp_path)
        child = fedml_ops.run(quick, overrides={"model.start_from": "linked"})
        compared = fedml_ops.evaluate(quick, ["linked", child])
        keys = {"policy": {"epsilon": 20, "delta": 1e-5}, "evaluation": compared.run_id}
        version = fedml_ops.register("linked", run_id=child.run_id, **keys).url
        assert search["recommended"]["run_id"] in clicked(search["url"], "Front: trial 0").url
        expect(clicked(version, "Parent").get_by_text("Version 1").first).to_be_visible()
        assert compared.run_id in clicked(version, "Evaluation").url
        report = framed(clicked(version, "Privacy report"))
        expect(report.get_by_text(compared.run_id)).to_be_attached()


def follow_links(page, run, search, model):
    page.goto(run)
    expect(page.get_by_text("<i>first</i>").first).to_be_visible()
    expect(page.get_by_text(re.compile("ε = .* at δ = .* σ = .* accuracy"))).to_be_in_viewport(
        ratio=1
    )
    expect(page.get_by_text("when this run ended at")).to_be_attached()
    page.get_by_role("link", name="Models", exact=True).click()
    expect(page.get_by_role("link", name="linked", exact=True).first).to_be_visible()

    page.goto(model)
    expect(page.get_by_text("met: epsilon = 8")).to_be_visible()
    follow(page, "Model card")
    expect(page.get_by_text("linked, version 1").first).to_be_visible()

    page.goto(search)
    follow(page, "Trials")
    expect(page.get_by_role("link", name="trial 0: ε=2").first).to_be_visible()
    page.goto(search)
    follow(page, "Front")
    expect(framed(page).locator(".scatterlayer .point").first).to_be_visible()
    page.goto(search)
    follow(page, "Privacy budget today")
    sheet = (
        framed(page).locator("section").filter(has_text="<i>first</i>").filter(has_text="site-1")
    )
    expect(sheet).to_contain_text("linked, version 1 (champion)")


def compared(page, address, chosen, keys):
    page.goto(link(address, "compare-runs", **chosen))
    expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()
    row = page.get_by_role("row").filter(has_text="privacy.epsilon").last
    expect(row.get_by_role("cell")).to_have_text(["8.0", "2.0"])

    curves = link(address, "metric", **chosen, metric=keys[0], plot_metric_keys=keys)
    page.goto(f"{curves}&x_axis=step")
    # MLflow draws each curve twice: as logged, and smoothed by a factor that starts at 0.
    expect(page.locator(".plot-container .trace")).to_have_count(8)
    return page.locator(":has(> .plot-container)").evaluate("p => p.data.map(t => [...t.y])")
