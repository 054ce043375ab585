"""Files that are not ours stay, and ours stay until there is something to replace them with."""

import resource
import subprocess
import sys

import pytest
import torch
from models import batches, check, train, twins
from torch import nn

import qparity

ONE = [(torch.tensor([1.0, -1.0]), None)]


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def qparity_command(*words, cwd=None):
    subprocess.run([sys.executable, "-m", "qparity", *words], check=True, cwd=cwd)


@pytest.mark.parametrize("name", ["reference.h5", "candidate.h5", "verdict.json"])
def test_a_refused_check_replaces_nothing(name, tmp_path):
    qparity.check(nn.ReLU(), nn.Tanh(), ONE, out=tmp_path)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(qparity.Error, match=name):
        qparity.check(nn.ReLU(), nn.ReLU(), ONE, out=tmp_path)
    assert contents(tmp_path) == before


def test_a_check_that_fails_before_its_first_step_replaces_nothing(tmp_path):
    qparity.check(nn.ReLU(), nn.Tanh(), ONE, out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ZeroDivisionError):
        qparity.check(nn.ReLU(), nn.ReLU(), ONE, loss=lambda y, t: 1 / 0, out=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("data", [ONE, []])
def test_a_check_leaves_no_stale_file_of_ours(data, tmp_path):
    qparity.check(nn.ReLU(), nn.Tanh(), ONE, out=tmp_path)
    qparity_command("report", tmp_path)
    qparity.check(nn.ReLU(), nn.ReLU(), data, out=tmp_path)
    assert sorted(contents(tmp_path)) == ["candidate.h5", "reference.h5", "verdict.json"]
    assert b"diverge" not in contents(tmp_path)["verdict.json"]
    assert len(qparity.open(tmp_path / "reference.h5").steps) == len(data)
    (tmp_path / "report.html").write_text("mine")
    qparity.check(nn.ReLU(), nn.ReLU(), data, out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_nothing_written_holds_an_absolute_path(tmp_path):
    reference, candidate = twins()
    reference.bn.cache, candidate.bn.cache = (f"{tmp_path}/my {each}/table" for each in "ab")
    candidate.bn.eps = 0.1
    assert ".../table" in check(reference, candidate, out=tmp_path).first.explanation
    train(reference, tmp_path / "a.h5", 1)
    train(candidate, tmp_path / "b.h5", 1, follow=tmp_path / "a.h5")
    for name, content in contents(tmp_path).items():
        assert str(tmp_path.parent).encode() not in content, name


def test_an_earlier_recording_stays_until_there_is_a_step(tmp_path, caplog):
    path, model = tmp_path / "a.h5", twins()[0]
    train(model, path, 3)
    before = contents(tmp_path)
    qparity.Recorder(path, model).close()
    with pytest.raises(ZeroDivisionError), qparity.Recorder(path, model) as recorder:
        with recorder.step():
            model(batches()[0][0][: 1 // 0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["a.h5"]) // 5, limits[1]))
    try:
        train(model, path, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "a.h5" in caplog.text
    assert contents(tmp_path) == before
    train(model, path, 2)
    assert list(contents(tmp_path)) == ["a.h5"]
    assert qparity.open(path).steps == [0, 1]
    assert qparity.diff(path, path).verdict == "agree"


def test_a_follower_without_a_step_does_not_pass_on_an_earlier_recording(tmp_path):
    first, second = twins()
    train(first, tmp_path / "a.h5", 1)
    assert train(second, tmp_path / "b.h5", 1, follow=tmp_path / "a.h5")
    recorder = qparity.Recorder(tmp_path / "b.h5", second, follow=tmp_path / "a.h5")
    recorder.close()
    assert recorder.result.verdict == "inconclusive"


def test_a_recorder_refuses_a_checkpoint_at_once(tmp_path):
    qparity_command("init", "s.toml", cwd=tmp_path)
    qparity_command("run", "s.toml", "--steps", "1", "--checkpoint", "ck.h5", cwd=tmp_path)
    before = (tmp_path / "ck.h5").read_bytes()
    with pytest.raises(qparity.Error, match="ck.h5: it is a checkpoint"):
        qparity.Recorder(tmp_path / "ck.h5", nn.ReLU())
    assert (tmp_path / "ck.h5").read_bytes() == before


SUITE = """
import pathlib, pytest, torch

def test_mine(parity):
    data = [(torch.randn(9), None)]
    with pytest.raises(pytest.fail.Exception) as failure:
        parity(torch.nn.ReLU(), torch.nn.Tanh(), data)
    assert "./runs/pytest/test_mine" in str(failure.value)
    assert str(pathlib.Path.cwd()) not in str(failure.value)
    (first,) = pathlib.Path("runs/pytest").iterdir()
    (second := first.with_name(first.name + "-2")).mkdir()
    (second / "notes.txt").write_text("mine")
    (second / "report.html").write_text("mine")
    for _ in range(2):
        parity(torch.nn.ReLU(), torch.nn.ReLU(), data)
    assert sorted(first.parent.iterdir()) == [first, second]
    assert sorted(each.name for each in second.iterdir()) == ["notes.txt", "report.html"]
"""


def test_the_pytest_plugin_deletes_only_its_own_files(tmp_path):
    (tmp_path / "test_mine.py").write_text(SUITE)
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True)
    assert b"1 passed" in done.stdout, done.stdout.decode()
