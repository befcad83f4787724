"""The report and the nested runs, in Chromium."""

import re

from playwright.sync_api import expect

from fedml_ops import run_search
from tests.support import browser_page, ui_server

NAME = "<script>window.broken = 1</script> & 'notes'"
PROMPTS = ["it was {mask}", "<b>{mask}</b></script>"]


def test_the_page_and_the_nested_runs_show_in_a_browser(search, client):
    search["space"]["model.prompt"] = PROMPTS
    search["pipeline"]["model"]["max_length"] = 64
    search |= {"name": NAME, "trials": 5, "objectives": ["accuracy", "epsilon", "bytes"]}
    result = run_search(search | {"stop_early": False})
    experiment, problems = client.get_run(result.run_id).info.experiment_id, []
    expect.set_options(timeout=60_000)

    with ui_server() as address, browser_page() as page:
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: r.url.startswith("file:") or problems.append(r.url))
        page.goto(f"file://{client.download_artifacts(result.run_id, 'front.html')}")
        expect(page.locator("h1")).to_have_text(f"Search {NAME}")
        expect(page.locator(".js-plotly-plot")).to_have_count(5)
        front = page.locator(".js-plotly-plot").first
        expect(front.locator(".scatterlayer .point")).to_have_count(5)
        expect(front.locator(".errorbar")).to_have_count(5)
        front.locator(".scatterlayer .point").last.hover(force=True)
        expect(front.locator(".hovertext")).to_contain_text("ε of the whole search")
        expect(page.locator("tr.front, tr.recommended")).to_have_count(len(result.front))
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
        opened.value.close()

        runs = f"{address}/#/experiments/{experiment}/runs"
        page.goto(f"{runs}/{result.run_id}")
        for trial in result.history:
            expect(page.get_by_role("link", name=f"trial {trial.number}").first).to_be_visible()
        page.goto(f"{runs}/{result.run_id}/artifacts/front.html")
        framed = page.frame_locator("iframe.mlflow-html-iframe")
        expect(framed.locator(".js-plotly-plot .scatterlayer .point").first).to_be_visible()
        page.goto(f"{runs}?searchFilter=tags.`fedml_ops.front`='true'")
        parent = page.get_by_role("gridcell").filter(has=page.get_by_role("link", name="search"))
        parent.get_by_role("button").first.click()  # Nested runs start folded.
        for trial in result.front:
            expect(page.get_by_role("link", name=f"trial {trial.number}").first).to_be_visible()
        for trial in set(range(5)) - {trial.number for trial in result.front}:
            expect(page.get_by_role("link", name=f"trial {trial}")).to_have_count(0)
