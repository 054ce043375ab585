"""Stepping through a user's model, and changing its calls."""

import copy
import json
import pickle
import re
import subprocess
import sys

import numpy as np
import paddle_models
import pytest
import torch
from compiler_faults import Blocks, wrong_lowering
from faults import AT, resets_eps
from models import HomeMade, Net, QLinear, batches, check, stock, twins
from test_paddle_faults import OneLevelLess
from test_torchao import prepared
from torch import nn
from wrong_kernels import line_of

import qparity


@pytest.fixture
def debug(capsys, monkeypatch):
    """Gives what each command printed, after what the opening did."""
    monkeypatch.setenv("COLUMNS", "300")

    def run(result, *commands, error=""):
        capsys.readouterr()
        result.debug([line for each in commands for line in ("echo ~~~", each)])
        printed = capsys.readouterr()
        assert error in printed.err and bool(error) == bool(printed.err), printed.err
        return printed.out.split("~~~\n")

    return run


def other_eps(**options):
    reference, candidate = twins()
    resets_eps(candidate)
    return check(reference, candidate, **options)


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
def test_a_quantizer_has_its_four_stops_with_their_values(quantizer, debug, tmp_path):
    model, x = twins(lambda: nn.Sequential(quantizer(4)))[0], torch.linspace(-3, 2, 50)
    result = qparity.check(model, copy.deepcopy(model), [(x, None)], out=tmp_path, capture="all")
    names = "scaled", "clipped", "level", "dequantized"
    saves = [f"save candidate 0/{name} {tmp_path}/{name}.npy" for name in names]
    listed = debug(result, "goto 0 0", "where", *saves)[2]
    stages = re.findall(r"(scale|clip|round|dequantize) +0/", listed)
    assert set(stages) == {"clip", "dequantize", "round", "scale"}
    y = model(x).numpy()
    spacing = model[0].scale.item() / (7 if quantizer is HomeMade else 1)
    scaled, clipped, level, dequantized = (np.load(tmp_path / f"{name}.npy") for name in names)
    np.testing.assert_allclose(scaled, x.numpy() / spacing, rtol=1e-5)
    lowest = -7 if quantizer is HomeMade else -8
    np.testing.assert_allclose(level.clip(lowest, 7), y / spacing, atol=1e-4)
    np.testing.assert_array_equal(dequantized, y)
    assert lowest <= clipped.min() and clipped.max() <= 7


@pytest.mark.parametrize("layer", ["0.weight_fake_quantizer", "0.activation_fake_quantizer"])
def test_so_has_torchaos_and_its_zero_point_is_none(layer, debug, tmp_path):
    result = check(*twins(prepared), batches(1, (8, 32)), out=tmp_path, capture="all")
    listed = debug(result, f"goto 0 {layer}", "where")[2]
    stages = re.findall(r" (scale|clip|round|dequantize) +0\.", listed)
    assert stages == ["scale", "round", "clip", "dequantize"]


def test_it_steps_both_ways_with_the_source_line_at_each_stop(debug):
    stops = debug(other_eps(), f"goto 0 {AT}", "step", "step", "back", "list source")
    assert line_of(HomeMade.observe, "state.mul_") in stops[1]
    assert "aten.mul_" in stops[1] and "aten.add_" in stops[2]
    assert stops[4] == stops[2] != stops[3]
    assert re.search(r"=> +\d+ +self\.state\.mul_\(self\.rate\)\.add_\(1\)", stops[5])


@pytest.mark.parametrize("dumps", [False, True])
def test_what_ifs(dumps, debug, tmp_path):
    result = other_eps(out=tmp_path if dumps else None)
    before = [each.read_bytes() for each in sorted(tmp_path.iterdir())]
    commands = "set candidate eps = 1e-4", "undo", "set candidate eps = 1e-3", "print bn/output"
    said = debug(result, *commands, "undo all", "rc", "take reference")
    assert "still differ in bn/output" in said[1]
    assert "agree in bn/output now" in said[3] and "equal (changed)" in said[4]
    assert "agree in bn/output now" in said[7]
    assert before == [each.read_bytes() for each in sorted(tmp_path.iterdir())]


def test_a_changed_element_goes_through_the_real_op(debug, tmp_path):
    class Doubled(nn.Module):
        offset = 0.0

        def forward(self, x):
            return (x + self.offset).exp()

    reference, candidate = Doubled(), Doubled()
    candidate.offset = 1.0
    result = qparity.check(reference, candidate, [(torch.arange(3.0), None)])
    save = f"save candidate (model)/output {tmp_path}/y.npy"
    debug(result, "rc", "set candidate self[1] = 4", save)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), np.exp([1, 5, 3]), rtol=1e-6)


def test_of_two_equal_calls_both_have_to_change(debug):
    class Twice(nn.Module):
        low = -1

        def forward(self, x):
            return x.clamp(self.low, 1) + 3 * x.clamp(self.low, 1)

    reference, candidate = Twice(), Twice()
    candidate.low = -2
    result = qparity.check(reference, candidate, [(torch.tensor([-3.0, 0, 3]), None)])
    change = "set candidate min = -1"
    said = debug(result, "rc", change, "step", change, "info divergences", "continue")
    assert "nothing tells whether" in said[2] and "sides agree" in said[4]
    assert all("not judged" in " ".join(each.split()) for each in said[4:])


def test_state_that_differs_before_a_later_step(debug):
    reference, candidate = twins()

    def before_step(model, step):
        if model is candidate and step == 1:
            model.fc1.bias.data += 1

    result = check(reference, candidate, before_step=before_step)
    assert "fc1/bias@before [16]: DIVERGES" in debug(result)[0]


def test_a_pickled_result_opens_but_has_no_what_ifs(debug):
    result = pickle.loads(pickle.dumps(other_eps()))
    assert "DIVERGES" in debug(result, "set candidate eps = 1", error="what-ifs work on")[0]


def test_dumps_that_a_later_check_has_replaced_are_refused(tmp_path):
    first = other_eps(out=tmp_path)
    other_eps(out=tmp_path)
    with pytest.raises(qparity.Error, match="a later check has replaced"):
        first.debug([])


def test_an_agreeing_check_without_dumps_says_what_to_give():
    with pytest.raises(qparity.Error, match='capture="all"'):
        check(*twins(QLinear, HomeMade, 8, 10), batches(1, (4, 8))).debug([])


def test_under_to_static(debug, tmp_path):
    paddle_models.start_afresh()
    reference = paddle_models.Residual(4)
    candidate = copy.deepcopy(reference)
    candidate.stem.input_quant = OneLevelLess(4)
    result = paddle_models.check(reference, paddle_models.static(candidate))
    save = f"save candidate input {tmp_path}/x.npy"
    said = debug(result, save, "list program", "set candidate min = -7", "set candidate max = 7")
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), paddle_models.batches()[0][0])
    assert re.search(r"pd_op\.clip\(%\d+, -6\.0, 6\.0\)", said[2])
    assert "still differ" in said[3] and "agree in stem.input_quant/output now" in said[4]


def test_step_enters_a_fused_kernel_and_next_does_not(debug, tmp_path, command):
    torch._dynamo.reset()
    reference, candidate = twins(Blocks)
    with wrong_lowering(0.03):
        result = check(reference, torch.compile(candidate), batches(1, (8, 16)), out=tmp_path)
        script = command("reduce", tmp_path)
    start = "goto 0 blocks.0.quant"
    said = debug(result, "list kernel", start, "step 3", start, "next 3")
    assert "tanh" in said[1] and "extern" in said[1]
    assert "in kernel cpp_fused" in said[3] and said[3] != said[5]
    assert "your lowering of aten.tanh" in script["note"]
    assert subprocess.run([sys.executable, tmp_path / "repro.py"]).returncode == 2
    assert script["size"].startswith("1 op on")
    assert command("audit", tmp_path / "candidate.h5")["first"]["layer"] == "blocks.1.act"
    assert command("audit", tmp_path / "reference.h5")["verdict"] == "agree"


def test_the_text_of_a_line_is_not_read_as_a_path(debug):
    class Halved(Net):
        def forward(self, x):
            return super().forward(x) * (6 // 2 / 2)

    assert "(6 // 2 / 2)" in debug(check(twins()[0], twins(Halved)[0]), "list source")[1]


def test_the_report_marks_only_the_finding_as_a_fault(tmp_path):
    other_eps(out=tmp_path)
    subprocess.run([sys.executable, "-m", "qparity", "report", tmp_path], check=True)
    page = (tmp_path / "report.html").read_text()
    series = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["series"]
    follows, over = ({each["key"] for each in series if each["standings"] == x} for x in "eg")
    assert over == {"bn/output"} and "bn/weight.grad" in follows
