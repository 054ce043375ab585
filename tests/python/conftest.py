"""These tests need the package and a framework; scripts/test-peers makes environments with both."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture
def command():
    """Runs the command that the package carries, and gives what it printed with --json."""

    def run(*words):
        words = [sys.executable, "-m", "qparity", *map(str, words), "--json"]
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    return run
