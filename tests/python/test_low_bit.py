"""The formats of home-made quantizers, told by what they do."""

import copy
import json
import subprocess
import sys

import low_bit_models as made
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from low_bit_models import Delayed, DelayedInPython, Inline, WithModules, batches, net
from torch import nn

import qparity

LAYERS = pytest.mark.parametrize("layer", [WithModules, Inline])


def check(reference, candidate, dtype=torch.float32, data=None, **options):
    sgd = lambda parameters: torch.optim.SGD(parameters, 0.01)  # noqa: E731
    data = data or batches(2, dtype)
    return qparity.check(reference, candidate, data, loss=F.cross_entropy, optimizer=sgd, **options)


def between(layer, sound, faulty, dtype=torch.float32, **options):
    return check(net(layer, sound, dtype), net(layer, faulty, dtype), dtype, **options)


def assert_named(result, cause, words, layer):
    first = result.first
    assert first is not None, result
    assert (first.step, first.layer, first.cause) == (0, layer, cause), result
    assert words in first.explanation


def place_of(layer):
    return "2.quant" if layer is WithModules else "2"


def formats(result):
    result.assert_agree()
    return {each["layer"]: each["format"] for each in result.to_dict()["quantizers"]}


def test_each_fault_of_our_engines_has_a_home_made_twin():
    words = [sys.executable, "-m", "qparity", "faults", "--json"]
    rows = [
        row for row in json.loads(subprocess.check_output(words)) if "low_bit" in row["scenario"]
    ]
    twins = {name: row[-2] for name, row in (made.FAULTS | made.DELAYED_FAULTS).items()}
    assert {row["name"]: row["cause"] for row in rows} == twins


@LAYERS
@pytest.mark.parametrize("fault", made.FAULTS)
def test_a_fault_gets_its_cause(layer, fault):
    sound, faulty, cause, words = made.FAULTS[fault]
    result = between(layer, sound, faulty)
    assert_named(result, cause, words, place_of(layer))
    assert result.first.side == ("candidate" if cause in ("zero-block", "rounding-bias") else None)


@pytest.mark.parametrize(
    "fault",
    [
        "fnuz-for-fn",
        "scale-even",
        "float4-ties-away",
        "tensor-scale-first",
        "int4-float-zero-point",
    ],
)
def test_a_fault_gets_its_cause_in_bfloat16(fault):
    sound, faulty, cause, words = made.FAULTS[fault]
    assert_named(between(WithModules, sound, faulty, torch.bfloat16), cause, words, "2.quant")


@pytest.mark.parametrize("fault", made.DELAYED_FAULTS)
def test_a_fault_of_a_delayed_scale_gets_its_cause(fault):
    options, cause, words = made.DELAYED_FAULTS[fault]
    assert_named(between(WithModules, Delayed(), Delayed(**options)), cause, words, "2.quant")


@pytest.mark.parametrize("kind", [Delayed, DelayedInPython])
def test_histories_far_longer_than_the_check_are_told_apart(kind):
    result = between(WithModules, kind(1023), kind(1024))
    assert_named(result, "amax-history", "candidate takes its scale from 1024 maxima", "2.quant")
    assert "reference takes its scale from 1023" in result.first.explanation


@pytest.mark.parametrize("kind", [Delayed, DelayedInPython])
def test_the_probes_leave_a_history_as_it_was(kind):
    class Twin(kind):
        pass

    reference, candidate = net(WithModules, kind(4)), net(WithModules, Twin(4))
    result = check(reference, candidate, data=batches(6))
    assert "not from its amax" in formats(result)["2.quant"]
    for quant in (reference[2].quant, candidate[2].quant):
        assert not any(quant.maxima if kind is Delayed else quant.seen)


@LAYERS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_two_spellings_of_one_format_agree(layer, dtype):
    def by_inverse(x):
        gain = 448 / x.abs().amax(-1, keepdim=True).clamp(min=1e-12)
        return made.to_float8(x * gain) / gain

    for own, other, text in [
        (made.mx(4), made.mx(4, "frexp"), "e2m1 in blocks of 32, scale floor"),
        (made.float8_rows(), by_inverse, "e4m3 in whole rows, scale float32"),
    ]:
        assert list(formats(between(layer, own, other, dtype)).values()) == [text]


def test_blocks_are_told_from_a_tensor_where_the_data_cannot():
    """All blocks of a weight that is drawn evenly have one power of two for a scale."""
    result = between(Inline, made.mx(4, "ceil"), made.mx(4, "ceil", size=64 * 64))
    assert_named(result, "group-size", "candidate has one scale for the whole tensor", "2")
    assert result.to_dict()["first"]["probe"]


def test_several_conventions_are_all_named():
    result = between(WithModules, made.mx(4), made.mx(8, size=16))
    assert_named(result, "other-format", "rounds to e4m3", "2.quant")
    assert "blocks of 16" in result.first.explanation


def test_a_side_that_follows_no_format_on_rare_values_is_found_with_no_cause():
    def odd(v):
        return torch.where(v.abs() == 2.0**-9, 0, made.to_float8(v))

    result = between(Inline, made.mx(), made.mx(cast=lambda v: odd(made.to_float8(v))))
    assert result.verdict == "diverge" and result.first.cause is None


def test_a_quantizer_in_numpy():
    class InNumpy(made.Quantizer):
        def forward(self, x):
            y = self.quantize(torch.from_numpy(x.detach().numpy().copy()))
            return x + (torch.from_numpy(y.numpy().copy()) - x).detach()

    result = between(WithModules, InNumpy(made.mx(4)), InNumpy(made.mx(4, rounding="away")))
    assert_named(result, "tie-rounding", "away from zero", "2.quant")


def test_a_branch_in_python_is_not_taken_for_granted():
    class Guarded(made.Quantizer):
        def forward(self, x):
            return super().forward(x) if x.any() else x

    guarded = Guarded(made.nvfp4(guard=False))
    between(WithModules, made.nvfp4(), guarded).assert_agree()


def test_a_branch_in_a_layers_own_code_hides_only_the_inputs_that_take_it():
    def guarded(quantize):
        return lambda x: quantize(x) if x.any() else x

    between(Inline, made.nvfp4(), guarded(made.nvfp4(guard=False))).assert_agree()
    result = between(Inline, made.mx(4), guarded(made.mx(4, rounding="away")))
    assert_named(result, "tie-rounding", "away from zero", "2")


def test_a_convolutions_weight_in_blocks():
    def convolution(quantize):
        class Conv(nn.Conv2d):
            def forward(self, x):
                weight = made.straight_through(quantize, self.weight)
                return self._conv_forward(x.view(-1, 4, 2, 2), weight, self.bias).flatten(1)

        torch.manual_seed(0)
        return nn.Sequential(Conv(4, 32, 3, padding=1))

    result = check(convolution(made.int4()), convolution(made.int4(size=64)))
    assert_named(result, "group-size", "blocks of 64", "0")


def test_sound_stochastic_rounding_agrees_and_a_shared_bias_does_not():
    sound, biased = made.FAULTS["biased-noise"][:2]
    assert "stochastic" in formats(between(WithModules, sound, sound))["2.quant"]
    result = between(Inline, biased, biased)
    assert_named(result, "rounding-bias", "each side rounds stochastically, but leans down", "2")
    assert result.first.side == "both"


def test_zeros_that_both_sides_turn_into_nan_are_a_finding():
    model = net(Inline, made.nvfp4(guard=False))
    nn.init.zeros_(model[2].weight)
    result = check(model, copy.deepcopy(model))
    assert_named(result, "zero-block", "in quantizing its weight, each side turns", "2")


def test_a_convention_can_be_accepted():
    sound, faulty = made.FAULTS["float4-ties-away"][:2]
    between(Inline, sound, faulty, accept={"2[tie-rounding]": "as the chip does"}).assert_agree()
    other = between(Inline, sound, made.mx(4, size=16), accept={"2[tie-rounding]": "as the chip"})
    assert other.first.cause == "group-size"


# Under MXFP4 its scale is 2. So 14 overflows, 0.4 becomes 0, and 5 and -7 are ties.
ROW = torch.tensor([14, 0.4, 5, -7, 2.2, 0, 0, 12] * 4)
CODES = np.array([6, 0, 2, -4, 1, 0, 0, 6] * 4)


def test_the_verdict_gives_the_shares_that_overflow_and_flush():
    def int8(x):
        return torch.round(x / 0.1).clamp(-128, 127) * 0.1

    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.coarse, self.fine = made.Quantizer(made.mx(4)), made.Quantizer(int8)

        def forward(self, x):
            return self.coarse(x), self.fine(x)

    result = qparity.check(Both(), Both(), [(ROW.repeat(2, 1), None)])
    uses = [
        [each[k] for k in ("layer", "values", "overflowed", "flushed")]
        for each in result.to_dict()["quantizers"]
    ]
    assert uses == [["coarse", 64, 8, 8], ["fine", 64, 8, 0]]
    assert "coarse: 12.5% overflow, 12.5% flush to zero" in str(result)


def test_the_debugger_stops_at_the_scale_the_scaled_value_and_the_code(tmp_path, monkeypatch):
    models = [nn.Sequential(made.Quantizer(made.mx(4, rounding=each))) for each in ("even", "away")]
    result = qparity.check(*models, [(ROW.repeat(2, 1), None)], out=tmp_path / "run")
    assert result.first.cause == "tie-rounding"
    due = {"block_scale": 2, "scaled": ROW.numpy() / 2, "code": CODES, "dequantized": 2 * CODES}
    monkeypatch.chdir(tmp_path)
    result.debug([f"save 0/{name} {name}.npy" for name in due])
    for name, values in due.items():
        np.testing.assert_array_equal(np.load(f"{name}.reference.npy")[0], values)
    assert np.load("code.candidate.npy")[0, :4].tolist() == [6, 0, 3, -4]


@pytest.mark.parametrize("scheme", [torch.per_tensor_affine, torch.per_channel_symmetric], ids=str)
def test_no_format_is_sought_for_four_bits_with_a_moving_average(scheme, monkeypatch):
    ao = torch.ao.quantization
    by_channel = scheme == torch.per_channel_symmetric
    observer = (
        ao.MovingAveragePerChannelMinMaxObserver if by_channel else ao.MovingAverageMinMaxObserver
    )
    quantizer = ao.FakeQuantize(observer, -8, 7, dtype=torch.qint8, qscheme=scheme)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), quantizer, nn.Linear(64, 10))
    data = [(torch.randn(8, 64), torch.randint(10, [8]))]
    model(data[0][0])
    monkeypatch.setattr("qparity._formats.survey.Survey._read", lambda *_: pytest.fail("sought"))
    assert formats(check(model, copy.deepcopy(model), data=data)) == {"1": None}
