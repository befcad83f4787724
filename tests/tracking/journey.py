"""What a user sees who follows the links that the commands print, in a fresh profile."""

import json
import re

from playwright.sync_api import expect

from tests.support import browser_page, write_yaml


def follow(page, title):
    """MLflow opens the links of a description in a new tab."""
    with page.context.expect_page() as opened:
        page.get_by_role("link", name=title, exact=True).first.click()
    page.close()
    return opened.value


def framed(page):
    return page.frame_locator("iframe.mlflow-html-iframe")


def follow_printed_links(call, pipeline, folder, site):
    """Returns the ids of a run and of a search's trial."""

    def printed(*arguments):
        status, out, said = call(*arguments, "--json")
        assert (status, re.findall(r"In MLflow: (\S+)", said)) == (0, [json.loads(out)["url"]]), (
            said
        )
        return json.loads(out)

    space = {"pipeline": pipeline, "trials": 1, "budget": {"epsilon": 8}}
    space |= {"name": f"{pipeline['name']} search", "space": {"privacy.epsilon": [2]}}
    policy = write_yaml(folder / "policy.yaml", {"epsilon": 8, "delta": 1e-5})
    run = printed("run", write_yaml(folder / "run.yaml", pipeline), "--name", "<i>first</i>")
    search = printed("search", write_yaml(folder / "search.yaml", space))
    model = printed("register", "--run", run["run_id"], "--name", "linked", "--policy", policy)
    expect.set_options(timeout=60_000)
    with browser_page() as page:
        page.goto(run["url"])
        expect(page.get_by_text("<i>first</i>").first).to_be_visible()
        expect(page.get_by_text("when this run ended at")).to_be_attached()
        page.get_by_role("link", name="Models", exact=True).click()
        expect(page.get_by_role("link", name="linked", exact=True).first).to_be_visible()

        page.goto(model["url"])
        expect(page.get_by_text("met: epsilon = 8")).to_be_visible()
        page = follow(page, "Model card")
        expect(page.get_by_text("linked, version 1").first).to_be_visible()

        page.goto(search["url"])
        page = follow(page, "Trials")
        expect(page.get_by_role("link", name="trial 0: ε=2").first).to_be_visible()

        page.goto(search["url"])
        page = follow(page, "Front")
        expect(framed(page).locator(".scatterlayer .point").first).to_be_visible()

        page.goto(search["url"])
        page = follow(page, "Privacy budget today")
        sheet = (
            framed(page).locator("section").filter(has_text="<i>first</i>").filter(has_text=site)
        )
        expect(sheet).to_contain_text("linked, version 1 (champion)")
    return run["run_id"], search["recommended"]["run_id"]
