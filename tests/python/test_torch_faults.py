"""Each fault is found at its step and in its layer, in home-made and in stock quantizers."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from faults import (
    ANY_QUANTIZER,
    AT,
    HOME_MADE,
    STOCK,
    override,
    stock_with,
    swaps_in_identity,
    with_gradient,
)
from models import (
    EVAL_STEP,
    HomeMade,
    Net,
    batches,
    check,
    found,
    fused,
    one_eval_step,
    reorder_sums,
    stock,
    twins,
)
from torch import nn
from torch.ao import quantization as ao


def planted(quantizer, plant, side="candidate", **options):
    """The sides also add up in different orders, as two real implementations would."""
    reference, candidate = twins(Net, quantizer)
    reorder_sums(candidate)
    plant(candidate if side == "candidate" else reference)
    return check(reference, candidate, **options)


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
@pytest.mark.parametrize("fault", ANY_QUANTIZER)
def test_in_either_kind_of_quantizer(fault, quantizer):
    plant, step, layer, cause = ANY_QUANTIZER[fault]
    at_step, at_layer, named = found(planted(quantizer, plant))
    assert (at_step, at_layer.removesuffix(".activation_post_process"), named) == (
        step,
        layer,
        cause,
    )


@pytest.mark.parametrize("side", ["reference", "candidate"])
@pytest.mark.parametrize("fault", HOME_MADE)
def test_in_a_home_made_quantizer(fault, side):
    methods, step, cause = HOME_MADE[fault]
    result = planted(HomeMade, lambda model: override(model.get_submodule(AT), **methods), side)
    assert found(result) == (step, AT, cause)
    # Another rate, tie rule or cast may be the one that was meant. The other faults cannot be.
    conventions = ("moving-rate", "tie-rounding", "infinity-not-clamped")
    assert result.first.side == (None if cause in conventions else side)


@pytest.mark.parametrize("fault", STOCK)
def test_in_a_stock_quantizer(fault):
    plant, step, cause = STOCK[fault]
    at_step, layer, named = found(planted(stock, plant))
    assert (at_step, layer.removesuffix(".activation_post_process"), named) == (step, AT, cause)


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
@pytest.mark.parametrize("plant", [with_gradient(lambda dy, x: dy), lambda model: None])
def test_the_clean_twins(quantizer, plant):
    planted(quantizer, plant).assert_agree()


def test_the_clean_twin_of_the_rewritten_stock_quantizer():
    planted(stock, stock_with()).assert_agree()


@pytest.mark.parametrize("quantizer", [stock, fused])
def test_a_stock_observer_that_runs_on_in_eval(quantizer):
    def run(faulty):
        reference, candidate = twins(Net, quantizer)

        def before_step(model, step):
            one_eval_step(model, step)
            model.apply(ao.enable_observer if model.training else ao.disable_observer)
            if faulty and model is candidate:
                model.get_submodule(AT).enable_observer()

        return check(reference, candidate, before_step=before_step)

    run(faulty=False).assert_agree()
    assert found(run(faulty=True))[:2] == (EVAL_STEP, AT)


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
def test_statistics_that_weight_decay_moves(quantizer):
    def plant(model):
        module = model.get_submodule(AT)
        scale = module._buffers.pop("scale")
        module.scale = nn.Parameter(scale)
        forward = type(module).forward

        def trainable(self, x):
            parameter = self._parameters.pop("scale")
            self._buffers["scale"] = parameter.data
            y = forward(self, x)
            self._parameters["scale"] = parameter
            del self._buffers["scale"]
            return y + 0 * parameter

        override(module, forward=trainable)

    result = planted(quantizer, plant)
    assert found(result) == (0, AT, "statistics-trained")
    assert result.first.side == "candidate"


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
@pytest.mark.parametrize(
    ("places", "cause"),
    [
        (["after fc1"], None),
        ([], "hook-lost"),
        (["after fc1", "after fc1"], "hook-ran-twice"),
        (["before fc1"], "hook-moved"),
        (["after fc2"], "hook-moved"),
    ],
)
def test_a_hook_that_is_lost_doubled_or_moved(quantizer, places, cause):
    def halve(module, args, output=None):
        return (args[0] if output is None else output) / 2

    reference, candidate = twins(Net, quantizer)
    reference.fc1.register_forward_hook(halve)
    for when, path in map(str.split, places):
        module = candidate.get_submodule(path)
        (module.register_forward_hook if when == "after" else module.register_forward_pre_hook)(
            halve
        )
    result = check(reference, reorder_sums(candidate))
    if cause is None:
        result.assert_agree()
    else:
        assert found(result) == (0, "fc1", cause)


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
def test_a_pre_hook_that_moves_behind_the_quantizer(quantizer):
    def shift(module, args, output=None):
        return (args[0] if output is None else output) + 0.25

    reference, candidate = twins(Net, quantizer)
    reference.fc1.register_forward_pre_hook(shift)
    candidate.get_submodule(AT).register_forward_hook(shift)
    result = check(reference, candidate)
    assert found(result) == (0, "fc1", "hook-moved")
    assert f"before fc1 in reference, and after {AT} in candidate" in result.first.explanation


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
def test_the_rule_for_weights_used_on_an_input(quantizer):
    def plant(model):
        with_gradient(lambda dy, x: dy * (1 - x.tanh() ** 2))(model)

    result = planted(quantizer, plant)
    assert (*found(result)[:2], result.first.tensor) == (0, AT, f"{AT}/input.grad")


class MinMax(nn.Module):
    """Levels from -8 to 7 around 0, for the range of the last training batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def formula(self, low, high):
        return torch.maximum(low / -8, high / 7)

    def forward(self, x):
        if self.training:
            self.scale.copy_(self.formula(*x.detach().aminmax()))
        return x + ((x / self.scale).round().clamp(-8, 7) * self.scale - x).detach()


def test_two_scale_formulas_in_a_home_made_quantizer():
    def plant(formula):
        return lambda model: override(model.get_submodule(AT), formula=formula)

    clean = planted(MinMax, plant(lambda self, low, high: torch.maximum(-low / 8, high * (1 / 7))))
    clean.assert_agree()
    result = planted(MinMax, plant(lambda self, low, high: torch.maximum(-low, high) / 7.5))
    assert found(result) == (0, AT, "scale-formula")


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
def test_an_excluded_layer_that_is_quantized(quantizer):
    result = planted(quantizer, swaps_in_identity, side="reference")
    assert found(result) == (0, "fc1.weight_quant", "exclusion-missed")


class RowRange(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("low", torch.zeros(6, 1))
        self.register_buffer("high", torch.zeros(6, 1))

    def lowest(self, x):
        return x.amin(1, keepdim=True)

    def forward(self, x):
        self.low.copy_(self.lowest(x.detach()))
        self.high.copy_(x.detach().amax(1, keepdim=True))
        scale = (self.high - self.low) / 255
        return x + (((x - self.low) / scale).round() * scale + self.low - x).detach()


def float_qparams():
    return ao.FakeQuantize(
        ao.PerChannelMinMaxObserver,
        dtype=torch.quint8,
        qscheme=torch.per_channel_affine_float_qparams,
    )


@pytest.mark.parametrize("quantizer", [RowRange, float_qparams])
def test_a_range_widened_to_zero(quantizer):
    data = [(x.abs() + 1, target) for x, target in batches(shape=(6, 10))]
    reference, candidate = twins(lambda: nn.Sequential(quantizer(), nn.Linear(10, 10)))
    check(copy.deepcopy(reference), copy.deepcopy(candidate), data).assert_agree()
    if quantizer is RowRange:
        override(candidate[0], lowest=lambda self, x: x.amin(1, keepdim=True).clamp(max=0))
    else:
        override(
            candidate[0].activation_post_process,
            calculate_qparams=lambda self: self._calculate_qparams(
                self.min_val.clamp(max=0), self.max_val
            ),
        )
    assert found(check(reference, candidate, data)) == (0, "0", "range-includes-zero")


class Residual(nn.Module):
    def __init__(self, quantizer):
        super().__init__()
        self.first = nn.Linear(10, 10)
        self.quant = quantizer()
        self.skip = nn.Identity()

    def forward(self, x):
        x = self.first(x)
        return self.quant(x) + self.skip(x)


def rewired(quantizer, forward, reference_forward=Residual.forward):
    reference, candidate = twins(lambda: nn.Sequential(Residual(quantizer)))
    override(reference[0], forward=reference_forward)
    override(candidate[0], forward=forward)
    return check(reference, candidate, batches(shape=(8, 10)))


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
def test_a_gradient_dropped_at_a_fan_out(quantizer):
    def branching(fork):
        def forward(self, x):
            x = self.first(x)
            return self.quant(x) + self.skip(fork(x))

        return rewired(quantizer, forward)

    branching(torch.clone).assert_agree()
    result = branching(lambda x: x.detach().requires_grad_())
    assert found(result) == (0, "0", "gradient-part-dropped")


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
def test_a_value_overwritten_while_it_is_live(quantizer):
    def writing_into(buffer):
        def forward(self, x):
            x = self.first(x)
            y = self.quant(x.clone())
            return buffer(x).copy_(y) + self.skip(x)

        return rewired(quantizer, forward)

    writing_into(torch.empty_like).assert_agree()
    assert found(writing_into(lambda x: x))[:2] == (0, "0")


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
def test_two_stateful_calls_merged(quantizer):
    def twice(self, x):
        return self.first(self.quant(x) + self.quant(x))

    rewired(quantizer, twice, twice).assert_agree()
    result = rewired(quantizer, lambda self, x: self.first(2 * self.quant(x)), twice)
    step, layer, cause = found(result)
    # A stock observer starts at its first input, so seeing that twice changes nothing.
    assert step == (0 if quantizer is HomeMade else 1)
    assert (layer.removesuffix(".activation_post_process"), cause) == (
        "0.quant",
        "stateful-calls-merged",
    )


def test_a_fault_that_begins_later():
    reference, candidate = twins()

    def before_step(model, step):
        if model is candidate and step == 4:
            model.fc2.weight_quant.levels = 128

    assert found(check(reference, candidate, before_step=before_step))[:2] == (
        4,
        "fc2.weight_quant",
    )


def test_a_small_error_in_a_product():
    def forward(self, x):
        return F.linear(self.input_quant(x), self.weight_quant(self.weight) * 1.0002, self.bias)

    assert found(planted(HomeMade, lambda model: override(model.fc1, forward=forward)))[:2] == (
        0,
        "fc1",
    )


def test_a_small_error_in_the_gradient_of_a_tied_weight():
    """Run on its own, a module gives only its part of that gradient, which is no noise."""

    def tied():
        model = nn.Sequential(nn.Linear(10, 10), nn.Tanh(), nn.Linear(10, 10))
        model[2].weight = model[0].weight
        return model

    reference, candidate = twins(tied)
    candidate[0].weight.register_hook(lambda gradient: gradient * 1.001)
    result = check(reference, candidate, batches(shape=(8, 10)))
    assert found(result) == (0, "0", "gradient-scaled")


def test_a_small_error_beside_dropout_within_one_module():
    class Dropping(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.5) * self.gain[0]

    reference, candidate = twins(lambda: nn.Sequential(nn.Dropout(), Dropping()))
    reference[1].gain, candidate[1].gain = [1], [1.001]
    assert found(check(reference, candidate, batches(shape=(8, 10))))[:2] == (0, "1")


def test_a_fault_in_bfloat16():
    reference, candidate = twins(Net, lambda: HomeMade(4))
    override(candidate.get_submodule(AT), gradient=lambda self, dy, x, scale: dy / 2)
    data = [(x.bfloat16(), target) for x, target in batches()]
    assert found(check(reference.bfloat16(), candidate.bfloat16(), data))[:2] == (0, AT)


def test_the_referee_finds_a_fault_that_both_sides_share(monkeypatch):
    real = torch.fake_quantize_per_tensor_affine
    monkeypatch.setattr(
        torch,
        "fake_quantize_per_tensor_affine",
        lambda x, scale, zero, low, high: real(x, scale, zero, low + 8, high - 8),
    )
    result = check(*twins(Net, stock))
    assert found(result)[:2] == (0, "conv.input_quant")
    assert result.first.side == "both"


def test_the_report_shows_a_finding_that_the_tensors_do_not(tmp_path):
    def plant(model):
        def rounded(self, x, scale):
            return (self.position(x, scale) + 0.5).floor().clamp(-self.levels, self.levels)

        override(model.get_submodule(AT), rounded=rounded)

    result = planted(HomeMade, plant, out=tmp_path)
    assert result.first.cause == "tie-rounding"
    subprocess.run([sys.executable, "-m", "qparity", "report", tmp_path], check=True)
    page = (tmp_path / "report.html").read_text()
    assert f"<h1>DIVERGE at step {result.first.step} (train), layer {AT}</h1>" in page
    assert "[tie-rounding]" in page


def test_a_fault_in_a_second_call():
    reference, candidate = twins(lambda: torch.nn.Sequential(*[HomeMade()] * 2))
    override(candidate[0], gradient=lambda self, dy, x, scale: -dy)
    data = [(x.requires_grad_(), target) for x, target in batches(2, shape=(8, 10))]
    assert check(reference, candidate, data, optimizer=None).first.tensor == "0/input#2.grad"
