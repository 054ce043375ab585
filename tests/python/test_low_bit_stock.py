"""torchao's low-bit quantizers as they are released. Each fault is first shown without qparity."""

import copy

import low_bit_models as made
import pytest
import torch
from low_bit_models import E4M3, Inline, WithModules, net
from test_low_bit import assert_named, between, check, formats
from torch import nn
from torchao.prototype.mx_formats import nvfp4_tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode as Mode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.qat.mx import MXFakeQuantizeConfig
from torchao.quantization import Int4WeightOnlyConfig, qat, quantize_
from torchao.quantization.qat.fake_quantize_config import Int4WeightFakeQuantizeConfig

E2M1 = torch.float4_e2m1fn_x2


def mx(dtype, mode=Mode.FLOOR):
    return lambda x: MXTensor.to_mx(x, dtype, 32, mode).dequantize(x.dtype)


def nvfp4(x):
    scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    return nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(x.dtype)


def module(config):
    return qat.FakeQuantizerBase.from_config(config).forward


def prepared(*base, **configs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 32), nn.Linear(32, 4))
    quantize_(model, qat.QATConfig(*base, **configs, step="prepare"), lambda _, name: name == "2")
    return model


TWINS = {
    "e4m3 in blocks of 32, scale floor": (mx(E4M3), made.mx()),
    "e2m1 in blocks of 32, scale even": (mx(E2M1, Mode.EVEN), made.mx(4, "even")),
    "e4m3 in blocks of 32, scale rceil": (mx(E4M3, Mode.RCEIL), made.mx(8, "rceil_log2")),
    "e2m1 in blocks of 16, scale e4m3 and one for the tensor, zeros nan": (
        nvfp4,
        made.nvfp4(guard=False),
    ),
    "e4m3 in whole rows, scale float32": (
        module(qat.Float8FakeQuantizeConfig(hp_value_lb=1e-12)),
        made.float8_rows(),
    ),
    "int4 in blocks of 32, scale float32, zero_point float": (
        module(Int4WeightFakeQuantizeConfig(32, torch.bfloat16)),
        made.uint4(whole_zero=False),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("text", TWINS)
def test_a_stock_quantizer_is_named_and_agrees_with_a_home_made_twin(text, dtype):
    assert formats(between(WithModules, *TWINS[text], dtype)) == {"2.quant": text}


@pytest.mark.parametrize(
    ("options", "cause", "words"),
    [
        ({"scaling_mode": Mode.FLOOR}, "scale-rounding", "(floor)"),
        ({"dtype": E4M3}, "element-type", "candidate rounds to e4m3, and reference rounds to e2m1"),
    ],
)
def test_two_configurations_of_mx(options, cause, words):
    configs = MXFakeQuantizeConfig(), MXFakeQuantizeConfig(**options)
    models = [prepared(activation_config=each, weight_config=each) for each in configs]
    assert_named(check(*models), cause, words, "2")
    assert formats(check(models[0], copy.deepcopy(models[0]))).keys() == {"2/input", "2/weight"}


def test_float6():
    result = between(Inline, mx("fp6_e2m3"), mx("fp6_e3m2"))
    assert_named(
        result, "element-type", "candidate rounds to e3m2, and reference rounds to e2m3", "2"
    )


def test_the_int4_configuration_ignores_its_group_size():
    asked = prepared(Int4WeightOnlyConfig(group_size=32))
    assert asked[2].weight_fake_quantizer.config.group_size == 128
    meant = prepared(weight_config=Int4WeightFakeQuantizeConfig(32, torch.bfloat16))
    words = (
        "candidate has one scale for blocks of 128, and reference has one scale for blocks of 32"
    )
    assert_named(check(meant, asked), "group-size", words, "2.weight_fake_quantizer")


def test_nvfp4_turns_a_tensor_of_zeros_into_nan():
    assert nvfp4(torch.zeros(2, 16)).isnan().all()
    result = between(Inline, made.nvfp4(), nvfp4)
    assert_named(result, "zero-block", "candidate turns a block of zeros into NaN", "2")
    assert result.first.side == "candidate"
    model = net(Inline, nvfp4)
    nn.init.zeros_(model[2].weight)
    assert check(model, copy.deepcopy(model)).first.side == "both"


def test_rceil_goes_through_a_rounded_log2():
    block = torch.zeros(1, 32)
    block[0, 0] = torch.tensor(448 * 2.0**-10).nextafter(torch.tensor(1.0))
    assert MXTensor.to_mx(block, E4M3, 32, Mode.RCEIL).scale.float() == 2.0**-10
    result = between(WithModules, made.mx(8, "rceil"), mx(E4M3, Mode.RCEIL))
    assert_named(
        result, "scale-rounding", "candidate rounds its scale up through a rounded log2", "2.quant"
    )
