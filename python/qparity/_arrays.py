"""NumPy arrays, the form in which tensors of any framework and device meet."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = "npt.NDArray[Any]"

FLOAT32_EPSILON = 2.0**-23
TF32_EPSILON = 2.0**-10
# A float64 replay tilts a maximum's operand by this share, so that the first of equal values wins.
TILT = 2.0**-28
_BLOCK = 1 << 17


def floats(array: Array) -> Array:
    """As the referee takes it."""
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype=np.float32, order="C")


def native(array: Array) -> Array:
    """As the judge and the dumps take it. They know no float wider than float64."""
    dtype = np.float64 if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
    return np.asarray(array, dtype, order="C")


def numpy_type(dtype: str) -> str:
    """The type of the arrays that hold a tensor of this type."""
    return "float32" if dtype.startswith(("bfloat16", "float8")) else dtype


def same(a: Array, b: Array) -> bool:
    """NaN is the same as NaN."""
    if a is b or a.shape != b.shape:
        return a is b
    if a.size > _BLOCK and a.flags.c_contiguous and b.flags.c_contiguous:
        # Arrays that differ mostly do so at once.
        a, b = a.reshape(-1), b.reshape(-1)
        return all(same(a[i : i + _BLOCK], b[i : i + _BLOCK]) for i in range(0, a.size, _BLOCK))
    equal = a == b
    return bool(equal.all() or (equal | ((a != a) & (b != b))).all())


def is_float(array: Array) -> bool:
    return bool(array.dtype.kind == "f")


def is_whole(array: Array) -> bool:
    """Counters, flags and masks hold whole numbers, whatever their type."""
    if not is_float(array):
        return True
    head = array.flat[:64]
    return same(head, np.floor(head)) and same(array, np.floor(array))


def largest(array: Array) -> float:
    """The largest finite magnitude."""
    if array.size == 0:
        return 0.0
    top = max(abs(float(array.max())), abs(float(array.min())))
    if np.isfinite(top):
        return top
    return float(np.max(np.abs(array), where=np.isfinite(array), initial=0))


def shaped_like(array: Array, like: Array) -> Array:
    """Axes of length 1 are a matter of taste: a scale may be [], [1], [C] or [C, 1]."""
    if array.shape != like.shape and array.squeeze().shape == like.squeeze().shape:
        return array.reshape(like.shape)
    return array
