"""Runs the commands of docs/tutorial-python.md, and holds their output to what the page shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SECTIONS = (ROOT / "docs/tutorial-python.md").read_text().split("\n## ")[1:]
# Another CPU has other last digits, and they move the columns.
MEASURED = re.compile(r"\d\.\d{5,}|\d(\.\d+)?e-\d+")


def transcript(section):
    """Each command of the shell, the lines that are typed into it, and all that it shows."""
    blocks = "".join(re.findall(r"```console\n(.*?)```", section, re.DOTALL))
    for part in re.split(r"^\$ ", blocks, flags=re.MULTILINE)[1:]:
        line, _, shown = part.partition("\n")
        typed = re.findall(r"^\(qparity\) (.*)", shown, re.MULTILINE)
        yield line, "".join(f'echo "(qparity) {each}"\n{each}\n' for each in typed), shown


def shows(actual, shown):
    def masked(text):
        return re.sub(" +", " ", MEASURED.sub("0", text))

    parts = map(re.escape, masked(shown).split("...\n"))
    return re.fullmatch(r"(?:.*\n)*?".join(parts), masked(actual)) is not None


@pytest.mark.parametrize("section", SECTIONS, ids=lambda text: text.split()[0])
def test_it_shows_what_its_commands_print(section, tmp_path):
    folder = shutil.copytree(ROOT / re.search(r"`(examples/\w+)`", section)[1], tmp_path / "mine")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "COLUMNS": "100", "GITHUB_ACTIONS": ""}
    commands = list(transcript(section))
    assert len(commands) >= 7
    for line, typed, shown in commands:
        options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run(["bash", "-c", line], input=typed, **options)
        assert shows(done.stdout, shown), f"$ {line}\n{done.stdout}{done.stderr}"
    assert "qparity" not in (folder / "repro.py").read_text().partition("\n")[2]


@pytest.mark.parametrize("actual", ["a\nmodel.py:18\n", "a\n", "a\nmodel.py:19\nb\n"])
def test_other_output_is_not_taken(actual):
    assert shows("a\nmodel.py:19\n", "...\nmodel.py:19\n")
    assert not shows(actual, "...\nmodel.py:19\n")
