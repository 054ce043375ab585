"""Numbers that carry their error. A formula written with them derives its own bound."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qparity._aten.oracles import summation
from qparity._aten.oracles.arrays import HALVES, rounded, values

# What one operation may cost, in epsilons. A correct rounding costs a half; the rest is for
# another order of the operations, or a reciprocal in place of a division.
_OPERATION = 2
_FUNCTION = 4


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    # The type that the kernel accumulates in.
    dtype: Any
    # The half type that it rounds to after every operation, if it does.
    inner: Any = None
    # The half type that it rounds to where the formula says `stored`, if it does.
    stores: Any = None
    # Also allows for underflow, overflow and the drift of long sums: slow, and seldom needed.
    careful: bool = False

    def exact(self, value: Any) -> Near:
        return Near(np.asarray(value, np.float64), None, self)

    def result(self, value: Any, error: Any, epsilons: float = _OPERATION) -> Near:
        unit = epsilons * torch.finfo(self.dtype).eps
        if self.inner:
            unit += torch.finfo(self.inner).eps / 2
        total = np.abs(value)
        total *= unit
        if error is not None:
            total += error
        if self.careful:
            info = torch.finfo(self.inner or self.dtype)
            # Subnormal numbers of float32 may be flushed to 0.
            total += max(torch.finfo(self.dtype).tiny, info.tiny * info.eps)
            total = np.where(np.isnan(total) | (np.abs(value) > info.max), np.inf, total)
            # An infinity that came in is exact. One that arose on the way may not be.
            arose = False if error is None else np.isinf(error)
            total = np.where(np.isfinite(value) | arose, total, 0)
        return Near(value, total, self)


def _plus(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a + b


@dataclasses.dataclass(slots=True)
class Near:
    value: Any
    # None if the value is exact.
    error: Any
    arithmetic: Arithmetic
    __array_ufunc__ = None

    @property
    def bound(self) -> Any:
        return 0.0 if self.error is None else self.error

    def like(self, other: Any) -> Near:
        return other if isinstance(other, Near) else self.arithmetic.exact(other)

    def _is(self, number: float) -> bool:
        return self.error is None and self.value.ndim == 0 and bool(self.value == number)

    def _through(self, error: Any) -> Any:
        """What the other factor's error becomes in a product with this one."""
        if error is None:
            return None
        size = np.abs(self.value)
        return error * (np.where(np.isinf(size), 0, size) if self.arithmetic.careful else size)

    def __neg__(self) -> Near:
        return Near(-self.value, self.error, self.arithmetic)

    def __abs__(self) -> Near:
        return Near(np.abs(self.value), self.error, self.arithmetic)

    def __add__(self, other: Any) -> Near:
        other = self.like(other)
        return self.arithmetic.result(self.value + other.value, _plus(self.error, other.error))

    def __sub__(self, other: Any) -> Near:
        other = self.like(other)
        return self.arithmetic.result(self.value - other.value, _plus(self.error, other.error))

    def __rsub__(self, other: Any) -> Near:
        return self.like(other) - self

    def __mul__(self, other: Any) -> Near:
        other = self.like(other)
        if self._is(1) or other._is(1):
            return other if self._is(1) else self
        error = _plus(self._through(other.error), other._through(self.error))
        if self.error is not None and other.error is not None:
            error = error + self.error * other.error
        return self.arithmetic.result(self.value * other.value, error)

    def __radd__(self, other: Any) -> Near:
        return self.like(other) + self

    def __rmul__(self, other: Any) -> Near:
        return self.like(other) * self

    def __truediv__(self, other: Any) -> Near:
        other = self.like(other)
        value = self.value / other.value
        error = _plus(self.error, self.like(value)._through(other.error))
        if error is not None:
            error = error / np.maximum(np.abs(other.value) - other.bound, 0)
        return self.arithmetic.result(value, error)

    def __rtruediv__(self, other: Any) -> Near:
        return self.like(other) / self

    def apply(self, function: Callable[[Any], Any], lowest: float | None = None) -> Near:
        """`function` is monotonic within the error, and is defined from `lowest` on."""
        value, error = function(self.value), None
        if self.error is not None:
            below = self.value - self.error
            below = function(below if lowest is None else np.maximum(below, lowest))
            above = function(self.value + self.error)
            error = np.maximum(np.abs(above - value), np.abs(value - below))
        return self.arithmetic.result(value, error, _FUNCTION)

    def square(self) -> Near:
        error = None if self.error is None else self.error * (2 * np.abs(self.value) + self.error)
        return self.arithmetic.result(self.value * self.value, error)

    def exp(self) -> Near:
        value = np.exp(self.value)
        error = None if self.error is None else value * np.expm1(self.error)
        return self.arithmetic.result(value, error, _FUNCTION)

    def log(self) -> Near:
        return self.apply(np.log, 0)

    def sqrt(self) -> Near:
        return self.apply(np.sqrt, 0)

    def tanh(self) -> Near:
        return self.apply(np.tanh)

    def erf(self) -> Near:
        return self.apply(lambda x: values(torch.erf(torch.from_numpy(np.array(x)))))

    def sigmoid(self) -> Near:
        return 1 / (1 + (-self).exp())

    def widened(self, error: Any) -> Near:
        return Near(self.value, _plus(self.error, error), self.arithmetic)

    def rounded_to(self, dtype: Any) -> Near:
        """The kernel may store it in `dtype`, if that is a half type, before it goes on."""
        if dtype not in HALVES:
            return self
        info = torch.finfo(dtype)
        size = np.maximum(np.abs(self.value) + self.bound, info.tiny)
        error = np.where(size > info.max, np.inf, size * (info.eps / 2))
        return self.widened(np.where(np.isfinite(self.value), error, 0))

    def stored(self) -> Near:
        """A point at which some paths through the kernel round to the half type. Both are tried,
        so this costs no sensitivity, unlike `rounded_to`."""
        dtype = self.arithmetic.stores
        if dtype is None:
            return self
        low, high = (rounded(self.value + side * self.bound, dtype) for side in (-1, 1))
        same = low == high
        value = np.where(same, low, self.value)
        error = np.where(same, 0, np.maximum(high - value, value - low))
        return Near(value, error, self.arithmetic)

    def where(self, condition: Any, other: Any) -> Near:
        other = self.like(other)
        exact = self.error is None and other.error is None
        error = None if exact else np.where(condition, self.bound, other.bound)
        return Near(np.where(condition, self.value, other.value), error, self.arithmetic)

    def maximum(self, other: Any) -> Near:
        other = self.like(other)
        exact = self.error is None and other.error is None
        error = None if exact else np.maximum(self.bound, other.bound)
        return Near(np.maximum(self.value, other.value), error, self.arithmetic)

    def minimum(self, other: Any) -> Near:
        return -(-self).maximum(-self.like(other))

    def transposed(self) -> Near:
        error = None if self.error is None else self._errors().swapaxes(-1, -2)
        return Near(self.value.swapaxes(-1, -2), error, self.arithmetic)

    def _errors(self) -> Any:
        return np.broadcast_to(self.error, self.value.shape)

    def count(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.value.shape[axis] for axis in axes)

    def sum(self, axes: tuple[int, ...]) -> Near:
        """The summed axes are kept."""
        dtype = self.arithmetic.dtype
        value = self.value.sum(axes, keepdims=True)
        magnitude = np.abs(self.value).sum(axes, keepdims=True)
        error = summation.bound(value, magnitude, self.count(axes), dtype)
        if self.error is not None:
            error = error + self._errors().sum(axes, keepdims=True)
        if self.arithmetic.careful:
            error = error + summation.drift_along(self.value, axes, dtype)
            error += self.count(axes) * torch.finfo(dtype).tiny
            error = np.where(magnitude > torch.finfo(dtype).max, np.inf, error)
            error = np.where(np.isfinite(value), error, 0)
        return self.arithmetic.result(value, error)

    def sum_in(self, dtype: Any, axes: tuple[int, ...], roundings: float) -> Near:
        """A sum in which each term is rounded that often to `dtype`, if it is a half type."""
        if dtype not in HALVES:
            return self.sum(axes)
        info = torch.finfo(dtype)
        size = (np.abs(self.value) + info.tiny).sum(axes, keepdims=True)
        error = np.where(size > info.max, np.inf, size * (roundings * info.eps / 2))
        return self.sum(axes).widened(error)

    def mean(self, axes: tuple[int, ...]) -> Near:
        return self.sum(axes) / self.count(axes)

    def __matmul__(self, other: Near) -> Near:
        dtype, count = self.arithmetic.dtype, self.value.shape[-1]
        value = self.value @ other.value
        left, right = np.abs(self.value), np.abs(other.value)
        magnitude = left @ right
        error = summation.bound(value, magnitude, count, dtype)
        if self.error is not None:
            error += self._errors() @ (right + other.bound)
        if other.error is not None:
            error += left @ other._errors()
        if self.arithmetic.careful:
            error += summation.drift_of_product(self.value, other.value, dtype)
        return self.arithmetic.result(value, error)
