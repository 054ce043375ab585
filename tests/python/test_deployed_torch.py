"""Models that trained with fake quantizers, against what PyTorch's tools convert them to."""

import copy
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from deployed_faults import CONVERTED, store
from deployed_models import (
    Adapted,
    Net,
    Stored,
    convert,
    converted,
    images,
    qconfig,
    through_pt2e,
    trained,
)
from models import found, sgd
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization.quantize_fx import convert_to_reference_fx
from torchao import quantization as tao
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

import qparity

ORDERS = pytest.mark.parametrize("order", [1, -1], ids=["candidate", "reference"])
MODES = pytest.mark.parametrize("fx", [False, True], ids=["eager", "fx"])
NEW = images()
ROWS = images(shape=(3, 5, 64))


@pytest.fixture(autouse=True)
def own_engine(monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "x86")


def blame(result):
    return result.first.layer, result.first.cause


@MODES
@ORDERS
def test_a_conversion_agrees(fx, order):
    qparity.check(*converted(fx)[::order], NEW, loss=F.cross_entropy).assert_agree()


@MODES
def test_a_rounded_bias_is_no_finding(fx):
    torch.backends.quantized.engine = "qnnpack"
    result = qparity.check(*converted(fx, config=ao.get_default_qat_qconfig("qnnpack", 0)), NEW)
    result.assert_agree()
    assert result.near_ties > 0


def test_other_forms_of_a_conversion_agree():
    model = trained(fx=True)
    qparity.check(model, convert_to_reference_fx(copy.deepcopy(model)), NEW).assert_agree()
    qparity.check(model, torch.jit.trace(convert(model), NEW[0][0]), NEW).assert_agree()


@pytest.mark.parametrize(
    ("name", "fx"),
    # FX fuses that activation into the convolution, so there is no module to take out.
    [
        (name, fx)
        for name in CONVERTED
        for fx in (False, True)
        if (name, fx) != ("no_activation", True)
    ],
)
def test_a_planted_fault(name, fx):
    (plant, *expected), models = CONVERTED[name], converted(fx)
    plant(*models)
    result = qparity.check(*models, NEW, keep_going=True)
    assert [[each.layer, each.cause] for each in result.findings] == [expected]
    assert result.first.side == "candidate"


def test_the_converted_side_is_blamed_as_the_reference_too():
    models = converted()
    CONVERTED["weights_floored"][0](*models)
    first = qparity.check(*models[::-1], NEW).first
    assert (first.side, first.op, first.tensor) == ("reference", "quantized.linear", "fc/weight")
    assert first.source.startswith("deployed_models.py:")


def test_the_table_has_what_the_models_own_tensors_give():
    model, integers = converted()
    store(integers.head, bias=integers.head.bias() + integers.head.scale / 4)
    seen = {}
    integers.head.register_forward_hook(
        lambda _, x, y: seen.update(x=x[0].dequantize(), y=y.dequantize())
    )
    x = NEW[0][0]
    result = qparity.check(model, integers, [x])
    with torch.no_grad():
        alone, deployed = model(x), integers(x)
        own = model.head(seen["x"])
    rows = {each.layer: each for each in result.layers}
    assert rows["head"].levels_off == pytest.approx(
        ((own - seen["y"]).abs() > 1e-6).float().mean().item()
    )
    noise = (own - seen["y"]).square().sum()
    assert rows["head"].sqnr_db == pytest.approx(
        10 * math.log10(own.square().sum() / noise), abs=1e-3
    )
    assert (rows["left"].levels_off, rows["left"].quantized, rows["pool"].quantized) == (
        0,
        True,
        False,
    )
    gap = result.to_dict()["outputs"]
    assert gap["largest"] == pytest.approx((alone - deployed).abs().max().item())
    assert (gap["same_class"], gap["predictions"]) == (
        (alone.argmax(1) == deployed.argmax(1)).sum(),
        8,
    )
    assert f"{rows['head'].sqnr_db:.1f} dB" in str(result)


def test_a_fault_that_only_a_later_batch_shows():
    model, integers = converted()
    integers.quant.register_forward_pre_hook(lambda _, args: args[0].clamp(max=3.0))
    quiet = NEW[0][0].clamp(max=2.5)
    assert found(qparity.check(model, integers, [quiet, quiet, 2 * quiet]))[:2] == (2, "quant")


def test_an_unmodified_release_converts_with_another_scale_formula():
    """The fused quantizer trains on one grid, and convert() asks its observer for another."""
    torch.backends.quantized.engine = "qnnpack"
    model, integers = converted(config=ao.get_default_qat_qconfig("qnnpack", 1))
    ratio = integers.conv.weight().q_scale() / model.conv.weight_fake_quant.scale.item()
    result = qparity.check(model, integers, NEW)
    assert blame(result) == ("conv", "scale-formula")
    assert f"{ratio:.5f}" in result.first.explanation and abs(ratio - 1) > 1e-3


@MODES
@pytest.mark.parametrize("size", [0.1, 2.0], ids=["unclipped", "clipped"])
def test_reduce_range_is_found_whatever_the_batches_reach(fx, size):
    first = qparity.check(
        *converted(fx, config=qconfig(reduce_range=True)), [size * NEW[0][0]]
    ).first
    assert (first.layer, first.cause) == ("conv" if fx else "quant", "level-range")
    assert "reduce_range" in first.explanation


def test_a_range_that_clips_so_much_that_the_input_is_nearer():
    seen = [(torch.rand(8, 3, 12, 12), None) for _ in range(4)]
    models = converted(config=qconfig(reduce_range=True), seen=seen)
    assert blame(qparity.check(*models, [1.5 * seen[0][0]])) == ("quant", "level-range")


def test_sums_that_saturate():
    model, integers = converted(config=qconfig(top=127))
    x = integers.quant(NEW[0][0])
    exact = F.conv2d(x.dequantize(), integers.conv.weight().dequantize(), integers.conv.bias())
    exact = exact.clamp(0, (255 - integers.conv.zero_point) * integers.conv.scale)
    saturates = (integers.conv(x).dequantize() - exact).abs().max() > integers.conv.scale
    result = qparity.check(model, integers, NEW)
    # A processor with VNNI does not.
    assert blame(result) == ("conv", "int8-saturation") if saturates else result


def test_a_kernel_without_a_scale_of_its_own_may_round_but_not_truncate():
    class Truncating(nn.Module):
        def forward(self, x):
            mean = F.adaptive_avg_pool2d(x.int_repr().float(), 2).floor().to(torch.uint8)
            return torch._make_per_tensor_quantized_tensor(mean, x.q_scale(), x.q_zero_point())

    model, integers = converted()
    assert (
        "pool" in str(qparity.check(model, integers, NEW)).partition("rounding")[2].splitlines()[0]
    )
    integers.pool = Truncating()
    assert qparity.check(model, integers, NEW).first.layer == "pool"


@MODES
def test_a_conversion_that_was_saved_and_loaded(fx):
    model = trained(fx)
    first, loaded = convert(model), convert(trained(fx, seen=images(seed=9)))
    assert qparity.check(first, loaded, NEW).verdict == "diverge"
    loaded.load_state_dict(first.state_dict())
    qparity.check(first, loaded, NEW).assert_agree()
    store(loaded.fc, bias=loaded.fc.bias() + loaded.fc.scale / 10)
    assert blame(qparity.check(first, loaded, NEW)) == ("fc", "bias-changed")


@ORDERS
def test_integers_cannot_be_trained(order):
    models = converted()[::order]
    reason = qparity.check(*models, NEW, loss=F.cross_entropy, optimizer=sgd).reason
    assert f"the {'candidate' if order == 1 else 'reference'} runs in integers" in reason
    with pytest.raises(ValueError, match="can train"):
        qparity.check(*models, NEW, step=lambda model, optimizer, batch: None)


def test_nothing_to_compare_is_no_pass():
    assert qparity.check(*converted(), []).verdict == "inconclusive"
    model, integers = (
        nn.Sequential(each, nn.Threshold(math.inf, math.nan)) for each in converted()
    )
    assert "all NaN" in qparity.check(model, integers, NEW).reason


def test_a_model_in_training_mode_is_checked_in_eval_mode_and_left_as_it_was():
    model, integers = converted()
    state = copy.deepcopy(model.train().state_dict())
    result = qparity.check(model, integers, NEW)
    assert result and "reference was checked in eval mode" in result.notes[0]
    assert model.conv.training and all(
        map(torch.equal, state.values(), model.state_dict().values())
    )
    result = qparity.check(model, integers, NEW, before_step=lambda each, _: each.train())
    assert "each batch's own statistics" in result.reason


def test_an_observer_that_is_left_on():
    model, integers = converted()
    scale = model.apply(ao.enable_observer).quant.activation_post_process.scale.clone()
    result = qparity.check(model, integers, NEW)
    assert (*blame(result), result.first.side) == ("quant", "observer-updated-in-eval", "reference")
    assert model.quant.activation_post_process.scale == scale


def test_a_model_that_never_trained_with_quantizers():
    torch.manual_seed(0)
    model = Net().eval()
    model.qconfig = ao.get_default_qconfig("qnnpack")
    observing = ao.prepare(model)
    observing(4 * NEW[0][0])
    torch.backends.quantized.engine = "qnnpack"
    result = qparity.check(model, ao.convert(observing), NEW)
    assert blame(result) == ("quant", "extra-quantizer")
    assert {"conv", "left", "right", "fc", "head"} <= {
        row.layer for row in result.layers if row.sqnr_db < 60
    }


def test_a_candidate_that_raises():
    model, integers = converted()
    integers.quant = nn.Identity()
    result = qparity.check(model, integers, NEW)
    assert result.verdict == "diverge" and "candidate raises" in str(result)


def test_rules():
    model, integers = converted()
    for name in ("weights_floored", "no_bias"):
        CONVERTED[name][0](model, integers)
    accept = {"fc[rounding-mode]": "known"}
    assert blame(qparity.check(model, integers, NEW, accept=accept)) == ("head", "bias-dropped")
    qparity.check(model, integers, NEW, accept=accept, tolerance={"head": (0, 1.0)}).assert_agree()
    assert (
        qparity.check(model, integers, NEW, accept={"fc[zero-point]": "other"}).first.layer == "fc"
    )
    assert qparity.check(*converted(), NEW, tolerance={"pool": (0, 0)}).first.layer == "pool"


@ORDERS
@pytest.mark.parametrize("fault", [None, "weights_floored", "an_outputs_zero_point", "no_bias"])
def test_the_dumps_give_the_same_verdict(order, fault, tmp_path, command, capsys):
    models = converted()
    if fault:
        CONVERTED[fault][0](*models)
    before = [model(NEW[0][0]) for model in models]
    result = qparity.check(*models[::order], NEW, out=tmp_path)
    again = command("diff", tmp_path / "reference.h5", tmp_path / "candidate.h5")
    assert all(
        again[key] == result.to_dict()[key] for key in ("verdict", "first", "layers", "outputs")
    )
    assert all(torch.equal(model(NEW[0][0]), y) for model, y in zip(models, before, strict=True))
    subprocess.run([sys.executable, "-m", "qparity", "report", tmp_path], capture_output=True)
    assert (
        f'<td class="name">head</td><td>{100 * result.layers[-1].levels_off:.3g}%'
        in (tmp_path / "report.html").read_text()
    )
    if fault:
        result.debug(["quit"])
        assert f"{result.first.tensor} [" in capsys.readouterr().out


def test_pt2e():
    qparity.check(*through_pt2e(), NEW).assert_agree()
    models = through_pt2e(fused=True)
    assert blame(qparity.check(*models, NEW)) == ("conv", "scale-formula")
    qparity.check(*models, NEW, accept={"*[scale-formula]": "known"}).assert_agree()


def test_an_inserted_quantizer_is_reported_under_the_layer_that_it_serves():
    model, integers = through_pt2e()
    product = [each for each in integers.graph.nodes if "linear" in str(each.target)][0]
    (quantize,) = product.users
    for node in (quantize, *quantize.users):
        node.update_arg(1, node.args[1] * 1.01)
    integers.recompile()
    first = qparity.check(model, integers, NEW).first
    assert (first.layer, first.cause) == ("fc", "scale-formula")


def with_torchao(config, deployed=None, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 32)).to(
        dtype
    )
    tao.quantize_(model, QATConfig(config, step="prepare"))
    integers = copy.deepcopy(model)
    tao.quantize_(integers, QATConfig(deployed or config, step="convert"))
    return model.eval(), integers.eval(), [x.to(dtype) for x, _ in ROWS]


def int8_and(dtype=torch.int4, group=32):
    return tao.Int8DynamicActivationIntxWeightConfig(dtype, tao.PerGroup(group))


WEIGHTS_ONLY = tao.IntxWeightOnlyConfig(torch.int4, tao.PerGroup(32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("config", [int8_and(), WEIGHTS_ONLY], ids=["int8-int4", "int4"])
def test_torchaos_conversion_agrees(config, dtype):
    qparity.check(*with_torchao(config, dtype=dtype)).assert_agree()


@pytest.mark.parametrize(
    ("trained_with", "converted_with", "cause"),
    [
        (int8_and(), int8_and(group=16), "group-size"),
        (int8_and(), WEIGHTS_ONLY, "left-in-float"),
        (WEIGHTS_ONLY, int8_and(), "extra-quantizer"),
        (WEIGHTS_ONLY, tao.IntxWeightOnlyConfig(torch.int4, tao.PerAxis(0)), "scale-axis"),
        (WEIGHTS_ONLY, tao.IntxWeightOnlyConfig(torch.int8, tao.PerGroup(32)), "level-range"),
    ],
)
def test_torchao_converts_with_another_configuration(trained_with, converted_with, cause):
    assert blame(qparity.check(*with_torchao(trained_with, converted_with))) == ("0", cause)


def test_a_scale_that_the_checkpoint_does_not_keep():
    def make():
        model = nn.Sequential(nn.Linear(64, 8))
        config = IntxFakeQuantizeConfig(torch.int4, group_size=16, is_dynamic=False)
        tao.quantize_(model, QATConfig(weight_config=config, step="prepare"))
        return model

    model, loaded = make(), make()
    model(ROWS[0][0])
    model[0].weight.data *= 1.2
    loaded.load_state_dict(model.state_dict())
    first = qparity.check(model, loaded, ROWS).first
    assert (first.layer, first.cause) == ("0.weight_fake_quantizer", "not-in-checkpoint")
    assert ".scale" in first.explanation


def test_a_buffer_that_the_checkpoint_does_not_keep():
    class Scaled(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.register_buffer("scale", torch.tensor(scale), persistent=False)

        def forward(self, x):
            return x * self.scale

    assert qparity.check(Scaled(2.0), Scaled(1.0), ROWS).first.cause == "not-in-checkpoint"


def linear(weight, bias):
    layer = nn.Linear(*weight.shape[::-1])
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def merged(merge):
    torch.manual_seed(0)
    model = nn.Sequential(Adapted(64, 32), nn.ReLU(), Adapted(32, 16)).eval()
    sound = model[0].quantized(model[0].base.weight) + model[0].update()
    return model, nn.Sequential(
        linear(sound, model[0].base.bias), nn.ReLU(), merge(model[2])
    ).eval()


def test_an_adapter_that_is_merged_soundly(tmp_path):
    models = merged(
        lambda old: linear(old.quantized(old.base.weight) + old.update(), old.base.bias)
    )
    qparity.check(*models, ROWS, out=tmp_path).assert_agree()
    qparity.diff(tmp_path / "reference.h5", tmp_path / "candidate.h5").assert_agree()


@pytest.mark.parametrize(
    ("weight", "stored", "words"),
    [
        (
            lambda old: old.quantized(old.quantized(old.base.weight) + old.update()),
            True,
            "rounds the sum",
        ),
        (lambda old: old.quantized(old.base.weight), True, "without the adapter"),
        (lambda old: old.base.weight + old.update(), False, "to the float weight"),
        (lambda old: old.quantized(old.base.weight) + 4 * old.update(), False, "4 times"),
    ],
)
def test_an_adapter_that_is_merged_wrongly(weight, stored, words):
    def merge(old):
        new = weight(old).detach()
        return Stored(new, old.scale, old.base.bias) if stored else linear(new, old.base.bias)

    result = qparity.check(*merged(merge), ROWS)
    assert blame(result) == ("2", "adapter-merged") and words in result.first.explanation


class HomeMade(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("scale", torch.full((outputs,), 2.0**-6))

    def forward(self, x):
        scale = self.scale[:, None]
        rounded = (self.weight / scale).round().clamp(-8, 7) * scale
        return F.linear(x, self.weight + (rounded - self.weight).detach(), self.bias)


@pytest.mark.parametrize("away", [False, True])
def test_ties_in_a_home_made_quantizers_weights(away):
    torch.manual_seed(0)
    model = nn.Sequential(HomeMade(64, 16)).eval()
    weight = model[0].weight.data = torch.randint(-13, 14, (16, 64)) * 2.0**-7
    rounded = (weight + weight.sign() * 2.0**-9 * away).div(2.0**-6).round() * 2.0**-6
    result = qparity.check(
        model, nn.Sequential(Stored(rounded, model[0].scale, model[0].bias)), ROWS
    )
    assert blame(result) == ("0", "tie-rounding") if away else result
