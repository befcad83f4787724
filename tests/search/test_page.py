"""The report, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from fedml_ops import run_search
from tests.support import browser_page

NAME = "<script>window.broken = 1</script> & 'notes'"
PROMPTS = ["it was {mask}", "<b>{mask}</b></script>"]


@pytest.mark.exhaustive
def test_the_page_shows_in_a_browser_and_leads_to_the_runs(search, client):
    search["space"] |= {"model.prompt": PROMPTS, "training.rounds": [1, 2, 3]}
    search["pipeline"]["model"]["max_length"] = 64
    search |= {"name": NAME, "trials": 5, "objectives": ["accuracy", "epsilon", "bytes"]}
    result = run_search(search | {"stop_early": False})
    problems = []
    expect.set_options(timeout=60_000)

    with browser_page() as page:
        page.context.route("http://127.0.0.1:5000/", lambda route: route.fulfill(body="MLflow"))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: r.url.startswith("file:") or problems.append(r.url))
        page.goto(f"file://{client.download_artifacts(result.run_id, 'front.html')}")
        expect(page.locator("h1")).to_have_text(f"Search {NAME}")
        expect(page.locator(".js-plotly-plot")).to_have_count(4)
        expect(page.locator("body")).to_contain_text("too few or too alike")
        front = page.locator(".js-plotly-plot").first
        expect(front.locator(".scatterlayer .point")).to_have_count(5)
        expect(front.locator(".errorbar")).to_have_count(5)
        front.locator(".scatterlayer .point").last.hover(force=True)
        expect(front.locator(".hovertext")).to_contain_text("ε of the whole search")
        expect(page.locator("tr.marked")).to_have_count(len(result.front))
        expect(page.locator("table")).to_contain_text(PROMPTS[1])
        assert page.evaluate("window.broken") is None
        assert problems == []
        buttons = front.locator(".modebar-btn").evaluate_all("all => all.map(b => b.dataset.title)")
        assert buttons
        assert not re.search("cloud|share|studio", " ".join(buttons), re.I)
        page.set_viewport_size({"width": 700, "height": 900})
        page.wait_for_function("document.documentElement.scrollWidth <= innerWidth")
        page.set_viewport_size({"width": 1700, "height": 950})
        page.reload()
        with page.context.expect_page() as opened:
            front.locator(".scatterlayer .point").last.click(force=True)
        assert f"/runs/{result.recommended.run_id}?" in opened.value.url
