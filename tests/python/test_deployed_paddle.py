"""Paddle models against what they are converted to, saved as, and run by."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch  # noqa: F401  Before Paddle: see "Install" in docs/check.md.

# isort: split
import paddle
from paddle import inference, nn
from paddle.nn.quant.format import LinearDequanter
from paddle.quantization import QAT, QuantConfig
from paddle.quantization.quanters import abs_max

import qparity

SHAPE = [4, 3, 8, 8]
NEW = [np.random.default_rng(seed).random(SHAPE, np.float32) for seed in range(2)]


def converted():
    paddle.seed(0)
    quanter = abs_max.FakeQuanterWithAbsMaxObserver(moving_rate=0.9)
    qat = QAT(QuantConfig(activation=quanter, weight=quanter))
    layers = nn.Conv2D(3, 4, 3), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten(), nn.Linear(36, 8)
    model = qat.quantize(nn.Sequential(*layers))
    for x in NEW:
        model(paddle.to_tensor(1.5 * x))
    # In 3.3.1, convert() raises on this quantizer's zero point, which is None.
    with mock.patch.object(
        abs_max.FakeQuanterWithAbsMaxObserverLayer, "zero_points", lambda _: [0.0]
    ):
        integers = qat.convert(model)
    model.eval(), integers.eval()
    return model, integers


def saved(model, folder):
    paddle.jit.save(copy.deepcopy(model), str(folder / "model"), [paddle.static.InputSpec(SHAPE)])
    return str(folder / "model")


def blame(result):
    return result.first.layer, result.first.cause


def test_a_conversion_agrees_until_a_batch_reaches_its_extra_level():
    model, integers = converted()
    result = qparity.check(model, integers, NEW)
    assert result and "one level from training's" in str(result)
    low = paddle.full([1], -9.0)
    assert model[0].activation_quanter(low) > integers[0].activation_quanter(low)
    assert blame(qparity.check(model, integers, [-9 * NEW[0]])) == ("0", "level-range")


def floored(model, integers):
    scale = integers[4].weight_quanter._dequanter._scales
    integers[4].weight.set_value((model[4].weight / scale * 127).floor().clip(-127, 127))


def rescaled(model, integers):
    scales = (
        integers[4].activation_quanter._quanter._scales,
        integers[4].activation_quanter._dequanter._scales,
    )
    for each in scales:
        each.set_value(each * 1.01)


def unquantized(model, integers):
    integers[4].activation_quanter = None


@pytest.mark.parametrize(
    ("plant", "cause"),
    [(floored, "rounding-mode"), (rescaled, "scale-formula"), (unquantized, "left-in-float")],
)
def test_a_planted_fault(plant, cause):
    models = converted()
    plant(*models)
    assert blame(qparity.check(*models, NEW)) == ("4", cause)


@pytest.mark.parametrize("trained", [False, True])
def test_the_executor_quantizes_where_a_saved_model_dequantizes(tmp_path, trained):
    model, integers = converted()
    loaded, x = paddle.jit.load(saved(integers, tmp_path)), paddle.to_tensor(NEW[0])
    assert (loaded(x) - integers(x)).abs().max() > 100
    first = qparity.check(model if trained else integers, loaded, NEW).first
    assert (first.op, first.side) == ("pd_op.dequantize_linear", "candidate")
    assert first.layer == ("0" if trained else "0.activation_quanter._dequanter")


def test_a_saved_model_that_dequantizes_by_a_product(tmp_path):
    model, integers = converted()
    with mock.patch.object(
        LinearDequanter, "forward", lambda self, x: x * self._scales / self._qmax
    ):
        loaded = paddle.jit.load(saved(integers, tmp_path))
    qparity.check(model, loaded, NEW).assert_agree()


def with_a_norm(groups):
    paddle.seed(0)
    up = nn.Conv2DTranspose(20, 20, 2, 2, groups=groups, bias_attr=False)
    model = nn.Sequential(
        nn.Conv2D(3, 20, 3), nn.ReLU(), up, nn.BatchNorm2D(20), nn.Conv2D(20, 2, 1)
    )
    model[3].weight.set_value(paddle.rand([20]) + 0.5)
    model(paddle.to_tensor(NEW[0]))
    model.eval()
    return model


def config_of(path, onednn=True):
    config = inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    config.enable_onednn() if onednn else config.disable_onednn()
    return config


@pytest.mark.parametrize("onednn", [False, True])
def test_a_predictor_agrees(tmp_path, onednn):
    model = with_a_norm(groups=1)
    predictor = inference.create_predictor(config_of(saved(model, tmp_path), onednn))
    qparity.check(model, predictor, NEW).assert_agree()
    model[4].bias.set_value(model[4].bias + 1e-3)
    result = qparity.check(model, predictor, NEW)
    assert (result.first.layer, result.first.compiler_pass) == ("4", None)


@pytest.mark.parametrize(
    "form", [inference.create_predictor, lambda config: config], ids=["predictor", "config"]
)
def test_the_pass_that_folds_a_norm_wrongly_is_named(tmp_path, form):
    model = with_a_norm(groups=2)
    path = saved(model, tmp_path)
    first = qparity.check(model, form(config_of(path)), NEW).first
    assert (first.layer, first.cause) == ("2", "norm-folded")
    fixed, x = config_of(path), paddle.to_tensor(NEW[0])
    fixed.delete_pass(first.compiler_pass)
    predictor = inference.create_predictor(fixed)
    assert np.allclose(predictor.run([x])[0].numpy(), model(x).numpy(), atol=1e-5)
    qparity.check(model, predictor, NEW).assert_agree()


def test_two_models_of_which_neither_runs_layer_by_layer(tmp_path):
    path = saved(with_a_norm(groups=1), tmp_path)
    with pytest.raises(TypeError, match="dygraph"):
        qparity.check(paddle.jit.load(path), config_of(path), NEW)


def test_a_bias_where_training_had_zeros():
    model, integers = converted()
    integers[0].bias.set_value(integers[0].bias + 0.1)
    result = qparity.check(model, integers, NEW)
    assert blame(result) == ("0", "bias-changed")
    assert {each.layer for each in result.layers} <= {"0", "1", "2", "3", "4"}
