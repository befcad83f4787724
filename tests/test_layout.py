import re
from collections import Counter

from tests.support import ROOT


def test_no_two_classes_share_a_name():
    sources = (path.read_text("utf-8") for path in (ROOT / "fedml_ops").rglob("*.py"))
    names = Counter(n for text in sources for n in re.findall(r"^class ([A-Z]\w+)", text, re.M))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_link_of_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)
