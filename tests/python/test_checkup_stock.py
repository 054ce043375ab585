"""qparity.checkup on the libraries' own quantizers. Each finding on a model that looks sound is
also shown without qparity."""

import copy

import brevitas.nn as brevitas
import pytest
import torch
from brevitas.quant import Int32Bias
from checkup_models import checkup, found, result, rows, train
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization.quantize_fx import prepare_qat_fx
from torch.utils.checkpoint import checkpoint
from torchao.quantization import pt2e, qat, quantize_
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

from qparity._frameworks import torch_stock

X = rows()[0][0]


def mlp(*between):
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), *between, nn.Linear(32, 4))


def resumed(make, model):
    new = make()
    new.load_state_dict(copy.deepcopy(model.state_dict()))
    return new


def differ(a, b):
    with torch.no_grad():
        return not torch.equal(a(X), b(X))


# torch.ao


def eager(qconfig=ao.get_default_qat_qconfig("x86")):  # noqa: B008
    convolution = nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
    model = nn.Sequential(ao.QuantStub(), *convolution, nn.Flatten(), *mlp(), ao.DeQuantStub())
    model.qconfig = qconfig
    return ao.prepare_qat(ao.fuse_modules_qat(model, [["2", "3", "4"], ["6", "7"]]))


def fx():
    return prepare_qat_fx(mlp(nn.Sigmoid()), ao.get_default_qat_qconfig_mapping("x86"), (X,))


def exported(*between):
    config = xnnpack.get_symmetric_quantization_config(is_qat=True, is_per_channel=True)
    graph = torch.export.export(mlp(*between), (X,)).module()
    quantizer = xnnpack.XNNPACKQuantizer().set_module_type(nn.Linear, config)
    quantizer.STATIC_QAT_ONLY_OPS = []
    return prepare_qat_pt2e(graph, quantizer)


def freezing(package):
    return lambda m, _: m.apply(package.enable_observer if m.training else package.disable_observer)


@pytest.mark.parametrize("make", [eager, pytest.param(fx, marks=pytest.mark.slow)])
def test_torch_aos_quantizers_pass_but_for_observing_in_eval(make):
    report = checkup(make, batches=rows(2))
    assert [name for name, each in report.results.items() if not each] == ["eval"], report
    first = report.results["eval"].first
    assert first.cause == "observer-updated-in-eval"
    assert "model.apply(torch.ao.quantization.disable_observer)" in first.explanation
    result(make, "eval", before_step=freezing(ao), batches=rows(2)).assert_agree()

    model = train(make(), rows()).eval()
    twin = resumed(make, model).eval()
    model(4 * X)
    assert differ(model, twin)


@pytest.mark.slow
def test_they_pass_if_the_models_train_freezes_them():
    class Freezing(nn.Sequential):
        def train(self, mode=True):
            self.apply(ao.enable_observer if mode else ao.disable_observer)
            return super().train(mode)

    result(lambda: Freezing(eager()), "eval", batches=rows(2)).assert_agree()


def test_they_observe_twice_under_a_checkpoint():
    assert found(fx, "recompute", batches=rows(2))[1] == "observer-updated-twice"
    plain = train(fx(), rows(1))
    lean = resumed(fx, plain)
    plain(2 * X).sum().backward()
    checkpoint(lean, 2 * X, use_reentrant=False).sum().backward()
    assert plain.activation_post_process_0.scale != lean.activation_post_process_0.scale


def test_qat_that_is_off_is_found():
    def switched_off():
        model = eager()
        model[6].weight_fake_quant.disable_fake_quant()
        return model

    first = result(switched_off, "quantizers").first
    assert (first.layer, first.cause) == ("6.weight_fake_quant", "left-in-float")
    assert "fake_quant_enabled" in first.explanation
    first = result(lambda: eager(ao.get_default_qconfig("x86")), "quantizers").first
    assert first.cause == "left-in-float" and "observer" in first.explanation


@pytest.mark.slow
def test_an_exported_model():
    model = exported(nn.Dropout(0.1))
    make = lambda: copy.deepcopy(model)  # noqa: E731
    report = checkup(make, batches=rows(2))
    assert [name for name, each in report.results.items() if not each] == ["eval"], report
    assert "torchao.quantization.pt2e.disable_observer" in report.results["eval"].first.explanation
    # Back in training mode, its dropout has lost its rate.
    frozen = result(make, "eval", batches=rows(2), before_step=freezing(pt2e))
    assert frozen.first.cause == "attribute-changed" and "0.5, not 0.1" in frozen.first.explanation
    assert "0.1, True" in model.code
    pt2e.move_exported_model_to_train(pt2e.move_exported_model_to_eval(model))
    assert "0.5, True" in model.code


@pytest.mark.slow
def test_an_exported_model_whose_quantizer_is_off():
    model = exported()
    result(lambda: copy.deepcopy(model), "quantizers", batches=rows(2)).assert_agree()
    model.activation_post_process_1.disable_fake_quant()
    given = found(lambda: copy.deepcopy(model), "quantizers", batches=rows(2))
    assert given == ("activation_post_process_1/output", "left-in-float")


# torchao


def torchao(weights=None, inputs=None):
    model = mlp()
    weights = weights or qat.IntxFakeQuantizeConfig(torch.int4, group_size=16)
    inputs = inputs or qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    quantize_(model, qat.QATConfig(activation_config=inputs, weight_config=weights, step="prepare"))
    return model


def test_torchaos_dynamic_quantizers_pass():
    checks = "repeat", "resume", "eval", "quantizers", "recompute"
    checkup(torchao, *checks, batches=rows(2)).assert_agree()


def test_torchaos_quantizers_can_be_the_first_that_are_met_within_a_checkpoint():
    class Lean(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    torch_stock._clamp_passes_its_ends.cache_clear()
    result(lambda: Lean(torchao()), "quantizers", batches=rows(1)).assert_agree()


def test_torchaos_static_scale_is_lost():
    def make():
        return torchao(qat.IntxFakeQuantizeConfig(torch.int4, group_size=16, is_dynamic=False))

    assert found(make, "resume") == ("0.weight_fake_quantizer/scale", "not-in-checkpoint")
    model = train(make(), rows())
    assert differ(model, resumed(make, model))


def test_torchaos_float8_loses_the_gradient():
    def make():
        return torchao(qat.Float8FakeQuantizeConfig(), qat.Float8FakeQuantizeConfig())

    assert found(make, "quantizers")[1] == "gradient-dropped"
    # It is rounded to float8 on its way back, without a scale.
    shares = [(train(m, rows(1))[2].weight.grad != 0).float().mean() for m in (make(), mlp())]
    assert shares[0] < 0.1 and shares[1] > 0.9


# Brevitas


def with_brevitas(**settings):
    return nn.Sequential(
        brevitas.QuantIdentity(return_quant_tensor=True, **settings),
        brevitas.QuantLinear(16, 32, bias_quant=Int32Bias, weight_bit_width=4),
        brevitas.QuantReLU(bit_width=4, **settings),
        brevitas.QuantLinear(32, 4, bias=False),
    )


def test_brevitas_passes_once_it_has_collected_its_statistics():
    report = checkup(lambda: with_brevitas(collect_stats_steps=1), batches=rows(2))
    assert report and "5 quantizers" in str(report), report


def test_brevitas_stops_collecting_when_it_is_resumed():
    given = result(with_brevitas, "resume", batches=rows(2))
    lost = {each.tensor.rpartition(".")[2] for each in given.findings}
    assert "scaling_impl/counter" in lost and given.first.cause == "not-in-checkpoint"
    model = train(with_brevitas(), rows())
    assert differ(model, resumed(with_brevitas, model))


@pytest.mark.slow
def test_a_brevitas_quantizer_that_is_off_is_found():
    def make():
        model = with_brevitas()
        model[2].act_quant.disable_quant = True
        return model

    assert found(make, "quantizers", batches=rows(2)) == ("2.act_quant/output", "left-in-float")
    delayed = found(lambda: with_brevitas(quant_delay_steps=9), "quantizers", batches=rows(2))
    assert delayed == ("0.act_quant/output", "left-in-float")
