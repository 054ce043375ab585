"""torch.ao's integer kernels, each as the float ops that it stands for and a quantizer."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from qparity._arrays import Array
from qparity._aten.tensors import unseen
from qparity._deployed import graph
from qparity._deployed.graph import Kind, Op, Product, Value, Window
from qparity._deployed.grids import Levels, along
from qparity._deployed.runners.torch_ops import Call, describe, to_tensor
from qparity._deployed.runners.torch_storages import new_value, to_array
from qparity._deployed.tracer import Tracer

_PRODUCT = re.compile(r"(linear|conv(_transpose)?\dd)(_relu)?(_dynamic)?(_fp16)?")
_BINARY = {"add": Kind.ADD, "mul": Kind.MUL}


def levels_of(tensor: Any) -> Levels:
    if tensor.qscheme() == torch.per_tensor_affine:
        scale, zero = np.asarray(tensor.q_scale()), np.asarray(float(tensor.q_zero_point()))
    else:
        given = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        scale, zero = (
            along(to_array(each), tensor.q_per_channel_axis(), tensor.ndim) for each in given
        )
    limits = torch.iinfo(tensor.dtype)
    return Levels(scale, zero, limits.min, limits.max)


def constant(tracer: Tracer, name: str, tensor: Any) -> Value:
    if not tensor.is_quantized:
        value = new_value(tensor)
        value.constant, value.bound = True, 0.0
        return value
    scale, zero = levels_of(tensor)[:2]
    # Two levels may share a byte.
    packed = "x" in str(tensor.dtype)
    stored = np.rint(to_array(tensor) / scale + zero) if packed else to_array(tensor.int_repr())
    return tracer.stored(name, stored, scale, zero)


def _packed(call: Call) -> Any:
    return next(
        (each for each in call.named.values() if isinstance(each, torch.ScriptObject)), None
    )


def _product(tracer: Tracer, call: Call, x: Value) -> Op:
    packed, name = _packed(call), call.facts.name
    weight, bias = (
        torch.ops.quantized.linear_unpack(packed) if "linear" in name else packed.unpack()
    )
    product = Product(graph.by_rows, -1, in_integers="dynamic" not in name)
    function, options = F.linear, {}
    if "conv" in name:
        count, transposed = len(x.shape) - 2, "transpose" in name
        # A convolution along one axis is packed as one along two.
        weight = weight.squeeze(2) if weight.ndim > len(x.shape) else weight
        names = ["stride", "padding", "dilation"] + ["output_padding"] * transposed
        options = {each: tuple(getattr(packed, each)()[-count:]) for each in names}
        options["groups"], product.axis = packed.groups(), 1
        function = getattr(F, f"conv{'_transpose' * transposed}{count}d")
        pads = tuple((each, each) for each in options["padding"])
        product.window = Window(options["stride"], pads, options["dilation"], packed.groups())
        if transposed:
            product.matrix = graph.of_transposed_convolution(call.result.shape[1])
            product.window = None

    def again(arrays: list[Array]) -> list[Array]:
        with unseen():
            return [to_array(function(*(to_tensor(each).float() for each in arrays), **options))]

    inputs = [x, *(constant(tracer, name, each) for each in (weight, bias) if each is not None)]
    return Op(name, Kind.PRODUCT, inputs, again, product=product)


def _in_floats(tracer: Tracer, call: Call) -> Op:
    name, inputs = call.facts.name, [*call.values.values()]
    if call.op.namespace == "aten":
        return Op(name, Kind.COPY, inputs[:1]) if "quantize_per" in name else describe(call)
    detailed = tracer.whole or tracer.listener is not None
    if detailed and _PRODUCT.fullmatch(call.short) and _packed(call) is not None:
        return _product(tracer, call, inputs[0])
    if call.short == "relu6":
        return Op(name, Kind.CLAMP, inputs, limits=(0.0, 6.0))
    kind = _BINARY.get(call.short.removesuffix("_relu"))
    if kind is not None and (a := call.value("qa")) and (b := call.value("qb")):
        return Op(name, kind, [a, b])
    if call.short.startswith("embedding_") and _packed(call) is not None and tracer.whole:
        table = torch.ops.quantized.embedding_bag_unpack(_packed(call))
        inputs.append(constant(tracer, name, table))
    return Op(name, Kind.OTHER, inputs)


def add(tracer: Tracer, call: Call, outputs: list[Value]) -> None:
    """For an op of that library, or one that gives a quantized tensor."""
    op, result, name = _in_floats(tracer, call), call.result, call.facts.name
    fused_relu = call.short.removesuffix("_dynamic").endswith("_relu")
    if not result.is_quantized:
        x = tracer.stage(op, outputs[0].shape) if fused_relu else None
        tracer.add(Op(name, Kind.CLAMP, [x], limits=(0.0, math.inf)) if x else op, *outputs)
        return
    levels, x = levels_of(result), op.inputs[0]
    exact = op.kind in (Kind.COPY, Kind.MOVE) or (
        op.kind == Kind.CLAMP and op.limits == (0, math.inf)
    )
    if exact and len(op.inputs) == 1 and "quantize_per" not in name and "pad" not in name:
        tracer.add(op, *outputs)
        return
    x = x if op.kind == Kind.COPY else tracer.stage(op, outputs[0].shape)
    if fused_relu:
        x = tracer.stage(Op(name, Kind.CLAMP, [x], limits=(0.0, math.inf)), x.shape)
    follows = [tracer.stage(Op(name, Kind.OTHER, [x]), ())] if "dynamic" in name else []
    tracer.add(Op(name, Kind.QUANTIZE, [x, *follows], levels=levels), *outputs)
