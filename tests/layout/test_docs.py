"""What the manual points at is there, and each of its examples is of a kind that is tested."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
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
    if page.name == "CHANGELOG.md":  # It names what is gone.
        paths = []
    broken += [path for path in paths if "NAME" not in path and not (ROOT / path).exists()]
    assert broken == []


def is_excerpt(text, whole):
    lines = iter(line.strip() for line in whole.splitlines())
    shown = [line.strip() for line in text.splitlines()]
    return all(line in lines for line in shown if line not in ("", "// ...", "# ..."))


def test_an_excerpt_has_the_lines_in_their_order():
    assert is_excerpt("a\n// ...\nc", "a\nb\n  c")
    assert not is_excerpt("c\na", "a\nb\nc")


@pytest.mark.parametrize("page", [each for each in PAGES if each.name != "CHANGELOG.md"], ids=str)
def test_each_example_is_tested(page):
    """tests/python/test_manual.py runs `python`, `output` and `console`, and writes `file=NAME`.

    `from=PATH` quotes a file that other tests build or run, `sh` is for setting up and for
    benchmarks, and `text` for formulas and pictures.
    """
    whole = page.read_text()
    for fence in re.finditer(r"^ *```(\w*) *(\S*)\n(.*?)^ *```$", whole, re.MULTILINE | re.DOTALL):
        kind, (option, _, name), text = fence[1], fence[2].partition("="), fence[3]
        if option == "from":
            assert is_excerpt(text, (ROOT / name).read_text()), text
        elif option == "file":
            assert Path(name).stem in whole[fence.end() :], f"nothing uses {name}"
        elif kind == "sh":
            paths = re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w./-]*", text)
            assert [path for path in paths if not (ROOT / path).exists()] == []
        else:
            assert kind in ("python", "output", "console", "text") and not option, fence[0]


def test_the_pages_that_the_code_names_are_there():
    files = [each for folder in FOLDERS.split("|") for each in (ROOT / folder).rglob("*.*")]
    sources = (".cc", ".h", ".py", ".toml", ".yml", ".cmake")
    code = "".join(
        each.read_text() for each in [*ROOT.glob("*.*"), *files] if each.suffix in sources
    )
    named = set(re.findall(r"docs/[a-z\d-]+\.md", code))
    assert named and [page for page in named if not (ROOT / page).exists()] == []
