"""The dumps of a check from Python, with no framework at hand.

The sample is that of examples/torch_qat, with PyTorch 2.10.
"""

import shutil

import pytest


@pytest.fixture
def run(qparity, root):
    shutil.copytree(root / "fixtures/samples/check_v2", qparity.folder / "run")
    return qparity


def test_the_debugger_has_the_source_the_trail_and_the_kernel(run):
    said = run("debug", "run", input="why\nlist\n", code=0).stdout
    assert "=>   17          return F.avg_pool2d(x, 3, 2, ceil_mode=True)" in said
    assert "it starts here" in said and "tmp0 / 9" in said


def test_each_side_is_audited_alone(run):
    assert run.json("audit", "run/candidate.h5", code=1)["first"]["layer"] == "down"
    run("audit", "run/reference.h5", code=0)


def test_reduce_writes_a_script(run):
    run("reduce", "run", "-o", "case.toml", code=2)
    for _ in range(2):
        run("reduce", "run", code=0)
    text = (run.folder / "run/repro.py").read_text()
    compile(text, "repro.py", "exec")
    assert "avg_pool2d_backward" in text
