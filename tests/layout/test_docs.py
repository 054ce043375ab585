"""What the manual points at is there."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = (
    "bench|cli|cmake|compare|docs|eager|engine|examples|fixtures|harness|include|python|scenario"
    "|scripts|static|tests"
)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    paths = re.findall(rf"`((?:{FOLDERS})/[\w./-]*)[` ]", prose(page))
    broken += [path for path in paths if "NAME" not in path and not (ROOT / path).exists()]
    assert broken == []
