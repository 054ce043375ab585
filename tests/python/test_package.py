"""The installed wheel: its command, its plugin, and its libraries beside other people's."""

import itertools
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import qparity

ROOT = Path(__file__).resolve().parents[2]


def python(code, folder):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_command_runs_a_scenario(tmp_path):
    program = Path(sys.executable).with_name("qparity")
    subprocess.run([program, "init"], cwd=tmp_path, check=True)
    (scenario,) = tmp_path.glob("*.toml")
    subprocess.run([program, "run", scenario, "--steps", "3"], cwd=tmp_path, check=True)
    assert subprocess.run([program, "diff", "absent.h5", "too.h5"]).returncode == 2
    said = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    assert qparity.__version__ == metadata.version("qparity") == said.split()[-1]


def test_it_has_types_and_its_own_libraries():
    files = {each.name for each in metadata.files("qparity")}
    assert {"py.typed", "_native.pyi"} <= files
    assert any(name.startswith("libhdf5") for name in files)


def test_it_imports_no_framework(tmp_path):
    code = "import sys, qparity; print({'torch', 'paddle', 'h5py'} & set(sys.modules))"
    assert python(code, tmp_path) == "set()\n"


USE_ALL = """
import numpy as np
x = np.ones((1, 1, 4, 4), np.float32)
for make in (torch.nn.Conv2d, paddle.nn.Conv2D):
    a, b = make(1, 2, 3), make(1, 2, 3)
    assert qparity.check(a, b, [(x, None)], out="run").verdict == "diverge"
    assert qparity.check(a, copy.deepcopy(a), [(x, None)], out="run").verdict == "agree"
with h5py.File("plain.h5", "w") as file:
    file["x"] = x
assert (qparity.open("plain.h5")["x"] == 1).all()
h5py.File("run/reference.h5").close()
"""
ORDERS = list(itertools.permutations(["qparity", "torch", "paddle", "h5py"]))
# Between them, these have each two in both orders and ours in every place.
QUICK = [ORDERS[index] for index in (0, 10, 14, 23)]


@pytest.mark.parametrize(
    "order",
    [pytest.param(each, marks=[] if each in QUICK else pytest.mark.slow) for each in ORDERS],
    ids="-".join,
)
def test_any_import_order(order, tmp_path):
    # With or without us, conda's PyTorch cannot use the C++ library that Paddle would load.
    first = "import numpy\n" if order[0] == "paddle" else ""
    python(f"{first}import copy, {', '.join(order)}\n{USE_ALL}", tmp_path)


def test_the_example_in_the_docs(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert python(example[1], tmp_path).startswith("AGREE over 5 steps")


SUITE = """
import torch

def run(parity, other):
    models = torch.nn.Sequential(torch.nn.ReLU()), torch.nn.Sequential(other)
    parity(*models, [(torch.randn(9), None)])

def test_same(parity):
    run(parity, torch.nn.ReLU())

def test_other(parity):
    run(parity, torch.nn.Tanh())
"""


def test_the_pytest_plugin_hides_the_dumps_of_a_rank(tmp_path):
    as_a_rank = "from qparity._ranks import world\nworld.own_rank = lambda: 1\n"
    (tmp_path / "test_mine.py").write_text(as_a_rank + SUITE)
    subprocess.run([sys.executable, "-m", "pytest", "test_mine.py"], cwd=tmp_path)
    (dump,) = tmp_path.rglob("reference.h5")
    assert dump.parent.name == "rank1"
    assert [*(tmp_path / "runs").rglob(".gitignore")] == [dump.with_name(".gitignore")]


def test_the_pytest_plugin_under_xdist(tmp_path):
    (tmp_path / "test_mine.py").write_text(SUITE)
    words = [sys.executable, "-m", "pytest", "-n", "2", "test_mine.py"]
    said = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in said
    assert "DIVERGE at step 0 (train), layer 0" in said
    (kept,) = (tmp_path / "runs/pytest").iterdir()
    assert kept.name.startswith("test_other")
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    words = ["git", "ls-files", "--others", "--exclude-standard"]
    listed = subprocess.check_output(words, cwd=tmp_path, text=True)
    assert "test_mine.py" in listed and "runs/" not in listed
    assert qparity.diff(kept / "reference.h5", kept / "candidate.h5").first.layer == "0"


def test_a_build_beside_condas_pytorch_takes_none_of_its_libraries(tmp_path):
    assert (Path(sys.prefix) / "conda-meta").is_dir(), "scripts/test-peers makes the environment"
    path = f"{sys.prefix}/bin:{os.environ['PATH']}"
    words = ["cmake", "-S", ROOT, "-B", tmp_path, "-DQPARITY_BUILD_TESTS=OFF"]
    subprocess.run(words, env=os.environ | {"PATH": path}, check=True, capture_output=True)
    assert f"{sys.prefix}/lib" not in (tmp_path / "CMakeCache.txt").read_text()
