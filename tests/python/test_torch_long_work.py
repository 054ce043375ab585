"""Long work shows progress, and neither Ctrl-C nor a full disk leaves a wrong verdict."""

import contextlib
import io
import json
import os
import pty
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
from models import Lambda, batches, check, twins
from torch import nn

import qparity
from qparity import _progress

ONE = [(torch.tensor([1.0, -1.0]), None)]


def total(output, _):
    return output.sum()


@pytest.fixture
def eagerly(monkeypatch):
    for name in ("DELAY", "REDRAWN", "LOGGED"):
        monkeypatch.setattr(_progress, name, 0.01)


def wait_until(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def waiting(condition):
    def forward(x):
        wait_until(condition)
        return x + 1

    return nn.Sequential(Lambda(forward))


def test_a_short_check_prints_nothing_and_leaves_no_thread(capfd):
    threads = threading.enumerate()
    qparity.check(nn.ReLU(), nn.ReLU(), ONE).assert_agree()
    assert capfd.readouterr() == ("", "")
    assert threading.enumerate() == threads


@pytest.mark.parametrize(("kind", "count"), [(list, "step 1 of 2"), (iter, "step 1")])
def test_a_log_gets_lines_within_one_step(kind, count, eagerly):
    line = f"  {count}  running the candidate"
    with contextlib.redirect_stderr(io.StringIO()) as log:
        models = [waiting(lambda: log.getvalue().count(line) > 1) for _ in range(2)]
        qparity.check(*models, kind(2 * ONE)).assert_agree()
    assert all(each.startswith("qparity check  ") for each in log.getvalue().splitlines())
    assert "\r" not in log.getvalue()


def test_a_terminal_has_one_line_which_is_erased(eagerly):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, contextlib.redirect_stderr(stream):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TERM", "xterm")
            with _progress.shown("outer"), _progress.shown("inner"):
                _progress.stage("judging")
                _progress.at("layer" * 40)
                shown = b""
                while b"judging layer" not in shown:
                    shown += os.read(screen, 1 << 16)
        stream.write("$")
        stream.flush()
        while not shown.endswith(b"$"):
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    _, *lines, blank, prompt = shown.decode().split("\r")
    assert all(each.startswith("qparity outer  ") and len(each) < 80 for each in lines)
    assert (blank, prompt) == (" " * 79, "$")


@pytest.mark.parametrize("why", ["switched off", "rank 1"])
def test_it_keeps_quiet(why, eagerly, monkeypatch, capfd):
    if why == "switched off":
        monkeypatch.setenv("QPARITY_PROGRESS", "0")
    else:
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    with _progress.shown("check"):
        time.sleep(0.1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("kind", "rounds", "verdict"),
    [
        ("eager", 12, "inconclusive"),
        pytest.param("faulty", 40, "diverge", marks=pytest.mark.slow),
        ("deployed", 12, "inconclusive"),
        *(
            pytest.param(kind, 150, verdict, marks=pytest.mark.slow)
            for kind, verdict in dict.fromkeys(
                ["eager", "compiled", "deployed", "paddle"], "inconclusive"
            ).items()
        ),
    ],
)
def test_ctrl_c_at_random_moments(kind, rounds, verdict, tmp_path):
    script = Path(__file__).with_name("interrupted_runs.py")
    words = [sys.executable, script, kind, str(rounds), tmp_path]
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert set(json.loads(done.stdout)["outcomes"]) - {"kept"} == {verdict}


@pytest.fixture
def ctrl_c():
    """A shell starts a job in the background with the signal ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, handler)


def verdicts(folder):
    stored = json.loads((folder / "verdict.json").read_text())["verdict"]
    return {stored, qparity.diff(folder / "reference.h5", folder / "candidate.h5").verdict}


@pytest.mark.parametrize("error", [None, OSError])
def test_a_ctrl_c_that_the_candidate_catches_is_no_finding(error, ctrl_c, tmp_path):
    def forward(x):
        try:
            if x[0] == 2:
                ctrl_c()
        except KeyboardInterrupt:
            if error:
                raise error from None
            return x
        return x + 1

    data = [(torch.full([2], float(each)), None) for each in range(4)]
    with pytest.raises(KeyboardInterrupt):
        qparity.check(Lambda(lambda x: x + 1), Lambda(forward), data, loss=total, out=tmp_path)
    assert verdicts(tmp_path) == {"inconclusive"}
    assert qparity.open(tmp_path / "candidate.h5").steps == [0, 1]


def test_ctrl_c_in_the_first_step_replaces_nothing(ctrl_c, tmp_path):
    qparity.check(nn.ReLU(), nn.Tanh(), ONE, out=tmp_path)
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    with pytest.raises(KeyboardInterrupt):
        qparity.check(nn.ReLU(), Lambda(lambda _: ctrl_c()), ONE, out=tmp_path)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


def test_a_ctrl_c_in_a_weak_references_callback_is_not_lost(ctrl_c):
    def forward(x):
        weakref.finalize(nn.ReLU(), ctrl_c)
        wait_until(lambda: False)

    with pytest.raises(KeyboardInterrupt) as raised:
        qparity.check(nn.ReLU(), Lambda(forward), ONE)
    assert "wait_until" in [each.name for each in raised.traceback]


def test_ctrl_c_leaves_no_module_half_imported(ctrl_c, monkeypatch, tmp_path):
    (tmp_path / "slow_to_import.py").write_text("import signal\nsignal.raise_signal(2)\ndone = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        check(*twins(), before_step=lambda *_: __import__("slow_to_import"))
    assert sys.modules.pop("slow_to_import").done


def test_a_handler_of_the_users_decides(ctrl_c):
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append("once"))

    def data():
        ctrl_c()
        yield from ONE

    qparity.check(nn.ReLU(), nn.ReLU(), data()).assert_agree()
    assert seen == ["once"]


@pytest.mark.parametrize("method", ["append", "close"])
def test_ctrl_c_between_the_two_dumps(method, ctrl_c, monkeypatch, tmp_path):
    write = getattr(qparity._native.Writer, method)
    monkeypatch.setattr(qparity._native.Writer, method, lambda *args: (write(*args), ctrl_c()))
    with pytest.raises(KeyboardInterrupt):
        qparity.check(nn.ReLU(), nn.Tanh(), ONE, out=tmp_path)
    assert verdicts(tmp_path) == {"diverge"}
    assert [qparity.open(path).steps for path in tmp_path.glob("*.h5")] == [[0], [0]]


def test_ctrl_c_before_a_finding_is_stored_keeps_the_finding(ctrl_c, monkeypatch, tmp_path):
    qparity.check(nn.ReLU(), nn.ReLU(), ONE, out=tmp_path)
    monkeypatch.setattr("qparity._evidence.keeper.reduced", lambda *_: ctrl_c())
    with pytest.raises(KeyboardInterrupt):
        qparity.check(nn.ReLU(), nn.Tanh(), ONE, out=tmp_path)
    assert verdicts(tmp_path) == {"diverge"}


def test_a_full_disk_leaves_no_agree_in_place_of_a_finding(tmp_path):
    def fault(model, step):
        model.bn.eps = 0.1 if step and model is models[1] else 1e-3

    models, data = twins(), batches(2)
    paths = tmp_path / "reference.h5", tmp_path / "candidate.h5"
    check(*models, data, before_step=fault, out=tmp_path)
    size = max(each.stat().st_size for each in paths)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in range(100, size, size // 5):
        check(*models, data[:1], out=tmp_path).assert_agree()
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(qparity.Error, match=r"\.h5"):
                check(*models, data, before_step=fault, out=tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not (tmp_path / "verdict.json").exists()
        assert not (all(map(Path.exists, paths)) and qparity.diff(*paths)), room
