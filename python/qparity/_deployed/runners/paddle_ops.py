"""What each of Paddle's ops is, in a trace's terms. Dygraph mode and programs have the same."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from qparity._arrays import Array
from qparity._deployed import graph
from qparity._deployed.graph import Affine, Again, Kind, Op, Product, Value
from qparity._deployed.grids import Levels, along
from qparity._deployed.tracer import Tracer, dequantizing, normalizing
from qparity._paddle import tensors
from qparity._paddle.ops import PREFIX, flattened

_KINDS = {
    Kind.MOVE: r"concat stack split\w* slice strided_slice gather\w* index_select embedding tile "
    r"expand flip roll pad(3d)? max min nearest_interp max_pool\dd_with_index pixel_shuffle "
    r"tri[lu] set_value\w*",
    Kind.AVERAGE: "sum mean (bi|tri)?linear_interp",
    Kind.ROUND: "round",
    Kind.FLOOR: "floor ceil trunc",
    Kind.SELECT: r"abs sign where maximum minimum clip (less|greater)_\w+ (not_)?equal logical_\w+",
    Kind.POINTWISE: "sigmoid tanh erf exp log r?sqrt pow square reciprocal gelu silu swish mish "
    "hardswish hardsigmoid leaky_relu prelu elu softplus sin cos add subtract multiply divide",
}
_PATTERNS = {kind: re.compile(names.replace(" ", "|")) for kind, names in _KINDS.items()}
_ARITHMETIC = {"add": Kind.ADD, "subtract": Kind.SUB, "multiply": Kind.MUL, "divide": Kind.DIV}
_RESHAPES = ("reshape", "flatten", "squeeze", "unsqueeze")
LINEAR = ("quantize_linear", "dequantize_linear")
_TIES_TO_EVEN = 0


def new_value(tensor: Any, constant: bool = False) -> Value:
    value = Value(
        tuple(tensor.shape), tensors.dtype_of(tensor.dtype).eps, lambda: tensors.to_array(tensor)
    )
    value.constant, value.bound = constant, 0.0 if constant else None
    return value


def _number(given: Any) -> float | None:
    if isinstance(given, Value):
        return float(given.array.item()) if given.constant and given.size == 1 else None
    return float(given)


def product_of(name: str, shape: tuple[int, ...], by_rows: bool, last: bool = False) -> Product:
    """`shape` is the result's, and `last` says whether a convolution has its channels there."""
    axis = 1 if "conv" in name and not last else -1
    if "transpose" in name:
        return Product(graph.of_transposed_convolution(shape[axis]), axis)
    return Product(graph.by_rows if by_rows or "conv" in name else graph.by_columns, axis)


def describe(
    tracer: Tracer, short: str, args: list[Any], results: list[Value], again: Again | None
) -> Op:
    """`args` have a Value for each tensor, and `again` takes their arrays in that order."""
    inputs = [each for each in flattened(args) if isinstance(each, Value)]
    name, short, shape = PREFIX + short, short.removesuffix("_"), results[0].shape
    x, words = next(iter(inputs), None), [each for each in args if isinstance(each, str)]
    if x is None:
        return Op(name, Kind.OTHER, [])
    if short in _RESHAPES or short == "transpose":
        results[0].hidden, order = short != "transpose", args[1] if short == "transpose" else None
        return Op(
            name,
            Kind.VIEW,
            [x],
            lambda a: [a[0].transpose(order) if order else a[0].reshape(shape)],
        )
    if short in _ARITHMETIC and len(inputs) == 2 and args[0] is x:
        return Op(name, _ARITHMETIC[short], inputs)
    if short == "scale" and (gain := _number(args[1])) is not None:
        shift = args[2] if args[3] else args[2] * gain
        return Op(name, Kind.AFFINE, [x], affine=Affine(np.asarray(gain), np.asarray(float(shift))))
    if short in ("relu", "relu6", "clip"):
        low, high = map(
            _number, args[1:3] if short == "clip" else (0, 6 if short == "relu6" else math.inf)
        )
        if low is not None and high is not None:
            return Op(name, Kind.CLAMP, [x], limits=(low, high))
    if short == "batch_norm" and (args[5] or args[9]):
        mean, variance, weight, bias = (each and each.array for each in args[1:5])
        axis = -1 if args[8].endswith("C") else 1
        return Op(
            name,
            Kind.AFFINE,
            [x],
            affine=normalizing(mean, variance, weight, bias, args[7], axis, len(shape)),
        )
    if short == "batch_norm" or (short == "dropout" and not args[3]):
        tracer.refuse(f"runs {name} as in training; call eval() on it")
    if re.fullmatch(r"matmul|linear(_v2)?|(depthwise_)?conv\dd(_transpose)?", short) and shape:
        by_rows = args[3] is True if len(args) > 3 else False
        if all(each.eps for each in inputs) and (len(inputs[1].shape) > 1):
            last = any(each.endswith("C") for each in words)
            return Op(
                name, Kind.PRODUCT, inputs, again, product=product_of(short, shape, by_rows, last)
            )
    if short.startswith("fake_") and "dequantize" in short and "_quantize_" in short:
        return _fake_quantizer(tracer, name, args, results)
    if short in LINEAR:
        return _linear(name, x, args)
    kind = next((each for each, names in _PATTERNS.items() if names.fullmatch(short)), Kind.OTHER)
    if short.startswith("pool"):
        kind = Kind.MOVE if "max" in words else Kind.AVERAGE
    if short == "cast":
        kind = Kind.COPY if results[0].eps or x.grid or not x.eps else Kind.FLOOR
    if short == "assign" or (short == "dropout" and "upscale_in_train" in words):
        kind, inputs = Kind.COPY, [x]
    return Op(name, kind, inputs, again)


def _step(peak: Array, top: float, axis: int, x: Value) -> Array:
    return along(
        np.maximum(peak, np.finfo(np.float32).tiny * top).astype(np.float64) / top,
        axis,
        len(x.shape),
    )


def _fake_quantizer(tracer: Tracer, name: str, args: list[Any], results: list[Value]) -> Op:
    x, moving = args[0], "moving_average" in name
    bits, rule = (args[5], args[7]) if moving else args[1:3]
    top, inputs = 2 ** (bits - 1) - 1, [x]
    if not (moving and args[6]):
        inputs.append(
            tracer.stage(Op(name, Kind.MOVE, [x], lambda a: [np.asarray(np.abs(a[0]).max())]), ())
        )
    peak = args[1] if moving and args[6] else results[1]
    step = _step(peak.array, top, args[3] if "channel" in name else 0, x)
    return Op(
        name,
        Kind.QUANTIZE,
        inputs,
        levels=Levels(step, np.zeros(()), -top - (rule == _TIES_TO_EVEN), top),
    )


def _linear(name: str, x: Value, args: list[Any]) -> Op:
    """What QAT.convert leaves. Its kernels do not read the zero point."""
    axis, _, lowest, highest = args[5:9]
    step, zero = _step(args[1].array, highest, axis, x), np.zeros(())
    if "dequantize" in name:
        return Op(name, Kind.AFFINE, [x], affine=dequantizing(step, zero))
    return Op(name, Kind.QUANTIZE, [x], levels=Levels(step, zero, lowest, highest, raw=True))
