"""The scripts of `qparity reduce`, run as a bug report's reader would run them."""

import copy
import runpy

import compiler_faults
import paddle_models
import pytest
import test_paddle_faults as static_faults
import test_trails
import torch
from faults import AT, HOME_MADE, override
from models import HomeMade, Lambda, batches, check, twins
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qparity


def exit_code(path):
    text = path.read_text()
    assert text.count("\n") <= 60 and "import qparity" not in text
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(path, run_name="__main__")
    return ended.value.code


def fix(path, wrong, right):
    assert wrong in path.read_text()
    path.write_text(path.read_text().replace(wrong, right))


@pytest.fixture
def script(tmp_path, command):
    def reduce(*flags):
        said = command("reduce", tmp_path, *flags)
        assert (tmp_path / "repro.py").exists() == ("error" not in said)
        return said.get("error") or tmp_path / "repro.py"

    return reduce


@pytest.mark.parametrize(
    ("kind", "wrong", "right"),
    [
        (test_trails.Floors, "floor", "round"),
        (test_trails.OneLevelLess, "126", "127"),
        (test_trails.ShortGradient, "0.99", "1.0"),
        (test_trails.OtherRate, "0.99", "0.9"),
    ],
)
def test_it_fails_until_the_call_is_fixed(kind, wrong, right, script, tmp_path):
    reference, candidate = twins()
    candidate.get_submodule(AT).__class__ = kind
    check(reference, candidate, out=tmp_path)
    assert exit_code(path := script()) == 1
    fix(path, wrong, right)
    assert exit_code(path) == 0


def test_a_fault_that_only_a_probe_shows(script, tmp_path):
    reference, candidate = twins()
    override(candidate.get_submodule(AT), **HOME_MADE["infinity"][0])
    assert check(reference, candidate, out=tmp_path).first.cause == "infinity-not-clamped"
    assert exit_code(path := script()) == 1
    fix(path, ".to(torch.int64)", "")
    assert exit_code(path) == 0


def test_in_paddle(script, tmp_path):
    paddle_models.start_afresh()
    reference = paddle_models.Residual(4)
    candidate = copy.deepcopy(reference)
    candidate.conv.input_quant = static_faults.ShortGradient(4)
    paddle_models.check(reference, paddle_models.static(candidate), out=tmp_path)
    assert exit_code(path := script()) == 1
    fix(path, "0.99", "1.0")
    assert exit_code(path) == 0


class WrongInFloat32(TorchDispatchMode):
    def __init__(self, where=lambda x: x == x):
        super().__init__()
        self.where = where

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten.tanh.default and result.dtype == torch.float32:
            return torch.where(self.where(args[0]), result * 1.01, result)
        return result


def test_a_wrong_kernel_needs_none_of_the_data(script, tmp_path):
    x = torch.full([64, 64], 0.7310586)
    with WrongInFloat32():
        qparity.check(nn.Tanh(), nn.Tanh(), [(x, None)], out=tmp_path)
        assert exit_code(path := script()) == 1
    assert exit_code(path) == 0
    assert "731" not in path.read_text() and "64]" not in path.read_text()


def test_a_fault_that_needs_the_data_asks_for_a_flag(script, tmp_path):
    x = torch.linspace(-1, 1, 64)
    x[40] = 0.7310586
    with WrongInFloat32(lambda given: given == x[40]):
        qparity.check(nn.Tanh(), nn.Tanh(), [(x, None)], out=tmp_path)
        assert "--with-data" in script()
        assert exit_code(path := script("--with-data")) == 1
    assert exit_code(path) == 0
    assert "[0.7310586]" in path.read_text()


def test_a_number_that_came_out_of_a_tensor_is_data(script, tmp_path):
    class Peak(nn.Module):
        def forward(self, x):
            return x / x.max().item()

    class Mean(nn.Module):
        def forward(self, x):
            return x / x.abs().mean().item()

    qparity.check(Peak(), Mean(), batches(1, (4, 4)), out=tmp_path)
    assert "no script was written" in script()


def test_so_is_one_that_has_few_digits(script, tmp_path):
    sides = Lambda(lambda x: x + int(x.max() * 1e5)), Lambda(lambda x: x + int(x.min() * 1e5))
    qparity.check(*sides, batches(1, (4, 4)), out=tmp_path)
    assert "--with-data" in script()


def test_so_is_one_that_a_compiled_graph_holds_as_a_constant(script, tmp_path):
    def steeper(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            node.update_arg(1, node.args[1] * 1.01)

    model = Lambda(lambda x: nn.functional.leaky_relu(x, round(x.max().item(), 3)))
    with compiler_faults.wrong_pass(steeper):
        qparity.check(model, torch.compile(model), batches(1, (4, 4)), out=tmp_path)
    assert "--with-data" in script()


def test_views_of_one_tensor_stay_related(script, tmp_path):
    reference = Lambda(lambda x: x[:, :2] - x[:, 2:])
    qparity.check(
        reference, Lambda(lambda x: x[:, :2] - x[:, 1:3]), batches(1, (3, 4)), out=tmp_path
    )
    assert exit_code(path := script()) == 1
    fix(path, "[4, 1], 1)", "[4, 1], 2)")
    assert exit_code(path) == 0


def test_a_stale_static_program_gets_no_script(script, tmp_path):
    paddle_models.start_afresh()
    model = paddle_models.Residual(4)

    def before_step(model, step):
        model.conv.input_quant.top = 7 if step < 2 else 3

    result = paddle_models.check(
        model, paddle_models.static(model), before_step=before_step, out=tmp_path
    )
    assert result.first.step == 2
    assert "no trace of calls can replay" in script()


def test_a_missing_guard_gets_no_script(script, tmp_path):
    torch._dynamo.reset()
    reference, candidate = twins(lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU()))

    def before_step(model, step):
        if step == 1:
            next(
                each for each in model.modules() if isinstance(each, nn.ReLU)
            ).register_forward_hook(lambda module, given, made: made * 2)

    compiled = torch.compile(candidate, backend="aot_eager")
    result = qparity.check(
        reference, compiled, batches(2, (4, 4)), before_step=before_step, out=tmp_path
    )
    assert result.first.step == 1
    assert "no trace of calls can replay" in script()


def test_a_file_of_the_users_is_not_replaced(tmp_path, command):
    reference, candidate = twins(nn.Sequential, HomeMade())
    candidate[0].rate = 0.5
    qparity.check(reference, candidate, batches(1), out=tmp_path)
    (mine := tmp_path / "mine.py").write_text("print(1)\n")
    assert "error" in command("reduce", tmp_path, "-o", mine)
    assert mine.read_text() == "print(1)\n"


def test_the_name_of_a_file_stays_in_its_comment(script, tmp_path):
    names = {"nn": nn}
    code = "class Odd(nn.Module):\n    def forward(self, x):\n        return x * 3\n"
    exec(compile(code, "a\nraise SystemExit(7)#.py", "exec"), names)
    qparity.check(nn.Identity(), names["Odd"](), batches(1), out=tmp_path)
    assert exit_code(script()) == 1
