"""Faults to plant in a converted model or an ONNX file: each with its layer and its true cause."""

import copy

import numpy as np
import onnx
import torch
from deployed_models import convert
from onnx import helper, numpy_helper
from torch import nn

# By name: what plants it, its layer, and its cause. None is for one that no hypothesis covers.
CONVERTED = {}
FILES = {}


def fault(table, layer, cause):
    def register(plant):
        table[plant.__name__] = plant, layer, cause
        return plant

    return register


def per_channel(module):
    weight = module.weight()
    return weight.int_repr(), weight.q_per_channel_scales(), weight.q_per_channel_zero_points()


def store(module, levels=None, scales=None, zeros=None, bias=None):
    given = zip((levels, scales, zeros), per_channel(module), strict=True)
    levels, scales, zeros = (own if new is None else new for new, own in given)
    weight = torch._make_per_channel_quantized_tensor(levels.to(torch.int8), scales, zeros, 0)
    module.set_weight_bias(weight, module.bias() if bias is None else bias)


def position(trained, integers, name):
    weight = trained.get_submodule(name).weight.detach()
    scales = per_channel(integers.get_submodule(name))[1]
    return weight / scales.view(-1, *[1] * (weight.ndim - 1))


@fault(CONVERTED, "left", "scale-formula")
def one_channels_scale(trained, integers):
    scales = per_channel(integers.left)[1].clone()
    scales[5] *= 1.01
    store(integers.left, scales=scales)


@fault(CONVERTED, "fc", "scale-formula")
def weights_rounded_with_another_scale(trained, integers):
    store(
        integers.fc,
        (position(trained, integers, "fc") / 1.05).round(),
        per_channel(integers.fc)[1] * 1.05,
    )


@fault(CONVERTED, "fc", "rounding-mode")
def weights_floored(trained, integers):
    store(integers.fc, position(trained, integers, "fc").floor().clamp(-64, 63))


@fault(CONVERTED, "left", "rounding-mode")
def weights_truncated(trained, integers):
    store(integers.left, position(trained, integers, "left").trunc().clamp(-64, 63))


@fault(CONVERTED, "fc", "zero-point")
def a_weights_zero_point(trained, integers):
    store(integers.fc, zeros=(torch.arange(32) == 7).long())


@fault(CONVERTED, "fc", "level-range")
def weights_clipped(trained, integers):
    store(integers.fc, per_channel(integers.fc)[0].clamp(-50, 50))


@fault(CONVERTED, "fc", "scale-axis")
def one_scale_for_all_channels(trained, integers):
    weight = trained.fc.weight.detach()
    stored = torch.quantize_per_tensor(weight, weight.abs().max().item() / 63, 0, torch.qint8)
    integers.fc.set_weight_bias(stored, integers.fc.bias())


@fault(CONVERTED, "fc", None)
def one_level(trained, integers):
    levels = per_channel(integers.fc)[0].clone()
    levels[3, 4] += 1
    store(integers.fc, levels)


@fault(CONVERTED, "fc", None)
def channels_exchanged(trained, integers):
    levels, scales, _ = per_channel(integers.fc)
    store(integers.fc, levels.flip(0), scales.flip(0))


@fault(CONVERTED, "right", "scale-formula")
def an_outputs_scale(trained, integers):
    integers.right.scale *= 1.01


@fault(CONVERTED, "conv", "scale-formula")
def a_scale_a_millionth_off(trained, integers):
    integers.conv.scale *= 1 + 1e-6


@fault(CONVERTED, "fc", "zero-point")
def an_outputs_zero_point(trained, integers):
    integers.fc.zero_point += 1


@fault(CONVERTED, "head", "bias-dropped")
def no_bias(trained, integers):
    store(integers.head, bias=torch.zeros(10))


@fault(CONVERTED, "left", "bias-changed")
def a_bias_a_tenth_of_a_level_off(trained, integers):
    store(
        integers.left, bias=integers.left.bias() + integers.left.scale / 10 * (torch.arange(8) == 2)
    )


def folded_with(trained, integers, change):
    other = copy.deepcopy(trained)
    change(other.conv.bn)
    integers.conv = convert(other).conv


@fault(CONVERTED, "conv", "norm-folded")
def another_mean(trained, integers):
    folded_with(trained, integers, lambda norm: norm.running_mean.add_(0.02))


@fault(CONVERTED, "conv", "norm-folded")
def another_variance(trained, integers):
    folded_with(trained, integers, lambda norm: norm.running_var.mul_(torch.linspace(1.02, 1.2, 8)))


@fault(CONVERTED, "conv", "norm-folded")
def another_eps(trained, integers):
    folded_with(trained, integers, lambda norm: setattr(norm, "eps", 1e-2))


@fault(CONVERTED, "in_place", "op-dropped")
def no_activation(trained, integers):
    integers.in_place = nn.Identity()


class InFloat(nn.Module):
    def __init__(self, trained, integers):
        super().__init__()
        self.weight, self.bias = trained.weight.detach(), trained.bias.detach()
        self.grid = float(integers.scale), int(integers.zero_point), torch.quint8

    def forward(self, x):
        return torch.quantize_per_tensor(x.dequantize() @ self.weight.T + self.bias, *self.grid)


@fault(CONVERTED, "fc", "left-in-float")
def a_layer_in_float(trained, integers):
    integers.fc = InFloat(trained.fc, integers.fc)


class File:
    """As torch.onnx.export writes a converted model."""

    def __init__(self, path):
        self.model = onnx.load(path)
        self.nodes = self.model.graph.node

    def maker(self, name):
        node = next(each for each in self.nodes if name in each.output)
        return self.maker(node.input[0]) if node.op_type in ("Cast", "Identity") else node

    def reader(self, name):
        node = next(each for each in self.nodes if name in each.input)
        return self.reader(node.output[0]) if node.op_type in ("Cast", "Relu") else node

    def product(self, layer):
        return next(
            n for n in self.nodes if n.op_type in ("Conv", "Gemm") and f"/{layer}/" in n.name
        )

    def weight(self, layer):
        return self.maker(self.product(layer).input[1])

    def quantizer(self, layer):
        quantize = self.reader(self.product(layer).output[0])
        return quantize, self.reader(quantize.output[0])

    def get(self, node, at):
        return numpy_helper.to_array(self.maker(node.input[at]).attribute[0].t).copy()

    def put(self, node, at, array):
        name = node.input[at] = f"planted {len(self.model.graph.initializer)}"
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))

    def change(self, node, at, change):
        array = self.get(node, at)
        self.put(node, at, np.asarray(change(array), array.dtype))

    def insert(self, before, at, op, *constants):
        """A node on the way to an operand."""
        node = helper.make_node(
            op, [before.input[at], *[""] * len(constants)], [f"planted {op} {len(self.nodes)}"]
        )
        for place, each in enumerate(constants, 1):
            self.put(node, place, each)
        before.input[at] = node.output[0]
        self.nodes.insert(list(self.nodes).index(before), node)


@fault(FILES, "fc", "scale-formula")
def a_channels_scale(trained, file):
    file.change(file.weight("fc"), 1, lambda scales: scales * (1 + 0.01 * (np.arange(32) == 9)))


@fault(FILES, "right", "rounding-mode")
def weights_rounded_up(trained, file):
    node = file.weight("right")
    levels = trained.right.weight.detach().numpy() / file.get(node, 1)[:, None, None, None]
    file.change(node, 0, lambda _: np.ceil(levels).clip(-64, 63))


@fault(FILES, "fc", "scale-axis")
def scales_along_the_other_axis(trained, file):
    next(each for each in file.weight("fc").attribute if each.name == "axis").i = 1


@fault(FILES, "fc", "wrong-operand")
def a_transposed_weight(trained, file):
    next(each for each in file.product("fc").attribute if each.name == "transB").i = 0


@fault(FILES, "fc", "left-in-float")
def a_float_weight(trained, file):
    file.put(file.product("fc"), 1, trained.fc.weight.detach().numpy())
    file.insert(file.product("fc"), 0, "Mul", np.float32(1))


@fault(FILES, "fc", "zero-point")
def a_zero_point(trained, file):
    for node in file.quantizer("fc"):
        file.change(node, 2, lambda zero: zero + 1)


@fault(FILES, "fc", "zero-point")
def a_dequantizers_zero_point(trained, file):
    file.change(file.quantizer("fc")[1], 2, lambda zero: zero + 1)


@fault(FILES, "fc", "scale-formula")
def a_dequantizers_scale(trained, file):
    file.change(file.quantizer("fc")[1], 1, lambda scale: scale * 1.01)


@fault(FILES, "right", "scale-formula")
def a_quantizers_scale(trained, file):
    file.change(file.quantizer("right")[0], 1, lambda scale: scale * 0.99)


@fault(FILES, "fc", "left-in-float")
def no_quantizer(trained, file):
    file.product("head").input[0] = file.product("fc").output[0]


@fault(FILES, "fc", "level-range")
def a_narrower_range(trained, file):
    file.insert(file.quantizer("fc")[1], 0, "Clip", np.uint8(40), np.uint8(200))


@fault(FILES, "fc", "rounding-mode")
def values_floored(trained, file):
    node = file.quantizer("fc")[0]
    file.insert(node, 0, "Sub", file.get(node, 1) / 2)


@fault(FILES, "pool", "extra-quantizer")
def a_second_quantizer(trained, file):
    for op in ("QuantizeLinear", "DequantizeLinear"):
        file.insert(file.product("fc"), 0, op, np.float32(0.11), np.uint8(128))


@fault(FILES, "head", "bias-dropped")
def a_product_without_its_bias(trained, file):
    file.product("head").input.pop()


@fault(FILES, "left", None)
def other_padding(trained, file):
    next(each for each in file.product("left").attribute if each.name == "pads").ints[:] = [
        2,
        2,
        0,
        0,
    ]


@fault(FILES, "pool", None)
def a_max_pool_for_the_average(trained, file):
    node = next(each for each in file.nodes if each.op_type == "AveragePool")
    node.op_type = "MaxPool"


@fault(FILES, "quant", "operand-scaled")
def a_scaled_input(trained, file):
    file.insert(
        next(each for each in file.nodes if each.op_type == "QuantizeLinear"),
        0,
        "Mul",
        np.float32(1.02),
    )
