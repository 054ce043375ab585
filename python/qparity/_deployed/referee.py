"""ONNX's quantized ops by their definitions, with exact sums. PyTorch's integer kernels mean the
same. Arrays have ONNX's own types, for which `onnx` brings ml_dtypes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qparity._arrays import Array
from qparity._deployed.graph import Window
from qparity._deployed.grids import Levels, along

Attributes = Mapping[str, Any]


def is_integer(dtype: Any) -> bool:
    return "int" in np.dtype(dtype).name


def range_of(dtype: Any) -> tuple[int, int]:
    name = np.dtype(dtype).name
    count = 2 ** int(name.rpartition("int")[2])
    return (0, count - 1) if name.startswith("u") else (-count // 2, count // 2 - 1)


def spread(values: Array | None, shape: tuple[int, ...], attributes: Attributes) -> Array:
    """A scale or a zero point, so that it broadcasts to a tensor."""
    wide = np.zeros(()) if values is None else values.astype(np.float64)
    axis, block = attributes.get("axis", 1), attributes.get("block_size", 0)
    if wide.size == 1 or not block:
        return along(wide, axis, len(shape))
    return wide.astype(np.float32).take(np.arange(shape[axis]) // block, axis)


def levels_of(
    shape: tuple[int, ...], scale: Array, zero: Array | None, dtype: Any, attributes: Attributes
) -> Levels:
    return Levels(
        spread(scale, shape, attributes), spread(zero, shape, attributes), *range_of(dtype)
    )


def _type_named(number: int) -> Any:
    import onnx

    return onnx.helper.tensor_dtype_to_np_dtype(number)


def quantized_type(zero: Array | None, attributes: Attributes) -> Any:
    if zero is not None:
        return zero.dtype
    return _type_named(attributes["output_dtype"]) if attributes.get("output_dtype") else np.uint8


def quantize(attributes: Attributes, x: Array, scale: Array, zero: Array | None = None) -> Array:
    dtype = quantized_type(zero, attributes)
    if is_integer(dtype):
        levels = levels_of(x.shape, scale, zero, dtype, attributes)._replace(raw=True)
        return levels.quantize(x.astype(np.float32)).astype(dtype)
    import ml_dtypes

    scaled = x / spread(scale, x.shape, attributes) + spread(zero, x.shape, attributes)
    top = float(ml_dtypes.finfo(dtype).max) if attributes.get("saturate", 1) else math.inf
    return np.asarray(scaled.clip(-top, top).astype(np.float32).astype(dtype))


def dequantize(attributes: Attributes, x: Array, scale: Array, zero: Array | None = None) -> Array:
    dtype = _type_named(kind) if (kind := attributes.get("output_dtype")) else scale.dtype
    centred = x.astype(np.float64) - spread(zero, x.shape, attributes)
    return np.asarray(centred * spread(scale, x.shape, attributes), dtype)


def _quantize_dynamically(_: Attributes, x: Array) -> list[Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / np.float32(255) or 1, np.float32)
    zero = np.asarray(np.rint(-low / scale).clip(0, 255), np.uint8)
    return [quantize({}, x, scale, zero), scale, zero]


def window_of(attributes: Attributes, image: tuple[int, ...], kernel: tuple[int, ...]) -> Window:
    """`image` and `kernel` have only the axes that the window slides along."""
    count = len(kernel)
    strides, dilations = (tuple(attributes.get(n, [1] * count)) for n in ("strides", "dilations"))
    flat, mode = attributes.get("pads", [0] * 2 * count), attributes.get("auto_pad", b"")
    pads = list(zip(flat[:count], flat[count:], strict=True))
    for axis in range(count) if mode.startswith(b"SAME") else ():
        covered = (-(-image[axis] // strides[axis]) - 1) * strides[axis]
        total = max(covered + (kernel[axis] - 1) * dilations[axis] + 1 - image[axis], 0)
        before = (total + (mode == b"SAME_LOWER")) // 2
        pads[axis] = (before, total - before)
    return Window(strides, tuple(pads), dilations, attributes.get("group", 1))


def patches(x: Array, kernel: tuple[int, ...], window: Window, padding: float = 0) -> Array:
    """A view, by sample, channel, place in the result and place in the kernel."""
    padded = np.pad(x, [(0, 0), (0, 0), *window.pads], constant_values=padding)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, window.dilations, strict=True)]
    axes = tuple(range(2, x.ndim))
    view = np.lib.stride_tricks.sliding_window_view(padded, spans, axes)
    steps = (slice(None, None, each) for each in (*window.strides, *window.dilations))
    return np.asarray(view[(slice(None), slice(None), *steps)])


def convolve(x: Array, weight: Array, window: Window) -> Array:
    view = patches(x, weight.shape[2:], window)
    count, groups = weight.ndim - 2, window.groups
    places = view.shape[2 : 2 + count]
    kernels = weight.reshape(groups, len(weight) // groups, -1)
    result = np.empty((len(x), len(weight), *places), np.result_type(x.dtype, weight.dtype))
    for index, image in enumerate(view):
        columns = np.moveaxis(image, range(1, 1 + count), range(-count, 0))
        sums = kernels @ columns.reshape(groups, kernels.shape[2], -1)
        result[index] = sums.reshape(result.shape[1:])
    return result


def _centred(x: Array, zero: Array | None, axis: int) -> Array:
    """In float64, which holds every sum of them exactly."""
    if zero is None or zero.ndim > 1:
        return np.asarray(x.astype(np.float64) - (0 if zero is None else zero))
    return np.asarray(x - along(zero, axis, x.ndim))


def _integer_convolution(attributes: Attributes, x: Array, w: Array, *zeros: Array | None) -> Array:
    x_zero, w_zero = (*zeros, None, None)[:2]
    window = window_of(attributes, x.shape[2:], w.shape[2:])
    return convolve(_centred(x, x_zero, 1), _centred(w, w_zero, 0), window).astype(np.int32)


def _integer_product(_: Attributes, a: Array, b: Array, *zeros: Array | None) -> Array:
    a_zero, b_zero = (*zeros, None, None)[:2]
    return np.asarray(_centred(a, a_zero, -2) @ _centred(b, b_zero, -1), np.int32)


def _requantizing(sums: Callable[..., Array], axis: int) -> Callable[..., Array]:
    def op(attributes: Attributes, *inputs: Array) -> Array:
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
        total = sums(attributes, x, w, x_zero, w_zero).astype(np.float64)
        total += sum(along(each, axis, total.ndim) for each in bias if each is not None)
        unit = along(x_scale, -2, total.ndim) * along(w_scale, axis, total.ndim)
        levels = levels_of(total.shape, y_scale, y_zero, y_zero.dtype, {})._replace(raw=True)
        return levels.quantize(total * unit).astype(y_zero.dtype)

    return op


# Each takes a node's attributes and its inputs, and gives its result, or a list of them.
OPS: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": quantize,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "ConvInteger": _integer_convolution,
    "MatMulInteger": _integer_product,
    "QLinearConv": _requantizing(_integer_convolution, 1),
    "QLinearMatMul": _requantizing(_integer_product, -1),
}
