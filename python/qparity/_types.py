"""The types of tensors, in no framework's terms."""

from __future__ import annotations

import dataclasses

import numpy as np

from qparity._arrays import FLOAT32_EPSILON


@dataclasses.dataclass(frozen=True, eq=False)
class DType:
    """There is one object for each name."""

    name: str
    itemsize: int
    is_floating_point: bool = False
    is_complex: bool = False
    # Of a float, or of a complex number's parts.
    eps: float = 0.0
    tiny: float = 0.0
    max: float = 0.0

    @property
    def is_float(self) -> bool:
        return self.is_floating_point or self.is_complex


class Device(str):
    """Among a call's arguments. Calls that differ in it alone are the same."""


_KNOWN = {"bfloat16": DType("bfloat16", 2, True, False, 2.0**-7, 2.0**-126, 255 * 2.0**120)}


def declare(dtype: DType) -> DType:
    """For a type that NumPy lacks. Gives the one object of its name."""
    return _KNOWN.setdefault(dtype.name, dtype)


def dtype_named(name: str) -> DType:
    """For NumPy's names, bfloat16, and what has been declared."""
    if name not in _KNOWN:
        own = np.dtype(name)
        limits = np.finfo(own) if own.kind in "fc" else None
        numbers = map(float, (limits.eps, limits.tiny, limits.max)) if limits else ()
        _KNOWN[name] = DType(name, own.itemsize, own.kind == "f", own.kind == "c", *numbers)
    return _KNOWN[name]


def wide_type(dtype: DType) -> DType:
    """Its type in a replay."""
    if dtype.is_floating_point:
        return dtype_named("float64")
    return dtype_named("complex128") if dtype.is_complex else dtype


def epsilon_of(dtype: DType) -> float:
    """Of a type that arithmetic works in. Integers and float8 round on purpose, and have none."""
    return max(dtype.eps, FLOAT32_EPSILON) if dtype.is_float and dtype.itemsize > 1 else 0.0
