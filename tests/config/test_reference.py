import runpy

from tests.support import ROOT


def test_the_configuration_page_is_current_and_explains_every_key():
    script = runpy.run_path(str(ROOT / "scripts/configuration.py"))
    page = script["page"]()
    assert [line for line in page.splitlines() if line.endswith("|  |")] == []
    assert script["PAGE"].read_text("utf-8") == page, "run: python scripts/configuration.py"
