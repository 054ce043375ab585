"""Runs each page's examples from top to bottom, and holds their output to what the page shows.

tests/layout/test_docs.py says which kinds of example there are, and checks those that are not run.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
FENCE = re.compile(r"^ *```(\w*) *(\S*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# Another CPU has other last digits, which move the columns and meet other ties.
MEASURED = re.compile(r"\d\.\d{5,}(e[-+]\d+)?|\d(\.\d+)?e[-+]\d+|\d+ near-ties?")


def examples(page):
    return [
        (kind, option, textwrap.dedent(text))
        for kind, option, text in FENCE.findall(page.read_text())
        if kind not in ("sh", "text") and not option.startswith("from=")
    ]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(page)]


def shows(actual, shown):
    def masked(text):
        return re.sub(" +", " ", MEASURED.sub("0", text))

    parts = map(re.escape, re.split(r"^ ?\.\.\.\n", masked(shown), flags=re.MULTILINE))
    return re.fullmatch(r"(?:.*\n)*?".join(parts), masked(actual)) is not None


def run_commands(block):
    for part in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        line, shown = re.split(r"(?<!\\)\n", part, maxsplit=1)
        if re.fullmatch(r"cd \S+", line):
            os.chdir(line.removeprefix("cd "))
            continue
        typed = re.findall(r"^\(qparity\) (.*)", shown, re.MULTILINE)
        keys = "".join(f'echo "(qparity) {each}"\n{each}\n' for each in typed)
        done = subprocess.run(["bash", "-c", line], input=keys, capture_output=True, text=True)
        log = f"$ {line}\n{done.stdout}{done.stderr}"
        assert shows(done.stdout, shown), log
        assert done.returncode in ((0, 1) if re.search("DIVERGE|FAILED|failed", shown) else [0]), (
            log
        )


def run_python(block, file, names):
    # Findings quote the source line, so the code needs a file.
    file.write_text(block)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(block, file, "exec"), names)
    return printed.getvalue()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_print_what_the_page_shows(page, tmp_path, monkeypatch):
    for folder in ("examples", "fixtures"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("GITHUB_ACTIONS", "")
    torch.compiler.reset()
    # torch.compile looks a function's globals up by its module's name.
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    names, printed = vars(main), None
    for index, (kind, option, text) in enumerate(examples(page)):
        if option.startswith("file="):
            Path(option.removeprefix("file=")).write_text(text)
        elif kind == "python":
            (tmp_path / f".{index}").mkdir()
            printed = run_python(text, tmp_path / f".{index}" / "example.py", names)
        elif kind == "output":
            assert shows(printed, text), printed
        else:
            assert kind == "console"
            run_commands(text)


@pytest.mark.parametrize("actual", ["a\nmodel.py:18\n", "a\n", "a\nmodel.py:19\nb\n"])
def test_other_output_is_not_taken(actual):
    assert shows("a\nmodel.py:19\n", "...\nmodel.py:19\n")
    assert not shows(actual, "...\nmodel.py:19\n")


@pytest.mark.parametrize(
    "block", ["$ echo a\nb\n", "$ false\n", "$ echo DIVERGE; exit 2\nDIVERGE\n"]
)
def test_a_command_that_does_something_else_fails(block):
    with pytest.raises(AssertionError):
        run_commands(block)
