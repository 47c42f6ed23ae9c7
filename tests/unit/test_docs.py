"""The manual's links lead somewhere, and its table of events names real ones."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]+)#?([^)]*)\)", page.read_text()):
        target = page.parent / path
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_documented_event_is_logged_somewhere():
    source = "".join(path.read_text() for path in (ROOT / "launcher").rglob("*.py"))
    table = (ROOT / "docs" / "commands.md").read_text().partition("| Event |")[2]
    names = [
        name
        for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
        for name in re.findall(r"\w+", cell)
    ]
    assert names and [name for name in names if f'"{name}"' not in source] == []
