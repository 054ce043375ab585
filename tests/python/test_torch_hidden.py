"""Differences between two eager models that no output of a short check shows."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import Lambda, batches, check, twins
from torch import nn
from torch.ao import quantization as ao

import qparity

DATA = batches(3, shape=(16, 12))


class Average(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.register_buffer("top", torch.tensor(2.5))

    def forward(self, x):
        self.top += self.rate * (x.detach().abs().max() - self.top)
        return x


def stock_observer(rate):
    return ao.MovingAverageMinMaxObserver(averaging_constant=rate)


@pytest.mark.parametrize(("make", "key"), [(Average, "0/top"), (stock_observer, "0/m")])
@pytest.mark.parametrize("role", [0, 1])
def test_an_observer_that_its_half_type_keeps_from_moving(make, key, role):
    def run(rate, kept=torch.bfloat16, other=torch.float32, **options):
        models = twins(lambda: nn.Sequential(make(rate), nn.Linear(12, 10)).to(other))
        models[role].bfloat16()[0].to(kept)
        for model in models:
            model[1].register_forward_pre_hook(lambda fc, args: args[0].to(fc.weight.dtype))
        return check(*models, [(x.bfloat16(), y) for x, y in DATA], **options)

    stuck = run(0.001)
    assert stuck.verdict == "inconclusive"
    assert key in stuck.reason and "float32" in stuck.reason
    run(0.001, accept={"0": "known"}).assert_agree()
    run(0.001, kept=torch.float32).assert_agree()
    run(0.001, other=torch.bfloat16).assert_agree()
    run(0.1).assert_agree()


def halved(x):
    return x / 2


def halved_in_place(x):
    return x.div_(2)


def halved_by_numpy(x):
    x.numpy()[...] /= 2
    return x


def behind(*firsts):
    models = twins(lambda: nn.Sequential(nn.Identity(), nn.Linear(12, 10)))
    for model, first in zip(models, firsts, strict=True):
        model[0] = Lambda(first)
    return models


@pytest.mark.parametrize(
    "firsts", [(halved, halved_in_place), (halved_in_place, halved), (halved, halved_by_numpy)]
)
def test_a_side_that_overwrites_its_batch(firsts, tmp_path):
    first = check(*behind(*firsts), DATA, out=tmp_path).first
    assert first.tensor == "(batch)/0"
    assert halved_by_numpy in firsts or first.op == "aten.div_"
    assert qparity.diff(tmp_path / "reference.h5", tmp_path / "candidate.h5").first
    check(*behind(*firsts), DATA, accept={"(batch)": "known"}).assert_agree()


def test_sides_that_leave_their_batches_alike():
    check(*behind(halved_in_place, lambda x: x.mul_(0.5)), DATA).assert_agree()
    check(*behind(halved, lambda x: x.mul_(1) / 2), DATA).assert_agree()
    reference, candidate = behind(halved_in_place, halved_in_place)
    check(reference, torch.compile(candidate, backend="aot_eager"), DATA).assert_agree()
    check(reference, candidate.bfloat16(), DATA).assert_agree()


def test_the_default_type_is_never_changed_since_all_threads_have_it():
    seen = set()

    def of_integers(x):
        steps = torch.arange(12)
        return x * (steps / 7).exp() * torch.linspace(0.1, 0.9, 12) + (x > 0) * 0.1

    def in_another_way(x, factor=1.0):
        steps = torch.arange(12.0)
        return x * (steps / 7).exp() * (0.1 + steps * (0.8 / 11)) + (x > 0).float() * 0.1 * factor

    sys.setprofile(lambda *_: seen.add(torch.get_default_dtype()))
    try:
        result = check(*behind(of_integers, in_another_way), DATA[:1])
    finally:
        sys.setprofile(None)
    assert seen == {torch.float32}
    assert result and "agree in float64" in str(result)
    assert check(*behind(of_integers, lambda x: in_another_way(x, 1 + 1e-4)), DATA).first


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_percent_in_an_opaque_stretch_does_not_pass(dtype):
    def by_numpy(factor):
        return lambda x: torch.from_numpy(np.tanh(x.float().numpy()) * factor).to(x.dtype)

    def run(factor):
        models = [each.to(dtype) for each in behind(F.tanh, by_numpy(factor))]
        return check(*models, [(x.to(dtype), y) for x, y in DATA])

    run(1.0).assert_agree()
    assert run(1.01).verdict == ("diverge" if dtype == torch.float32 else "inconclusive")


def test_floats_that_were_made_from_bits_are_replayed_in_float64_too():
    def cut(x):
        return (x.view(torch.int32) & ~0xFF).view(torch.float32)

    check(*behind(lambda x: cut(x) / 3, lambda x: cut(x) * (1 / 3)), DATA).assert_agree()
    assert check(*behind(lambda x: cut(x) / 3, lambda x: cut(x) * 0.3333), DATA).first
