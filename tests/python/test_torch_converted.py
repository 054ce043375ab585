"""Models that trained with fake quantizers, against what torch.ao converts them to."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import batches, found, sgd
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization.quantize_fx import convert_fx, prepare_qat_fx

import qparity

ORDERS = pytest.mark.parametrize("order", [1, -1], ids=["candidate", "reference"])
MODES = pytest.mark.parametrize("fx", [False, True], ids=["eager", "fx"])
SEEN = batches()
# Some of these lie outside the ranges that training saw.
NEW = batches(2, shape=(64, 1, 8, 8), seed=3)


class Net(nn.Module):
    def __init__(self, fx):
        super().__init__()
        self.quant, self.dequant = ao.QuantStub(), ao.DeQuantStub()
        self.conv, self.bn, self.relu = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
        self.left, self.right = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.in_place = nn.ReLU(inplace=True)
        self.sum = None if fx else nn.quantized.FloatFunctional()
        self.pool, self.fc = nn.AdaptiveAvgPool2d(2), nn.Linear(16, 10)

    def forward(self, x):
        x = self.relu(self.bn(self.conv(self.quant(x))))
        x = (self.sum or torch).add(self.in_place(self.left(x)), self.right(x))
        return self.dequant(self.fc(self.pool(x).flatten(1)))


@pytest.fixture(autouse=True)
def own_engine(monkeypatch):
    """Without VNNI, the x86 kernels saturate on qnnpack's full range."""
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")


def converted(fx=False, backend="qnnpack", version=0, seen=SEEN):
    """The x86 configuration has reduce_range, and version 1 the fused quantizers."""
    torch.manual_seed(0)
    torch.backends.quantized.engine = backend
    if fx:
        mapping = ao.get_default_qat_qconfig_mapping(backend, version)
        model = prepare_qat_fx(Net(fx), mapping, SEEN[0][:1])
    else:
        model = ao.fuse_modules_qat(Net(fx), [["conv", "bn", "relu"]])
        model.qconfig = ao.get_default_qat_qconfig(backend, version)
        model = ao.prepare_qat(model)
    for x, _ in seen:
        model.eval()(x)
    model.apply(ao.disable_observer)
    return model, (convert_fx if fx else ao.convert)(copy.deepcopy(model))


def check(models, order=1, data=NEW, **options):
    return qparity.check(*models[::order], data, loss=F.cross_entropy, **options)


def name_of_the_integers(order):
    return "candidate" if order == 1 else "reference"


@MODES
@ORDERS
def test_a_conversion_agrees(fx, order):
    result = check(converted(fx), order)
    result.assert_agree()
    assert "held to one level" in str(result)


@MODES
@ORDERS
def test_a_bias_that_is_two_levels_off(fx, order):
    models = converted(fx)
    fc = models[1].fc
    fc.set_weight_bias(fc.weight(), fc.bias() + 2 * fc.scale * (torch.arange(10) == 3))
    first = check(models, order).first
    assert (first.layer, first.tensor) == ("fc", "fc/output")
    assert first.op == "quantized.linear" or order == -1


@MODES
@ORDERS
def test_a_scale_that_is_a_millionth_off(fx, order):
    models = converted(fx)
    models[1].conv.scale *= 1 + 1e-6
    first = check(models, order).first
    assert (first.cause, first.side) == ("scale-formula", name_of_the_integers(order))


def test_an_unmodified_release_converts_with_another_scale_formula():
    """The fused quantizer trains on one grid, and convert() asks its observer for another."""
    result = check(converted(backend="x86", version=1))
    assert found(result) == (0, "conv.weight_fake_quant", "scale-formula")


@MODES
@ORDERS
def test_reduce_range_clips_in_training_only(fx, order):
    first = check(converted(fx, "x86"), order).first
    assert (first.cause, first.side) == ("level-range", name_of_the_integers(order))
    assert "reduce_range" in first.explanation


@MODES
def test_reduce_range_agrees_where_nothing_is_clipped(fx):
    wider = torch.cat([factor * x for x, _ in NEW for factor in (1, 2)])
    check(converted(fx, "x86", seen=[(wider, None)])).assert_agree()


def test_reduce_range_is_not_blamed_for_another_fault():
    models = converted(backend="x86")
    models[1].quant.register_forward_pre_hook(lambda module, args: args[0] * 1.1)
    first = check(models).first
    assert first.layer == "quant" and first.cause != "level-range"


@MODES
def test_two_conversions_get_no_level_of_slack(fx):
    models = [converted(fx)[1] for _ in range(2)]
    check(models).assert_agree()
    fc = models[1].fc
    fc.set_weight_bias(fc.weight(), fc.bias() + fc.scale / 10)
    assert check(models).first.layer == "fc"


def test_models_that_share_packed_weights():
    model = converted()[1]
    other = copy.deepcopy(model)
    other.conv._packed_params = model.conv._packed_params
    check([model, other]).assert_agree()


@ORDERS
def test_integers_cannot_be_trained(order):
    reason = check(converted(), order, optimizer=sgd).reason
    assert f"the {name_of_the_integers(order)} runs in integers" in reason
    with pytest.raises(ValueError, match="can train"):
        qparity.check(*converted()[::order], NEW, step=lambda model, optimizer, batch: None)


def test_a_float_head_in_training_mode_has_no_gradients_to_miss():
    torch.manual_seed(0)
    head = nn.Linear(10, 10)
    models = [nn.Sequential(each, copy.deepcopy(head)) for each in converted()]
    assert models[0].training
    check(models).assert_agree()


def test_an_observer_that_is_left_on():
    models = converted()
    models[0].apply(ao.enable_observer)
    assert found(check(models))[1:] == ("quant.activation_post_process", "observer-updated-in-eval")


@ORDERS
def test_the_dumps_and_the_models_afterwards(order, tmp_path, command):
    models = converted(backend="x86")
    before = [model(NEW[0][0]) for model in models]
    result = check(models, order, out=tmp_path)
    again = command("diff", tmp_path / "reference.h5", tmp_path / "candidate.h5")
    assert again["first"]["tensor"] == result.first.tensor == "quant/output"
    assert all(torch.equal(model(NEW[0][0]), y) for model, y in zip(models, before, strict=True))


def test_calibration_against_its_conversion():
    """The observers go on observing, and the integers have nothing of the kind."""
    torch.manual_seed(0)
    model = nn.Sequential(ao.QuantStub(), nn.Linear(8, 4), ao.DeQuantStub()).eval()
    model.qconfig = ao.get_default_qconfig("qnnpack")
    model = ao.prepare(model)
    x = NEW[0][0]
    model(4 * x)
    models = model, ao.convert(model)
    qparity.check(*models, [x]).assert_agree()
    assert qparity.check(*models, [8 * x]).first.layer == "0"
