"""Paddle's tensors as the judge takes them. Each value is a version of its own, with a copy."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from qparity._arrays import Array
from qparity._calls.arrays import last_digits, same_bits
from qparity._trace import Geometry, Held, Origin, Ref, Version
from qparity._types import DType, dtype_named

CPU = paddle.CPUPlace()
# Taken before a recorder replaces it.
_numpy = paddle.Tensor.numpy
_SHORT_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


@functools.cache
def dtype_of(own: Any) -> DType:
    name = own.name.lower()
    return dtype_named(_SHORT_NAMES.get(name, name))


def is_tensor(value: Any) -> bool:
    return isinstance(value, core.eager.Tensor)


def has_values(tensor: Any) -> bool:
    return bool(tensor.is_dense() and (tensor._is_initialized() or 0 in tensor.shape))


def densified(tensor: Any) -> Array:
    """Of a sparse tensor, or of the gradient of a sparse embedding."""
    if not tensor.is_selected_rows():
        return to_array(tensor.to_dense())
    rows = tensor.get_selected_rows()
    values = np.array(rows.get_tensor())
    dense = np.zeros((rows.height(), *values.shape[1:]), values.dtype)
    np.add.at(dense, rows.rows(), values)
    return dense


def to_array(tensor: Any) -> Array:
    """A copy, in float32 for a half type."""
    if not tensor.is_dense():
        return densified(tensor)
    array: Array = np.asarray(_numpy(tensor), order="C")
    if array.dtype == np.uint16 and dtype_of(tensor.dtype).is_floating_point:
        return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _stored(array: Array, dtype: DType) -> Array:
    if dtype.name != "bfloat16":
        return np.asarray(array, dtype.name, order="C")
    bits = np.asarray(array, np.float32, order="C").view(np.uint32)
    return np.asarray((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16, np.uint16)


def to_tensor(array: Array, dtype: DType) -> Any:
    return core.eager.Tensor(value=_stored(array, dtype), place=CPU)


def overwrite(tensor: Any, array: Array) -> bool:
    """Unseen by autograd, which refuses a saved result that any op has written to."""
    if not (tensor.is_dense() and tensor.is_contiguous() and tensor.place.is_cpu_place()):
        return False
    stored = _stored(array, dtype_of(tensor.dtype))
    ctypes.memmove(tensor.data_ptr(), stored.ctypes.data, stored.nbytes)
    return True


@functools.cache
def _geometry(shape: tuple[int, ...]) -> Geometry:
    return Geometry(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), 0)


def leaf(array: Array, dtype: DType, origin: Origin | None) -> Ref:
    version = Version(dtype, array.size, None, origin, Held(array.reshape(-1)))
    return Ref(version, dtype, _geometry(array.shape))


def copy_of(tensor: Any, origin: Origin | None) -> Ref:
    return leaf(to_array(tensor), dtype_of(tensor.dtype), origin)


def shape_of(ref: Ref) -> tuple[int, ...]:
    assert ref.geometry is not None
    return ref.geometry.shape


def content(ref: Ref) -> Array:
    assert ref.version.held is not None
    array: Array = ref.version.held.flat.reshape(shape_of(ref))
    return array


def is_near(a: Ref, b: Ref, own: Callable[[Ref], Array] = content) -> bool:
    """Within a few roundings of the largest element, as for sums in another order."""
    x, y = own(a), own(b)
    if x.size != y.size or x.squeeze().shape != y.squeeze().shape:
        return False
    x, y = x.reshape(-1), y.reshape(-1)
    epsilon = max(a.dtype.eps, b.dtype.eps)
    if same_bits(x, y):
        return True
    if not epsilon:
        return bool(np.array_equal(x, y))
    size = np.abs(x).max(initial=0, where=np.isfinite(x))
    with np.errstate(all="ignore"):
        bound = last_digits(epsilon) * size
        return bool(np.allclose(x, y, rtol=0, atol=bound, equal_nan=True))
