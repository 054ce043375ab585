"""`why` ends at the op and the line of a planted fault, from the dumps and the command alone."""

import copy
import re
import subprocess
from pathlib import Path

import faults
import models
import paddle_models
import pytest
import test_paddle_faults as static_faults
import torch
from models import HomeMade, Net, twins
from paddle_models import Quantizer, Residual, start_afresh, static
from wrong_kernels import WrongKernel, line_of

import qparity

PROGRAM = Path(qparity.__file__).parent / "bin" / "qparity"


def trail(folder):
    """The op and the line of its last hop, and those of the verdict below it."""
    done = subprocess.run(
        [PROGRAM, "debug", folder],
        input="echo ~~~\nwhy\n",
        env={"COLUMNS": "400"},
        capture_output=True,
        text=True,
        check=True,
    )
    text = done.stdout.partition("~~~")[2]
    assert "not followed" not in text
    blamed = re.search(r"^  op +(\S+) +(\S+:\d+)", text, re.MULTILINE)
    for hop in re.findall(r"^  from .*", text, re.MULTILINE)[-1:]:
        assert blamed[1] in hop and hop.endswith(blamed[2])
    return blamed[1], blamed[2]


class Floors(HomeMade):
    def rounded(self, x, scale):
        return self.position(x, scale).floor().clamp(-self.levels, self.levels)


class OneLevelLess(HomeMade):
    def rounded(self, x, scale):
        level = self.position(x, scale).round()
        return level.clamp(-self.levels, self.levels - 1)


class Shifted(HomeMade):
    def position(self, x, scale):
        position = x / scale * self.levels
        return position + 0.25


class ShortGradient(HomeMade):
    def gradient(self, dy, x, scale):
        return dy * 0.99


class ClippedGradient(HomeMade):
    def gradient(self, dy, x, scale):
        return dy.masked_fill(x.abs() > 1, 0)


class OtherRate(HomeMade):
    observe = faults.fixed_rate


class MeanForMax(HomeMade):
    def observe(self, x):
        self.state.mul_(self.rate).add_(1)
        seen = x.detach().abs().mean()
        self.accum.mul_(self.rate).add_(seen)
        self.scale.data.copy_(self.accum / self.state)


class HalfPrecision(HomeMade):
    def forward(self, x):
        y = super().forward(x)
        rounded = y.half()
        return rounded.float()


class TiesAway(HomeMade):
    rounded = faults.rounds_half_away


IN_PYTORCH = {
    Floors: ("aten.floor", Floors.rounded, "floor"),
    OneLevelLess: ("aten.clamp", OneLevelLess.rounded, "clamp"),
    Shifted: ("aten.add", Shifted.position, "0.25"),
    ShortGradient: ("aten.mul", ShortGradient.gradient, "0.99"),
    ClippedGradient: ("aten.masked_fill", ClippedGradient.gradient, "masked_fill"),
    OtherRate: ("aten.mul_", faults.fixed_rate, "state.mul_"),
    MeanForMax: ("aten.mean", MeanForMax.observe, "mean"),
    HalfPrecision: ("aten._to_copy", HalfPrecision.forward, "half"),
    TiesAway: ("aten.floor", faults.rounds_half_away, "floor"),
}


@pytest.mark.parametrize("kind", IN_PYTORCH, ids=lambda kind: kind.__name__)
def test_in_a_pytorch_quantizer(kind, tmp_path):
    reference, candidate = twins()
    candidate.get_submodule(faults.AT).__class__ = kind
    models.check(reference, candidate, out=tmp_path)
    op, function, text = IN_PYTORCH[kind]
    assert trail(tmp_path) == (op, line_of(function, text))


def test_in_an_attribute(tmp_path):
    reference, candidate = twins()
    faults.resets_eps(candidate)
    models.check(reference, candidate, out=tmp_path)
    assert trail(tmp_path) == ("aten.native_batch_norm", line_of(Net.forward, "self.bn"))


def test_in_a_pytorch_kernel(tmp_path):
    reference, candidate = twins()
    with WrongKernel("aten.convolution", 1e-3, [candidate], [reference]):
        models.check(reference, candidate, out=tmp_path)
    assert trail(tmp_path) == ("aten.convolution", line_of(models.QConv.forward, "F.conv2d"))


IN_PADDLE = {
    "ShortGradient": ("pd_op.scale", "forward", "0.99"),
    "ShortGradientAfter": ("pd_op.scale", "forward", "0.99"),
    "ClippedGradient": ("pd_op.clip", "forward", "clip"),
    "TiesAway": ("pd_op.floor", "rounded", "floor"),
    "Floors": ("pd_op.floor", "rounded", "floor"),
    "Truncates": ("pd_op.trunc", "rounded", "trunc"),
    "OneLevelLess": ("pd_op.clip", "clipped", "level.clip"),
    "ScaledOutput": ("pd_op.scale", "forward", "1.001"),
    "HalfPrecision": ("pd_op.cast", "forward", "float16"),
    "OtherRate": ("pd_op.scale", "update", "assign"),
}


@pytest.mark.parametrize("name", IN_PADDLE)
def test_in_a_paddle_quantizer_under_to_static(name, tmp_path):
    start_afresh()
    kind, (op, method, text) = getattr(static_faults, name), IN_PADDLE[name]
    assert issubclass(kind, Quantizer)
    reference = Residual(4)
    candidate = copy.deepcopy(reference)
    candidate.conv.input_quant = kind(4)
    paddle_models.check(reference, static(candidate), out=tmp_path)
    assert trail(tmp_path) == (op, line_of(getattr(kind, method), text))


def test_its_numbers_are_those_of_the_element(tmp_path):
    """The gap is largest at the largest input, which the negation moves to the other end."""

    class Scaled(torch.nn.Module):
        factor = 2.0

        def forward(self, x):
            return -(x * self.factor).flip(0)

    reference, candidate = Scaled(), Scaled()
    candidate.factor = 3.0
    qparity.check(reference, candidate, [(torch.tensor([1.0, 5.0, 2.0, 0.5]), None)], out=tmp_path)
    done = subprocess.run([PROGRAM, "debug", tmp_path], input=b"why\n", capture_output=True)
    text = " ".join(done.stdout.decode().split())
    assert "aten.neg[2] reference -10 candidate -15" in text
    assert "aten.mul[1] reference 10 candidate 15" in text
    assert "self[1] = 5, equal on both sides other = 3" in text
