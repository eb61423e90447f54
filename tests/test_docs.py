import re
import textwrap
from dataclasses import fields

import pytest
from conftest import ROOT

from settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(name):
    return (ROOT / name).read_text("utf-8")


def test_the_tutorials_code_runs():
    blocks = re.findall(r"```python\n(.*?)```", read("docs/tutorial.md"), re.DOTALL)
    assert len(blocks) >= 8
    names = {}
    for block in blocks:
        exec(textwrap.dedent(block), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_setting_is_documented():
    page = read("docs/settings.md")
    assert [field.name for field in fields(Settings) if f"`{field.name}`" not in page] == []
