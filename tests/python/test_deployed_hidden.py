"""Faults of a deployed model that its outputs hide, or that lie next to something harmless."""

import copy

import pytest
import torch
import torch.nn.functional as F
from deployed_models import Stored, converted, export, images, session
from models import Lambda
from torch import nn
from torchao import quantization as tao
from torchao.quantization.qat import QATConfig

import qparity

ROWS = images(shape=(8, 32))


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "x86")
    torch.manual_seed(0)


def blame(result):
    return result.first.layer, result.first.cause


class Rounding(nn.Module):
    def __init__(self, top=127):
        super().__init__()
        self.top = top

    def forward(self, x):
        return (x / 0.03125).round().clamp(-127, self.top) * 0.03125


class Trained(nn.Linear):
    def __init__(self, inputs=32, outputs=32):
        super().__init__(inputs, outputs)
        self.register_buffer("scale", self.weight.detach().abs().amax(1) / 127)

    def forward(self, x):
        step = self.scale[:, None]
        return F.linear(x, (self.weight / step).round().clamp(-127, 127) * step, self.bias)


class Summed(Stored):
    """Sums integers, its bias among them, and scales the sum."""

    def forward(self, x):
        step = self.scale * 0.03125
        sums = torch._int_mm((x / 0.03125).round().to(torch.int8), self.levels.t().contiguous())
        return (sums + (self.bias / step).round().int()) * step


def stored(model, kind=Stored):
    integers = copy.deepcopy(model.eval())
    for name, layer in model.named_children():
        if isinstance(layer, Trained):
            setattr(integers, name, kind(layer.weight.detach(), layer.scale, layer.bias).eval())
    return integers


def mlp(*tail):
    return nn.Sequential(Trained(), nn.ReLU(), Trained(), nn.ReLU(), Trained(32, 10), *tail)


def through_torchao(*layers, config=None, dtype=torch.float32):
    config = config or tao.Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4, weight_granularity=tao.PerGroup(32)
    )
    model = nn.Sequential(*layers).to(dtype).eval()
    tao.quantize_(model, QATConfig(config, step="prepare"))
    integers = copy.deepcopy(model.eval())
    tao.quantize_(integers, QATConfig(config, step="convert"))
    return model, integers.eval()


TAILS = {
    "a mask": lambda x: x.masked_fill(torch.arange(10) == 0, -1e9).log_softmax(-1),
    "the top class": lambda x: x.argmax(-1),
    "a threshold": lambda x: (x > 100).float(),
}


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (lambda layer: layer.bias.data.zero_(), "bias-dropped"),
        (lambda layer: layer.weight.scale.mul_(1.01), "scale-formula"),
        (lambda layer: setattr(layer.weight, "activation_quantization", None), "left-in-float"),
    ],
)
def test_a_fault_behind_an_output_that_says_little(tail, plant, cause):
    layers = nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10), Lambda(TAILS[tail])
    model, integers = through_torchao(*layers)
    qparity.check(model, integers, ROWS).assert_agree()
    plant(integers[2])
    assert blame(qparity.check(model, integers, ROWS)) == ("2", cause)


def test_the_bias_of_a_channel_that_a_relu_zeroes():
    model = mlp()
    model[2].bias.data[5] = -9
    integers = stored(model)
    integers[2].bias[5] = -10
    assert all(torch.equal(model(x), integers(x)) for x, _ in ROWS)
    assert blame(qparity.check(model, integers, ROWS)) == ("2", "bias-changed")


@pytest.mark.parametrize("first", [30, 99])
def test_rows_of_a_table_that_no_batch_reads(first):
    model = nn.Sequential(nn.Embedding(100, 32), Trained())
    integers, tokens = stored(model), [(torch.arange(24).view(4, 6), None)]
    qparity.check(model, integers, tokens).assert_agree()
    integers[0].weight.data[first:].normal_()
    assert qparity.check(model, integers, tokens).first.layer == "0"


def test_a_float_weight_of_an_input_that_a_relu_zeroes():
    model = nn.Sequential(Trained(), nn.ReLU(), nn.Linear(32, 10))
    model[0].bias.data[5] = -9
    integers = stored(model)
    integers[2].weight.data[:, 5] = 7
    assert qparity.check(model, integers, ROWS).first.tensor == "2/weight"


@pytest.mark.parametrize(
    ("own", "theirs", "cause"),
    [
        (nn.ReLU6(), nn.ReLU(), "level-range"),
        (nn.ReLU6(), nn.Hardtanh(0, 8), "level-range"),
        (Rounding(), Lambda(lambda x: (x / 0.03125).round() * 0.03125), "level-range"),
        (Rounding(), nn.Identity(), "left-in-float"),
    ],
)
def test_a_limit_that_no_batch_reaches(own, theirs, cause):
    model, rows = nn.Sequential(own, Trained()), [(torch.randint(-9, 9, (8, 32)) / 32, None)]
    integers = stored(model)
    integers[0] = theirs.eval()
    assert torch.equal(model(rows[0][0]), integers(rows[0][0]))
    assert blame(qparity.check(model, integers, rows)) == ("0", cause)


def test_a_clamp_that_the_next_quantizer_makes_needless():
    model = nn.Sequential(Trained(), nn.ReLU6(), Rounding(), Trained())
    integers = stored(model)
    integers[1] = nn.ReLU().eval()
    qparity.check(model, integers, [(30 * x, None) for x, _ in ROWS]).assert_agree()


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.busy, self.idle = Trained(), Trained()

    def forward(self, x):
        rare = x[:, 0] > 9
        return torch.cat([self.busy(x[~rare]), self.idle(x[rare])])


def test_an_expert_that_gets_no_rows_is_not_claimed():
    model = Routed()
    assert "not tested: idle" in str(qparity.check(model, stored(model), ROWS))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.rounding = Trained(), Trained(), Rounding()

    def forward(self, x):
        return self.usual(x) if len(x) > 4 else self.rare(self.rounding(x))


def test_a_branch_that_only_a_later_batch_takes_or_none():
    model, few = Branching(), [(ROWS[0][0][:2] / 4, None)]
    integers = stored(model)
    qparity.check(model, integers, ROWS + few).assert_agree()
    integers.rounding.top = 100
    assert torch.equal(model(few[0][0]), integers(few[0][0]))
    assert blame(qparity.check(model, integers, ROWS + few)) == ("rounding", "level-range")
    gaps = str(qparity.check(model, integers, ROWS)).partition("gaps")[2]
    assert "rare" in gaps


@pytest.mark.parametrize("moved", [1, -1])
def test_a_zero_point_before_a_relu(moved):
    model, integers = converted()
    integers.left.zero_point += moved
    assert blame(qparity.check(model, integers, images())) == ("left", "zero-point")


def test_a_scale_in_a_half_type():
    model, integers = through_torchao(nn.Linear(32, 32), nn.Linear(32, 10), dtype=torch.bfloat16)
    rows = [(x.bfloat16(), None) for x, _ in ROWS]
    qparity.check(model, integers, rows).assert_agree()
    integers[1].weight.scale[3] *= 1.01
    assert blame(qparity.check(model, integers, rows)) == ("1", "scale-formula")


def test_another_function_whose_error_a_half_types_next_quantizer_would_excuse():
    layers = nn.SiLU(), Lambda(lambda x: x * x.flip(-1) / 8), nn.Linear(32, 10)
    model, integers = through_torchao(*layers, dtype=torch.bfloat16)
    rows = [(x.bfloat16() / 10, None) for x, _ in ROWS]
    qparity.check(model, integers, rows).assert_agree()
    integers[0] = nn.GELU()
    assert qparity.check(model, integers, rows).first.layer == "0"


def test_the_near_ties_of_a_half_type_make_other_weights():
    config = tao.Int8DynamicActivationInt4WeightConfig(group_size=32)
    model, integers = through_torchao(nn.Linear(64, 64), config=config, dtype=torch.bfloat16)
    x = torch.randn(8, 64).bfloat16()
    assert (model(x) - integers(x)).norm() > 0.01 * model(x).norm()
    assert blame(qparity.check(model, integers, [(x, None)])) == ("0", "low-precision")


@pytest.mark.parametrize(
    "plant", [lambda norm: norm.weight.data.mul_(1.05), lambda norm: setattr(norm, "eps", 1e-3)]
)
def test_a_factor_that_cancels_in_the_next_layers_levels(plant):
    model, integers = through_torchao(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 10))
    plant(integers[1])
    assert qparity.check(model, integers, ROWS).first.layer == "1"


def test_an_accepted_fault_hides_no_other(tmp_path):
    model = mlp(nn.LayerNorm(10))
    integers, accept = stored(model), {"4[scale-formula]": "known"}
    integers[4].scale *= 1.01
    qparity.check(model, integers, ROWS, accept=accept, out=tmp_path).assert_agree()
    assert qparity.diff(*sorted(tmp_path.glob("*.h5"), reverse=True))
    integers[5].weight.data *= 2
    assert qparity.check(model, integers, ROWS, accept=accept).first.layer == "5"
    integers[4].bias += 0.1
    assert blame(qparity.check(model, integers, ROWS, accept=accept)) == ("4", "bias-changed")


def test_a_part_that_was_left_in_training_mode():
    model = nn.Sequential(Trained(), nn.Dropout(), Trained())
    integers = stored(model)
    integers[1] = nn.Dropout()
    result = qparity.check(model, integers, ROWS)
    assert result.verdict == "inconclusive" and "call eval()" in result.reason


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (lambda layer: layer.scale[1].mul_(1.01), "scale-formula"),
        (lambda layer: layer.levels.clamp_(min=-127).sub_(1), "zero-point"),
    ],
)
def test_a_home_made_integer_kernel(plant, cause):
    model = nn.Sequential(Rounding(), Trained(), nn.GELU(), Rounding(), Trained())
    integers = stored(model, Summed)
    qparity.check(model, integers, ROWS).assert_agree()
    plant(integers[4])
    assert blame(qparity.check(model, integers, ROWS)) == ("4", cause)


def test_a_session_whose_file_is_gone_cannot_pass(tmp_path):
    model, integers = converted()
    running = session(export(integers, tmp_path / "model.onnx"))
    (tmp_path / "model.onnx").unlink()
    assert qparity.check(model, running, images()).verdict == "inconclusive"


def test_a_session_whose_file_was_written_again(tmp_path):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)).eval()
    model[0].bias.data[5] = -4
    old, path = copy.deepcopy(model), tmp_path / "model.onnx"
    old[2].weight.data[:, 5] = 7
    stale = session(export(old, path, ROWS[0][:1]))
    qparity.check(model, session(export(model, path, ROWS[0][:1])), ROWS).assert_agree()
    assert "make the session again" in qparity.check(model, stale, ROWS).reason


def test_attentions_fused_path_does_not_skip_trainings_quantizers():
    layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    qparity.check(*through_torchao(layer), images(shape=(2, 5, 32))).assert_agree()
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_recurrent_layer_with_packed_weights():
    sound, other = (
        torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(32, 8))) for _ in range(2)
    )
    rows = images(shape=(2, 5, 32))
    qparity.check(sound, copy.deepcopy(sound), rows).assert_agree()
    assert qparity.check(sound, other, rows).first.layer == "0"


def test_under_inference_mode():
    model, integers = converted()
    with torch.inference_mode():
        qparity.check(model, integers, images()).assert_agree()
        integers.fc.scale *= 1.01
        assert blame(qparity.check(model, integers, images())) == ("fc", "scale-formula")


def test_a_frozen_script_and_an_empty_batch():
    model, integers = converted()
    x = images()[0][0]
    qparity.check(model, integers, [*images(), (x[:0], None)]).assert_agree()
    qparity.check(model, torch.jit.freeze(torch.jit.trace(integers, x)), images()).assert_agree()


def test_a_conversion_that_was_loaded_by_assignment():
    model, integers = through_torchao(nn.Linear(32, 32))
    loaded = nn.Sequential(nn.Linear(32, 32)).eval()
    loaded.load_state_dict(integers.state_dict(), assign=True)
    qparity.check(model, loaded, ROWS).assert_agree()


@pytest.mark.parametrize(
    ("own", "theirs"),
    [
        (Rounding(), Rounding(top=63)),
        (Rounding(), Lambda(lambda x: (x / 0.03125).round() * 0.03125)),
        (nn.ReLU6(), nn.ReLU()),
        (nn.Hardtanh(-1, 6), nn.Identity()),
    ],
)
@pytest.mark.parametrize("before", [nn.GELU(), nn.LayerNorm(32), Lambda(lambda x: x * x.sigmoid())])
def test_a_limit_that_no_batch_reaches_behind_an_op_that_is_not_understood(before, own, theirs):
    model, rows = nn.Sequential(before, own, Trained()), [(torch.rand(8, 32).round() - 0.5, None)]
    integers = stored(model)
    qparity.check(model, integers, rows).assert_agree()
    integers[1] = theirs.eval()
    if isinstance(before, nn.LayerNorm):
        rows = [(torch.tensor([-1.0, 1.0]).repeat(8, 16), None)]
    assert torch.allclose(model(rows[0][0]), integers(rows[0][0]))
    result = qparity.check(model, integers, rows)
    assert result.verdict == "inconclusive" and "no batch has reached" in result.reason
    qparity.check(model, integers, rows, accept={"1[level-range]": "known"}).assert_agree()


class Positions(nn.Module):
    def __init__(self, looked_up):
        super().__init__()
        self.table, self.looked_up = nn.Embedding(50, 32), looked_up

    def forward(self, x):
        if self.looked_up:
            return x + self.table(torch.arange(len(x)))
        return x + self.table.weight[: len(x)]


@pytest.mark.parametrize("looked_up", [False, True])
def test_the_rest_of_a_constant_of_which_a_batch_reads_a_part(looked_up):
    model = nn.Sequential(Positions(looked_up), Trained())
    integers = stored(model)
    result = qparity.check(model, integers, ROWS)
    assert result and "only in part" not in str(result)
    integers[0].table.weight.data[40:] = 0
    result = qparity.check(model, integers, ROWS)
    assert result.verdict == "inconclusive" and "a constant in 0" in result.reason
    assert qparity.check(model, integers, ROWS + images(1, (50, 32))).first
    integers[0].table = nn.Embedding.from_pretrained(integers[0].table.weight[:8].clone())
    result = qparity.check(model, integers, ROWS)
    assert result and "only in part" in " ".join(str(result).split())


def test_rows_that_are_read_many_times_count_once():
    positions = Positions(looked_up=True)
    model = nn.Sequential(*[positions] * 7, Trained())
    integers = stored(model)
    qparity.check(model, integers, ROWS).assert_agree()
    integers[0].table.weight.data[40:] = 0
    assert qparity.check(model, integers, ROWS).verdict == "inconclusive"
