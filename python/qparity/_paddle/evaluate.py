"""Makes a recorded call again, on other values."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qparity._arrays import TILT, Array, largest
from qparity._paddle import ops, tensors
from qparity._paddle.quantizers import FORMULAS, on_grid
from qparity._trace import Call, Ref, Unreplayable, Version
from qparity._types import DType, dtype_named, wide_type

ROUNDINGS = ("round", "floor", "ceil", "trunc")
# What Paddle raises for operands that an op does not take.
REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, OSError)
_CHOOSING_POOLS = re.compile(r"pool[23]d_grad|max_pool[23]d_with_index(_grad)?")
_FLOAT32, _FLOAT64 = map(dtype_named, ("float32", "float64"))


def _single(dtype: DType) -> DType:
    return _FLOAT32 if dtype.is_floating_point else dtype


def _own(dtype: DType) -> DType:
    return dtype


def in_own_types(call: Call, arrays: Callable[[Ref], Array]) -> list[Array]:
    return _evaluate(call, arrays, _own)


def _evaluate(
    call: Call, arrays: Callable[[Ref], Array], cast: Callable[[DType], DType]
) -> list[Array]:
    made = ops.apply(call, lambda ref: tensors.to_tensor(arrays(ref), cast(ref.dtype)), cast)
    outputs = ops.outputs_of(call, *made)
    if not all(map(tensors.is_tensor, outputs)):
        raise ValueError("the op gives fewer results than it did")
    return [tensors.to_array(each) for each in outputs]


def _as_run(call: Call) -> Call:
    """With its constants as its kernel had them: 1 - 0.999 is 1e-5 off in float32."""
    if any(each.dtype is _FLOAT64 for each in call.reads or call.outputs):
        return call
    args, kwargs = call.mapped(lambda x: float(np.float32(x)) if isinstance(x, float) else x)
    return dataclasses.replace(call, args=args, kwargs=kwargs)


def by_formula(call: Call, arrays: Callable[[Ref], Array], nudge: float = 1.0) -> list[Array]:
    args, kwargs = _as_run(call).mapped(lambda x: arrays(x) if isinstance(x, Ref) else x)
    return ops.outputs_of(call, FORMULAS[call.op.name](*args, **kwargs, nudge=nudge), [])


def _pool_steadily(call: Call, arrays: Callable[[Ref], Array]) -> list[Array]:
    """Quantized data is full of ties, which two orders of arithmetic miss in different ways."""
    named = ops.named(call)
    x, swapped = arrays(named["x"]), dict[Ref, Array]()
    channels = x.ndim - 1 if named.get("data_format", "").endswith("C") else 1
    shape = [1 if axis in (0, channels) else size for axis, size in enumerate(x.shape)]
    swapped[named["x"]] = x - np.linspace(0, TILT * largest(x), math.prod(shape)).reshape(shape)

    def tilted(ref: Ref) -> Array:
        return swapped[ref] if ref in swapped else arrays(ref)

    # A program's kernel looks for the element that equals the forward result.
    if "out" in named:
        op = ops.op_named(call.op.name.removesuffix("_grad"))
        forward = dataclasses.replace(call, op=op, args=(named["x"], *call.args[3:]))
        made, _ = ops.apply(forward, lambda r: tensors.to_tensor(tilted(r), wide_type(r.dtype)))
        swapped[named["out"]] = tensors.to_array(made[0])
    results = _evaluate(call, tilted, wide_type)
    if not call.op.name.endswith("_grad"):
        results[0] = _evaluate(call, arrays, wide_type)[0]
    return results


def _widely(call: Call, arrays: Callable[[Ref], Array]) -> list[Array]:
    name = call.op.name
    if call.op == ops.MOVE:
        return [arrays(call.args[0])]
    if name in FORMULAS:
        return by_formula(call, arrays)
    if _CHOOSING_POOLS.fullmatch(name) and ops.named(call).get("pooling_type", "max") == "max":
        return _pool_steadily(call, arrays)
    to_integers = name == "cast" and not (
        call.outputs[0].dtype.eps or call.outputs[0].dtype.name == "bool"
    )
    if name.removesuffix("_") in ROUNDINGS or to_integers:
        return _evaluate(
            call, lambda r: on_grid(arrays(r)) if r.dtype.eps else arrays(r), wide_type
        )
    return _evaluate(call, arrays, wide_type)


def in_float64(call: Call, rows: Mapping[Version, Any]) -> list[Any]:
    """An op that cannot work in float64 does so in float32 or in its own types."""

    def arrays(ref: Ref) -> Array:
        return ref.view(rows[ref.version])

    for cast in (_single, _own) if call.opaque else (wide_type, _single, _own):
        with contextlib.suppress(*REFUSALS), np.errstate(all="ignore"):
            made = (
                _widely(_as_run(call), arrays)
                if cast is wide_type
                else _evaluate(call, arrays, cast)
            )
            return [_row(call, *each) for each in zip(made, call.outputs, strict=True)]
        call.opaque = True
    raise Unreplayable(call.name)


def _row(call: Call, array: Array, version: Version) -> Array:
    if call.quantizes:
        array = tensors.to_array(tensors.to_tensor(array, version.dtype))
    return np.asarray(array, wide_type(version.dtype).name, order="C").reshape(version.size)
