import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


class Qparity:
    """Runs the binary as a user would, in a folder of the test's own."""

    def __init__(self, folder):
        self.binary = Path(os.environ.get("QPARITY", ROOT / "build" / "qparity")).resolve()
        self.folder = folder

    def __call__(self, *words, code=None, input="", env=None, cwd=None, timeout=300):
        """Returns the finished process. With `code`, it must have exited with that."""
        done = subprocess.run(
            [self.binary, *map(str, words)],
            input=input,
            env={**os.environ, **(env or {})},
            cwd=cwd or self.folder,
            timeout=timeout,
            capture_output=True,
            text=True,
            check=False,
        )
        assert code in (None, done.returncode), done.stdout + done.stderr
        return done

    def json(self, *words, **options):
        """Adds --json and returns the value printed."""
        return json.loads(self(*words, "--json", **options).stdout)


@pytest.fixture
def qparity(tmp_path):
    return Qparity(tmp_path)


@pytest.fixture
def linear(qparity):
    """Writes a scenario of one quantized layer, with 6 steps of which step 3 evaluates."""

    def write(
        name="s.toml", more="", outputs=3, data='kind = "generated"\nshape = [4]\nclasses = 3'
    ):
        path = qparity.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"""
[model]
layers = [{{ name = "fc", op = "linear", out_features = {outputs} }}]
[[quantize]]
input = "paddle.moving_average_abs_max"
weight = "paddle.abs_max"
[data]
{data}
[schedule]
steps = 6
batch_size = 4
eval_every = 3
{more}
""")
        return name

    return write


@pytest.fixture(scope="module")
def shared_qparity(tmp_path_factory):
    """For a run that several tests of one file look at."""
    return Qparity(tmp_path_factory.mktemp("shared"))


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def scenarios():
    return ROOT / "fixtures" / "scenarios"
